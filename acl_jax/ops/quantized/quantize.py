"""Conversion between real values and `QTensor`s. Elementwise, so plain `lax` that XLA fuses."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from acl_jax.errors import ValidationError
from acl_jax.ops.operands import require_scales_on_channels
from acl_jax.regions.plain import plain_lax
from acl_jax.tensor.arguments import data_type, entry_point
from acl_jax.tensor.quantization import (
    QTensor,
    QuantizationInfo,
    fit_to_shape,
    parameters,
    require_quantization,
)
from acl_jax.tensor.view import Parts, unpack


@entry_point
@plain_lax
def quantize(x: Any, quantization: QuantizationInfo, *, backend: str | None = None) -> QTensor:
    """`clamp(round_half_even(x * float32(1 / scale)) + zero_point)`; NaN gives the zero point.

    A `QTensor` is converted from its own quantization to the new one.
    """
    parts = unpack("x", x)
    if jnp.issubdtype(parts.dtype, jnp.complexfloating):
        raise ValidationError(f"x must be real, got {parts.dtype}")
    target = fit_to_shape(require_quantization("quantization", quantization), parts.shape)
    return QTensor(convert_quantization(parts.dense(), parts.quantization, target), target)


@entry_point
@plain_lax
def dequantize(q: Any, dtype: Any = jnp.float32, *, backend: str | None = None) -> jax.Array:
    """The real values of a `QTensor`: `(stored - zero_point) * scale`."""
    parts, wanted = unpack("q", q), data_type("dtype", dtype)
    if parts.quantization is None:
        raise ValidationError(f"q must be a QTensor, got a plain {parts.dtype} array")
    if not jnp.issubdtype(wanted, jnp.floating):
        raise ValidationError(f"dtype must be a floating-point type, got {wanted}")
    return dequantize_values(parts.dense(), parts.quantization, wanted)


def quantize_values(x: jax.Array, quantization: QuantizationInfo) -> jax.Array:
    scale, zero_point = parameters(quantization)
    steps = jnp.round(x.astype(jnp.float32) * (np.float32(1) / scale))
    limits = np.iinfo(quantization.dtype)
    # The cast saturates, which matters for int32, whose upper limit float32 cannot hold.
    stored = jnp.where(jnp.isnan(steps), 0, steps) + zero_point.astype(np.float32)
    return jnp.clip(stored, float(limits.min), float(limits.max)).astype(quantization.dtype)


def dequantize_values(
    values: jax.Array, quantization: QuantizationInfo, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    scale, zero_point = parameters(quantization)
    exact = np.promote_types(dtype, np.float32) if dtype == np.float64 else np.float32
    return ((values.astype(exact) - zero_point.astype(exact)) * scale.astype(exact)).astype(dtype)


def convert_quantization(
    values: jax.Array, source: QuantizationInfo | None, target: QuantizationInfo
) -> jax.Array:
    """Converts stored values from `source` to `target`. With no `source` they are real values."""
    if source == target:
        return values
    return quantize_values(dequantize_values(values, source) if source else values, target)


def quantize_steps(
    steps: jax.Array, source: QuantizationInfo, target: QuantizationInfo
) -> jax.Array:
    """Quantizes real values that are given as float32 multiples of `source`'s scale."""
    return quantize_values(steps * parameters(source)[0], target)


def output_quantization(x: Parts, requested: object) -> QuantizationInfo | None:
    """The checked `out_quantization` of an operator that keeps its input's by default."""
    if requested is None:
        return x.quantization
    if x.quantization is None:
        raise ValidationError("out_quantization is for a QTensor, but x is a plain array")
    return require_quantization("out_quantization", requested)


def image_quantization(x: Parts, requested: object, layout: str) -> QuantizationInfo | None:
    """`output_quantization` for an image operator, whose scales must lie along the channels."""
    target = output_quantization(x, requested)
    target = target and fit_to_shape(target, x.shape)
    require_scales_on_channels(Parts(x.array, None, target), layout)
    return target
