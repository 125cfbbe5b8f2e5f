"""Maxima that come with their places, and the operators that move pixels by such indices.

The primitives take channels-last images. An index is `y * width + x` within one channel of one
image, and any that lies outside stands for no pixel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.fill import fill_scalar, zero_fill
from acl_jax.ops.movement.relayout import channels_first, channels_last
from acl_jax.ops.operands import accumulator_dtype, require_real, require_scales_on_channels
from acl_jax.tensor.arguments import Pair, pair
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.layout import parse_layout, require_image
from acl_jax.tensor.limits import LONGEST_EXTENT, LONGEST_TABLE, require_at_most
from acl_jax.tensor.sweep import Windows
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Tensor, unpack, with_quantization


@tensor_operator
def max_unpool2d(
    x: Any, indices: Any, size: Any, *, layout: str = "NHWC", backend: str | None = None
) -> Tensor:
    """Puts each value of `x` at its index, `y * width + x`, in an image of `size` full of zeros.

    `indices` are as `pool2d(..., return_indices=True)` gives them. One that is out of range is
    ignored. Of values with the same index the last is kept, and only it gets a gradient.
    """
    source, layout, size = unpack("x", x), parse_layout(layout), pair("size", size)
    require_image(source.shape, layout)
    require_real("x", source.dtype)
    require_scales_on_channels(source, layout)
    places = unpack("indices", indices).dense()
    if places.shape != source.shape or not jnp.issubdtype(places.dtype, jnp.integer):
        raise ValidationError(
            f"indices must be integers with the shape of x, {source.shape}; "
            f"got {places.dtype} of shape {places.shape}"
        )
    require_at_most("the number of pixels in size", [math.prod(size)], LONGEST_EXTENT)
    if places.dtype.itemsize > 4:  # which would wrap around into range
        places = jnp.where((places >= 0) & (places < LONGEST_EXTENT), places, LONGEST_EXTENT)
    values, places = source.dense(), places.astype(jnp.int32)
    if layout == "NCHW":  # each plane is an image of one channel
        values, places = values[..., None], places[..., None]
    writers = _last_writers.bind(places, backend=backend, size=size)
    result = _take.bind(values, writers, backend=backend, fill=zero_fill(source.quantization))
    return with_quantization(result[..., 0] if layout == "NCHW" else result, source.quantization)


def find_maxima(
    x: jax.Array, rows: Windows, columns: Windows, layout: str, backend: str | None
) -> tuple[jax.Array, jax.Array]:
    """Each window's maximum and its index, which is -1 for a window with no pixel."""
    require_at_most("the number of pixels", [rows.inputs * columns.inputs], LONGEST_EXTENT)
    require_at_most("a side of the result", [rows.outputs, columns.outputs], LONGEST_TABLE)
    is_short = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize <= 2
    pixels = channels_last(x.astype(np.float32) if is_short else x, layout, backend)
    found = _maxima.bind(pixels, backend=backend, rows=rows, columns=columns)
    values, places = (channels_first(each, layout, backend) for each in found)
    return (jnp.maximum(values, jnp.iinfo(x.dtype).min) if is_short else values).astype(
        x.dtype
    ), places


def _best_along(
    x: jax.Array, places: jax.Array, windows: Windows, axis: int
) -> tuple[jax.Array, jax.Array]:
    """The maxima along one axis, which counts from the end, and the `places` of those."""
    first, counts = windows.table().T
    taps = np.arange(counts.max(initial=1))
    picked = np.minimum(first[:, None] + taps * windows.dilation, windows.inputs - 1)
    x, places = (jnp.take(each, picked, axis, mode="clip") for each in (x, places))
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    around = (*range(x.ndim + axis - 1), *range(axis + 1, 0))
    exists = np.expand_dims(taps < counts[:, None], around) & (places >= 0)
    x = jnp.where(exists, x, np.asarray(lowest, x.dtype))
    has_nan = (x != x).any(axis, keepdims=True)
    is_best = exists & (x == jnp.where(x != x, lowest, x).max(axis, keepdims=True))
    last_nan = len(taps) - 1 - jnp.argmax(jnp.flip(x != x, axis), axis, keepdims=True)
    best = jnp.where(has_nan, last_nan, jnp.argmax(is_best, axis, keepdims=True))
    kept = (jnp.take_along_axis(each, best, axis) for each in (x, jnp.where(exists, places, -1)))
    values, places = (each.squeeze(axis) for each in kept)
    return values, places


