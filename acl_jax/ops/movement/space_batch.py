"""`space_to_batch` and `batch_to_space`, each of which is the other's transpose.

In the shape rules, *space* is the image and *blocks* is the tensor whose batch holds, for every
position in a block, the pixels at that position. `margins` are the paddings or the crops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.fill import fill_scalar, zero_fill
from acl_jax.ops.operands import require_scales_on_channels
from acl_jax.tensor.arguments import (
    Pair,
    Sides,
    dimensions,
    is_traced,
    pair,
    sides,
)
from acl_jax.tensor.layout import hwc, in_layout, parse_layout, require_image
from acl_jax.tensor.limits import MOST_PARTS, require_at_most
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Tensor, as_array, unpack, with_quantization


@tensor_operator
def space_to_batch(
    x: Any,
    block_shape: Any,
    paddings: Any = 0,
    *,
    output_shape: Sequence[int] | None = None,
    layout: str = "NHWC",
    backend: str | None = None,
) -> Tensor:
    """Pads with real zero, then moves each position in a block into the batch, as TensorFlow does.

    `out[(i * bw + j) * N + n, y, x] = padded[n, y * bh + i, x * bw + j]` for a block `(bh, bw)`.
    A traced `block_shape` or `paddings` needs `output_shape`; values that contradict it give a
    result that is all padding.
    """
    operators = (_space_to_batch, _traced_space_to_batch)
    return _rearrange(
        operators, x, block_shape, "paddings", paddings, output_shape, layout, backend
    )


@tensor_operator
def batch_to_space(
    x: Any,
    block_shape: Any,
    crops: Any = 0,
    *,
    output_shape: Sequence[int] | None = None,
    layout: str = "NHWC",
    backend: str | None = None,
) -> Tensor:
    """Undoes `space_to_batch`, then removes `crops`.

    A traced `block_shape` or `crops` needs `output_shape`; values that contradict it give a result
    that is all real zero.
    """
    operators = (_batch_to_space, _traced_batch_to_space)
    return _rearrange(operators, x, block_shape, "crops", crops, output_shape, layout, backend)


def _rearrange(
    operators: tuple[Operator, Operator],
    x: object,
    block: object,
    margins_name: str,
    margins: object,
    output_shape: Sequence[int] | None,
    layout: str,
    backend: str | None,
) -> Tensor:
    """Runs either direction. `operators` has its primitives for a static and a traced geometry."""
    static, traced = operators
    source, layout = unpack("x", x), parse_layout(layout)
    require_image(source.shape, layout, one_batch_axis=True)
    require_scales_on_channels(source, layout)
    shape = None if output_shape is None else dimensions("output_shape", output_shape)
    options: dict[str, Any] = {"layout": layout, "fill": zero_fill(source.quantization)}

    # Concrete JAX arrays go the traced way too, so that a function means the same without jit.
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((block, margins)))
    if on_device and shape is not None:
        geometry = _pack_geometry(block, margins_name, margins)
        values = traced.bind(source, geometry, backend=backend, result_shape=shape, **options)
        return with_quantization(values, source.quantization)
    if is_traced((block, margins)):
        raise ValidationError(f"a traced block_shape or {margins_name} needs output_shape")

    options.update(block=pair("block_shape", block), margins=sides(margins_name, margins))
    require_at_most("block_shape", options["block"], MOST_PARTS)
    values = static.bind(source, backend=backend, **options)
    if shape not in (None, values.shape):
        raise ValidationError(f"output_shape is {shape}, but the arguments give {values.shape}")
    return with_quantization(values, source.quantization)


def _pack_geometry(block: object, margins_name: str, margins: object) -> jax.Array:
    """Packs the geometry as int32 `[block height, block width, top, bottom, left, right]`."""

    def to_int32(name: str, value: object, shapes: Sequence[tuple[int, ...]]) -> jax.Array:
        array = as_array(name, value)
        if not jnp.issubdtype(array.dtype, jnp.integer) or array.shape not in shapes:
            raise ValidationError(
                f"{name} must be integers of shape {' or '.join(map(str, shapes))}; "
                f"got {array.dtype} of shape {array.shape}"
            )
        limits = jnp.iinfo(array.dtype)
        low, high = (
            np.asarray(n, array.dtype) for n in (max(limits.min, -1), min(limits.max, 2**31 - 1))
        )
        return jnp.clip(array, low, high).astype(jnp.int32)

    sizes = to_int32(
        "block_shape",
        block if is_traced(block) else _parse_unless_array(pair, "block_shape", block),
        [(), (2,)],
    )
    amounts = to_int32(
        margins_name,
        margins if is_traced(margins) else _parse_unless_array(sides, margins_name, margins),
        [(), (2,), (2, 2)],
    )
    amounts = amounts[:, None] if amounts.ndim == 1 else amounts
    return jnp.concatenate([jnp.broadcast_to(sizes, 2), jnp.broadcast_to(amounts, (2, 2)).ravel()])


def _parse_unless_array(parse: Callable[[str, object], object], name: str, value: object) -> object:
    return value if isinstance(value, jax.Array) else parse(name, value)


def _blocks_shape(x: Struct, *, block: Pair, margins: Sides, layout: str, fill: bytes) -> Struct:
    *size, channels = hwc(x.shape, layout)
    for name, length, margin, step in zip(("height", "width"), size, margins, block, strict=True):
        if (length + sum(margin)) % step:
            raise ValidationError(
                f"the {name} {length} with paddings {margin} is {length + sum(margin)}, which "
                f"block_shape {block} does not divide; pad by {-(length + sum(margin)) % step} more"
            )
    height, width = ((n + sum(m)) // b for n, m, b in zip(size, margins, block, strict=True))
    batch = x.shape[0] * block[0] * block[1]
    return Struct((batch, *in_layout(height, width, channels, layout)), x.dtype)


def _space_shape(x: Struct, *, block: Pair, margins: Sides, layout: str, fill: bytes) -> Struct:
    *size, channels = hwc(x.shape, layout)
    area = block[0] * block[1]
    if x.shape[0] % area:
        raise ValidationError(
            f"the batch size {x.shape[0]} must be a multiple of {area}, for block_shape {block}"
        )
    for name, length, margin, step in zip(("height", "width"), size, margins, block, strict=True):
        if sum(margin) > length * step:
            raise ValidationError(f"crops {margin} are more than the {name}, {length * step}")
    height, width = (n * b - sum(m) for n, m, b in zip(size, margins, block, strict=True))
    return Struct((x.shape[0] // area, *in_layout(height, width, channels, layout)), x.dtype)


def _traced_shape_rule(to_batch: bool) -> Callable[..., Struct]:
    """The shape rule for a traced geometry, which can check only channels and batch sizes."""

    def rule(
        x: Struct, _: Struct, *, result_shape: tuple[int, ...], layout: str, fill: bytes
    ) -> Struct:
        channels = hwc(x.shape, layout)[2]
        if len(result_shape) != 4 or hwc(result_shape, layout)[2] != channels:
            raise ValidationError(
                f"output_shape must be {layout} with x's {channels} channels, got {result_shape}"
            )
        space, blocks = (x.shape, result_shape) if to_batch else (result_shape, x.shape)
        if (space[0] == 0) != (blocks[0] == 0) or (space[0] != 0 and blocks[0] % space[0]):
            raise ValidationError(
                f"no block turns a batch of {x.shape[0]} into output_shape's {result_shape[0]}: "
                f"{blocks[0]} must be a multiple of {space[0]}"
            )
        return Struct(result_shape, x.dtype)

    return rule


def _support_nchw(definition: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Extends an NHWC definition to both layouts, by transposing."""

    def in_any_layout(x: jax.Array, *others: jax.Array, layout: str, **options: Any) -> jax.Array:
        if layout == "NHWC":
            return definition(x, *others, **options)
        if "result_shape" in options:
            shape = options["result_shape"]
            options["result_shape"] = (shape[0], *hwc(shape, layout))
        return jnp.moveaxis(definition(jnp.moveaxis(x, 1, -1), *others, **options), -1, 1)

    return in_any_layout


