"""Regions of interest (rois): parsing their `[K, 5]` array, and telling which rows are valid."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from acl_jax.errors import ValidationError
from acl_jax.ops.operands import require_real
from acl_jax.ops.quantized.quantize import dequantize_values
from acl_jax.tensor.arguments import Pair, pair
from acl_jax.tensor.limits import MOST_PARTS, require_at_most
from acl_jax.tensor.view import unpack

# Scaled corners up to this are whole numbers in float32. The kernels hold the same limit.
MAX_COORDINATE = 2.0**24


def parse_rois(rois: object) -> jax.Array:
    """Float32 rows `(image, x1, y1, x2, y2)`. As in ACL, a QTensor's first column is not scaled."""
    parts = unpack("rois", rois)
    if len(parts.shape) != 2 or parts.shape[1] != 5:
        raise ValidationError(
            f"rois must have shape [K,5], with rows (image, x1, y1, x2, y2); got {parts.shape}"
        )
    require_real("rois", parts.dtype)
    stored = lax.stop_gradient(parts.dense())
    if parts.quantization is None:
        return stored.astype(jnp.float32)
    real = dequantize_values(stored, parts.quantization)
    return jnp.where(jnp.arange(5) == 0, stored.astype(jnp.float32), real)


def parse_output_size(output_size: object) -> Pair:
    size = pair("output_size", output_size)
    require_at_most("output_size", size, MOST_PARTS)
    return size


def is_usable(roi: jax.Array, images: int, scale: float) -> jax.Array:
    """False for an image index out of range, and for a NaN, infinite or huge corner."""
    near = jnp.abs(roi[..., 1:] * jnp.float32(scale)) <= MAX_COORDINATE
    return (roi[..., 0] >= 0) & (roi[..., 0] < images) & near.all(-1)