def _maxima_shape(x: Shaped, *, rows: Windows, columns: Windows) -> tuple[Struct, Struct]:
    shape = (*x.shape[:-3], rows.outputs, columns.outputs, x.shape[-1])
    return Struct(shape, x.dtype), Struct(shape, np.int32)


def _maxima_definition(
    x: jax.Array, *, rows: Windows, columns: Windows
) -> tuple[jax.Array, jax.Array]:
    """As in PyTorch, the first of equal values wins, and the last NaN beats all."""
    places = jnp.arange(rows.inputs * columns.inputs, dtype=np.int32)
    places = jnp.broadcast_to(places.reshape(rows.inputs, columns.inputs, 1), x.shape)
    if 0 in x.shape[-3:-1]:  # one pixel that does not exist stands in for none
        shape = (*x.shape[:-3], 1, 1, x.shape[-1])
        x, places = jnp.zeros(shape, x.dtype), jnp.full(shape, -1, np.int32)
    return _best_along(*_best_along(x, places, columns, -2), rows, -3)


def _maxima_jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], backend: Choice, **options: Any
) -> tuple[Any, Any]:
    values, places = _maxima.bind(*operands, backend=backend, **options)
    change = _take.bind(*tangents, places, backend=backend.lenient(), fill=b"")
    return [values, places], [change, None]


def _as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-3], x.shape[-3] * x.shape[-2], x.shape[-1])


def _take_definition(x: jax.Array, places: jax.Array, *, fill: bytes) -> jax.Array:
    pixels, filler = x.shape[-3] * x.shape[-2], fill_scalar(fill, x.dtype)
    if 0 in x.shape:
        return jnp.full(places.shape, filler)
    # A gradient adds up the copies of a pixel, which sixteen bits cannot do.
    wide = x.astype(accumulator_dtype(x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x
    taken = jnp.take_along_axis(_as_rows(wide), _as_rows(jnp.clip(places, 0, pixels - 1)), -2)
    exists = (places >= 0) & (places < pixels)
    return jnp.where(exists, taken.reshape(places.shape).astype(x.dtype), filler)


def _writers_shape(places: Shaped, *, size: Pair) -> Struct:
    return Struct((*places.shape[:-3], *size, places.shape[-1]), np.int32)


def _writers_definition(places: jax.Array, *, size: Pair) -> jax.Array:
    """For each pixel of an image of `size`, the last of `places` that names it, or -1."""

    def one_channel(named: jax.Array) -> jax.Array:
        nobody = jnp.full(math.prod(size), -1, np.int32)
        writers = jnp.arange(len(named), dtype=np.int32)
        return nobody.at[named].max(writers, mode="drop", wrap_negative_indices=False)

    find = jax.vmap(one_channel, 1, 1)
    for _ in places.shape[:-3]:
        find = jax.vmap(find)
    return find(_as_rows(places)).reshape(_writers_shape(places, size=size).shape)


_maxima = Operator(
    "indexed_max_pool", _maxima_shape, _maxima_definition, Batch("*->*,*"), jvp=_maxima_jvp
)
_take = Operator(
    "take_pixels",
    lambda x, places, **_: Struct(places.shape, x.dtype),
    _take_definition,
    Batch("*,*->*"),
    linear={0: "take_pixels_adjoint"},
)
_last_writers = Operator("last_writers", _writers_shape, _writers_definition, Batch("*->*"))