@_support_nchw
def _to_batch(x: jax.Array, *, block: Pair, margins: Sides, fill: bytes) -> jax.Array:
    config = [(0, 0, 0), (*margins[0], 0), (*margins[1], 0), (0, 0, 0)]
    padded = lax.pad(x, fill_scalar(fill, x.dtype), config)
    n, height, width, channels = padded.shape
    rows, columns = height // block[0], width // block[1]
    split = padded.reshape(n, rows, block[0], columns, block[1], channels)
    return split.transpose(2, 4, 0, 1, 3, 5).reshape(
        n * block[0] * block[1], rows, columns, channels
    )


@_support_nchw
def _to_space(x: jax.Array, *, block: Pair, margins: Sides, fill: bytes) -> jax.Array:
    batch, rows, columns, channels = x.shape
    n, height, width = batch // (block[0] * block[1]), rows * block[0], columns * block[1]
    split = x.reshape(*block, n, rows, columns, channels)
    whole = split.transpose(2, 3, 0, 4, 1, 5).reshape(n, height, width, channels)
    (top, bottom), (left, right) = margins
    return whole[:, top : height - bottom, left : width - right]


def _fits(geometry: jax.Array, space: Sequence[int], blocks: Sequence[int]) -> jax.Array:
    """Whether a geometry turns one shape into the other. Divides, because products can overflow."""
    block, margins = jnp.maximum(geometry[:2], 1), geometry[2:].reshape(2, 2).astype(jnp.uint32)
    area = blocks[0] // space[0]
    padded = margins.sum(1) + jnp.asarray(space[1:3], jnp.uint32)
    steps = block.astype(jnp.uint32)
    return (
        jnp.all(geometry >= jnp.asarray([1, 1, 0, 0, 0, 0]))
        & (area % block[0] == 0)
        & (area // block[0] == block[1])
        & jnp.all(padded >= margins.sum(1))
        & jnp.all((padded % steps == 0) & (padded // steps == jnp.asarray(blocks[1:3], jnp.uint32)))
    )


def _gather_or_fill(
    x: jax.Array, index: tuple[jax.Array, ...], inside: jax.Array, shape: Sequence[int], fill: bytes
) -> jax.Array:
    pixels = x.at[index].get(mode="clip", wrap_negative_indices=False)
    return jnp.broadcast_to(jnp.where(inside[..., None], pixels, fill_scalar(fill, x.dtype)), shape)


@_support_nchw
def _traced_to_batch(
    x: jax.Array, geometry: jax.Array, *, result_shape: tuple[int, ...], fill: bytes
) -> jax.Array:
    if 0 in x.shape or 0 in result_shape:
        return jnp.full(result_shape, fill_scalar(fill, x.dtype))
    block_height, block_width, top, _, left, _ = geometry
    batch, y, column = jnp.indices(result_shape[:3], sparse=True)
    position, image = jnp.divmod(batch, x.shape[0])
    row = y * block_height + position // jnp.maximum(block_width, 1) - top
    column = column * block_width + position % jnp.maximum(block_width, 1) - left
    inside = (row >= 0) & (row < x.shape[1]) & (column >= 0) & (column < x.shape[2])
    inside &= _fits(geometry, x.shape, result_shape)
    return _gather_or_fill(x, (image, row, column), inside, result_shape, fill)


@_support_nchw
def _traced_to_space(
    x: jax.Array, geometry: jax.Array, *, result_shape: tuple[int, ...], fill: bytes
) -> jax.Array:
    if 0 in x.shape or 0 in result_shape:
        return jnp.full(result_shape, fill_scalar(fill, x.dtype))
    block_height, block_width = jnp.maximum(geometry[:2], 1)
    image, y, column = jnp.indices(result_shape[:3], sparse=True)
    row, i = jnp.divmod(y + geometry[2], block_height)
    column, j = jnp.divmod(column + geometry[4], block_width)
    batch = (i * block_width + j) * result_shape[0] + image
    inside = _fits(geometry, result_shape, x.shape)
    return _gather_or_fill(x, (batch, row, column), inside, result_shape, fill)


_space_to_batch = Operator(
    "space_to_batch", _blocks_shape, _to_batch, Batch("n->N"), linear={0: "space_to_batch_adjoint"}
)
_batch_to_space = Operator(
    "batch_to_space", _space_shape, _to_space, Batch("N->n"), linear={0: "batch_to_space_adjoint"}
)
_traced_space_to_batch = Operator(
    "traced_space_to_batch",
    _traced_shape_rule(to_batch=True),
    _traced_to_batch,
    Batch("n,->N"),
    linear={0: "traced_space_to_batch_adjoint"},
    takes_result_shape=True,
)
_traced_batch_to_space = Operator(
    "traced_batch_to_space",
    _traced_shape_rule(to_batch=False),
    _traced_to_space,
    Batch("N,->n"),
    linear={0: "traced_batch_to_space_adjoint"},
    takes_result_shape=True,
)
