"""Box arithmetic as ACL's region proposal layers do it. Plain `lax`, which XLA fuses."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.errors import ValidationError
from acl_jax.ops.operands import require_real
from acl_jax.ops.quantized.quantize import dequantize_values, quantize
from acl_jax.regions.plain import plain_lax
from acl_jax.tensor.arguments import entry_point, flag, is_sequence, is_traced, pair, real
from acl_jax.tensor.arrays import AnyArray
from acl_jax.tensor.limits import require_addressable
from acl_jax.tensor.quantization import QuantizationInfo, require_quantization
from acl_jax.tensor.view import Parts, Tensor, unpack


@entry_point
@plain_lax
def box_transform(
    boxes: Any,
    deltas: Any,
    image_size: Any,
    *,
    scale: float = 1.0,
    apply_scale: bool = False,
    weights: Any = (1, 1, 1, 1),
    correct_coords: bool = False,
    clip: float = math.log(1000 / 16),
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Any:
    """Moves `boxes` `[..., N, 4]` by `deltas` `[..., N, 4 * classes]`, and clips them to the image.

    Boxes and `image_size`, which is `(height, width)` and may be traced, are first divided by
    `scale`; `apply_scale` multiplies the result by it again. Each `(dx, dy, dw, dh)` is divided by
    `weights`, and `dw` and `dh` are capped at `clip`. Corners are whole pixels, so a width is
    `x2 - x1 + 1`, and zero deltas move the far corner by one unless `correct_coords` is set.
    """
    source, changes = unpack("boxes", boxes), unpack("deltas", deltas)
    corners, moves = parse_boxes("boxes", source), as_floats("deltas", changes)
    if moves.shape[:-1] != corners.shape[:-1] or moves.shape[-1] % 4:
        raise ValidationError(
            f"deltas must have a row of 4 values per class for each of the boxes {corners.shape}; "
            f"got shape {moves.shape}"
        )
    if not is_sequence(weights) or len(weights) != 4:
        raise ValidationError(
            f"weights must be four numbers, for (dx, dy, dw, dh); got {weights!r}"
        )
    divisors = np.array([real("weights", weight, positive=True) for weight in weights], np.float32)
    scale, apply_scale = real("scale", scale, positive=True), flag("apply_scale", apply_scale)
    correct_coords = flag("correct_coords", correct_coords)

    moves = moves.reshape(*moves.shape[:-1], moves.shape[-1] // 4, 4) / divisors
    near, far = jnp.split(corners[..., None, :] / scale, 2, axis=-1)
    size = far - near + 1
    centre = near + size / 2 + moves[..., :2] * size
    half = size * jnp.exp(jnp.minimum(moves[..., 2:], real("clip", clip, finite=False))) / 2
    moved = jnp.concatenate([centre - half, centre + half - int(correct_coords)], axis=-1)
    moved = jnp.clip(moved, 0, jnp.tile(_last_pixel(image_size, scale), 2).astype(moved.dtype))
    moved = (moved * scale if apply_scale else moved).reshape(changes.shape)
    return _convert_result(moved, out_quantization, source, changes)


@entry_point
@plain_lax
def all_anchors(
    anchors: Any,
    feature_size: Any,
    spatial_scale: float,
    *,
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Any:
    """`anchors` `[..., A, 4]` at every cell of a feature map of `(height, width)`.

    Row `(y * width + x) * A + a` is anchor `a` plus `(x, y, x, y) / spatial_scale`.
    """
    source = unpack("anchors", anchors)
    corners, size = parse_boxes("anchors", source), pair("feature_size", feature_size, 0)
    stride = 1 / real("spatial_scale", spatial_scale, positive=True)
    require_addressable((*size, *corners.shape), corners.dtype)
    y, x = (index.reshape(-1, 1) for index in jnp.indices(size, corners.dtype))
    placed = corners[..., None, :, :] + jnp.stack([x, y, x, y], axis=-1) * stride
    rows = math.prod(size) * corners.shape[-2]
    return _convert_result(placed.reshape(*corners.shape[:-2], rows, 4), out_quantization, source)


def as_floats(name: str, parts: Parts) -> jax.Array:
    """The values as floats of at least 32 bits, since a box's area overflows float16."""
    if parts.quantization is not None:
        return dequantize_values(parts.dense(), parts.quantization)
    require_real(name, parts.dtype)
    return parts.dense().astype(jnp.float64 if parts.dtype == jnp.float64 else jnp.float32)


def parse_boxes(name: str, parts: Parts) -> jax.Array:
    if len(parts.shape) < 2 or parts.shape[-1] != 4:
        raise ValidationError(
            f"{name} must have shape [N,4] or [...,N,4], with rows (x1, y1, x2, y2); "
            f"got {parts.shape}"
        )
    return as_floats(name, parts)


def _last_pixel(image_size: Any, scale: float) -> AnyArray:
    """The largest `(x, y)` in the image once it is divided by `scale`."""
    sides = image_size if is_sequence(image_size) else (image_size, image_size)
    if len(sides) != 2 or any(map(is_sequence, sides)):
        raise ValidationError(f"image_size must be (height, width), got {image_size!r}")
    if is_traced(sides):
        return jnp.floor(jnp.asarray(sides, jnp.float32)[::-1] / scale + 0.5) - 1
    size = np.array([real("image_size", side, positive=True) for side in sides], np.float32)
    return np.floor(size[::-1] / np.float32(scale) + 0.5) - 1


def _convert_result(
    values: jax.Array, requested: QuantizationInfo | None, boxes: Parts, *others: Parts
) -> Tensor:
    """The result in `out_quantization` or that of `boxes`, or else in the operands' float type."""
    target = boxes.quantization if requested is None else requested
    if target is not None:
        return quantize(values, require_quantization("out_quantization", target))
    dtypes = [x.dtype for x in (boxes, *others)]
    if all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return values.astype(jnp.result_type(*dtypes))
    return values
