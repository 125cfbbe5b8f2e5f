"""`space_to_depth`, `depth_to_space` and `channel_shuffle`: operators that reorder an image."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.axes import Batch
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.operands import require_scales_on_channels
from acl_jax.tensor.arguments import Pair, integer, pair
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.layout import channel_axis, hwc, in_layout, parse_layout, require_image
from acl_jax.tensor.quantization import select_channels
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Parts, Tensor, unpack, with_quantization


@tensor_operator
def space_to_depth(
    x: Any, block_size: Any, *, layout: str = "NHWC", backend: str | None = None
) -> Tensor:
    """Moves each block of pixels into the channels, in TensorFlow's order in both layouts.

    `out[y, x, (i * bw + j) * C + c] = in[y * bh + i, x * bw + j, c]` for a block `(bh, bw)`.
    """
    (source, layout), block = _parse_image(x, layout), pair("block_size", block_size)
    values = _space_to_depth.bind(source, backend=backend, block=block, layout=layout)
    quantization = source.quantization
    if quantization and quantization.axis is not None:
        channels = np.arange(source.shape[quantization.axis])
        quantization = select_channels(quantization, np.tile(channels, block[0] * block[1]))
    return with_quantization(values, quantization)


@tensor_operator
def depth_to_space(
    x: Any, block_size: Any, *, layout: str = "NHWC", backend: str | None = None
) -> Tensor:
    """Undoes `space_to_depth`. PyTorch's `pixel_shuffle` orders the channels differently."""
    (source, layout), block = _parse_image(x, layout), pair("block_size", block_size)
    values = _depth_to_space.bind(source, backend=backend, block=block, layout=layout)
    quantization = source.quantization
    if quantization and quantization.axis is not None:
        channels = np.arange(source.shape[quantization.axis]).reshape(block[0] * block[1], -1)
        quantization, *others = (select_channels(quantization, each) for each in channels)
        if any(other != quantization for other in others):
            raise ValidationError(
                "x has different scales or zero points on channels that become one; "
                "give it a single scale with acl.quantize"
            )
    return with_quantization(values, quantization)


@tensor_operator
def channel_shuffle(
    x: Any, groups: int, *, layout: str = "NHWC", backend: str | None = None
) -> Tensor:
    """Interleaves `groups` runs of channels: with two, `[a, b, c, d]` becomes `[a, c, b, d]`."""
    (source, layout), groups = _parse_image(x, layout), integer("groups", groups, 1)
    values = _channel_shuffle.bind(source, backend=backend, groups=groups, layout=layout)
    quantization = source.quantization
    if quantization and quantization.axis is not None:
        channels = np.arange(source.shape[quantization.axis]).reshape(groups, -1)
        quantization = select_channels(quantization, channels.T.ravel())
    return with_quantization(values, quantization)


def _parse_image(x: object, layout: str) -> tuple[Parts, str]:
    source, layout = unpack("x", x), parse_layout(layout)
    require_image(source.shape, layout)
    require_scales_on_channels(source, layout)
    return source, layout


def _depth_shape(x: Shaped, *, block: Pair, layout: str) -> Struct:
    height, width, channels = hwc(x.shape, layout)
    if height % block[0] or width % block[1]:
        raise ValidationError(
            f"block_size {block} must divide the height and width of x, {(height, width)}"
        )
    image = height // block[0], width // block[1], channels * block[0] * block[1]
    return Struct((*x.shape[:-3], *in_layout(*image, layout)), x.dtype)


def _space_shape(x: Shaped, *, block: Pair, layout: str) -> Struct:
    height, width, channels = hwc(x.shape, layout)
    area = block[0] * block[1]
    if channels % area:
        raise ValidationError(
            f"x has {channels} channels, but block_size {block} needs a multiple of {area}"
        )
    image = height * block[0], width * block[1], channels // area
    return Struct((*x.shape[:-3], *in_layout(*image, layout)), x.dtype)


def _shuffle_shape(x: Struct, *, groups: int, layout: str) -> Struct:
    channels = hwc(x.shape, layout)[2]
    if channels % groups:
        raise ValidationError(f"x has {channels} channels, which groups={groups} does not divide")
    return Struct(x.shape, x.dtype)


def _swap_middle_axes(
    x: jax.Array, split: tuple[int, ...], result: Struct, layout: str
) -> jax.Array:
    """Splits each HWC image into five axes, and swaps the second and third of them."""
    batch = x.shape[:-3]
    parts = jnp.moveaxis(x, channel_axis(layout), -1).reshape(*batch, *split)
    merged = parts.swapaxes(-4, -3).reshape(*batch, *hwc(result.shape, layout))
    return jnp.moveaxis(merged, -1, channel_axis(layout))


def _to_depth(x: jax.Array, *, block: Pair, layout: str) -> jax.Array:
    height, width, channels = hwc(x.shape, layout)
    split = height // block[0], block[0], width // block[1], block[1], channels
    return _swap_middle_axes(x, split, _depth_shape(x, block=block, layout=layout), layout)


def _to_space(x: jax.Array, *, block: Pair, layout: str) -> jax.Array:
    height, width, channels = hwc(x.shape, layout)
    split = height, width, *block, channels // (block[0] * block[1])
    return _swap_middle_axes(x, split, _space_shape(x, block=block, layout=layout), layout)


def _shuffle(x: jax.Array, *, groups: int, layout: str) -> jax.Array:
    axis = x.ndim + channel_axis(layout)
    split = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return split.swapaxes(axis, axis + 1).reshape(x.shape)


def _define_permutation(
    name: str, shape_rule: Callable[..., Struct], definition: Callable[..., jax.Array]
) -> Operator:
    return Operator(name, shape_rule, definition, Batch("*->*"), linear={0: f"{name}_adjoint"})


_space_to_depth = _define_permutation("space_to_depth", _depth_shape, _to_depth)
_depth_to_space = _define_permutation("depth_to_space", _space_shape, _to_space)
_channel_shuffle = _define_permutation("channel_shuffle", _shuffle_shape, _shuffle)
