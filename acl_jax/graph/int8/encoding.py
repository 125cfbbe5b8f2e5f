"""How one activation tensor is stored in bytes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from acl_jax.errors import ValidationError
from acl_jax.graph.int8.calibration import Range
from acl_jax.ops.quantized.conversion import to_bytes_in_lax
from acl_jax.ops.quantized.quantize import dequantize_values
from acl_jax.tensor.output_stage import only_zero_point
from acl_jax.tensor.quantization import QuantizationInfo, parameters

_DEAD = 1e-9  # a narrower range is taken to be a tensor of zeros


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """`real = shares[channel] * scale * (stored - zero_point)`, in uint8, which x86 prefers.

    Kernels know only the one scale. The shares cost nothing, because they are folded into the
    weights of the layer that writes the tensor and of those that read it. They keep a few loud
    channels from taking all the steps.
    """

    quantization: QuantizationInfo
    shares: np.ndarray | float = 1.0

    @classmethod
    def from_bounds(cls, low: float, high: float) -> Encoding:
        scale = (high - low if high - low > _DEAD else 1) / 255
        return cls(QuantizationInfo(scale, round(-low / scale), np.uint8))

    @classmethod
    def from_ranges(
        cls, ranges: Sequence[Range], bounds: tuple[float, float], per_channel: bool
    ) -> Encoding:
        """The encoding that covers all of `ranges`, for a tensor that lies within `bounds`."""
        low = max(min(each.low for each in ranges), min(bounds[0], 0))
        high = min(max(each.high for each in ranges), max(bounds[1], 0))
        whole = cls.from_bounds(low, high)
        if not per_channel or not all(each.shares for each in ranges):
            return whole
        shares = np.max([each.shares for each in ranges], 0).astype(np.float32)
        return cls(whole.quantization, shares)

    def factors(self, channels: int) -> np.ndarray:
        """Each channel's steps in one unit of its real values."""
        return np.full(channels, 1 / (self.shares * parameters(self.quantization)[0]), np.float32)


def quantize(x: jax.Array, *, encoding: Encoding) -> jax.Array:
    factors, zero_point = encoding.factors(x.shape[-1]), only_zero_point(encoding.quantization)
    return to_bytes_in_lax(without_derivative(x), None, jnp.asarray(factors), zero_point=zero_point)


def remainder(x: jax.Array, stored: jax.Array, *, encoding: Encoding) -> jax.Array:
    """A second byte, for what `quantize` rounded away."""
    left = x - dequantize(stored, encoding=encoding, dtype=x.dtype)
    return quantize(
        left, encoding=Encoding(remainder_quantization(encoding.quantization), encoding.shares)
    )


def remainder_quantization(quantization: QuantizationInfo) -> QuantizationInfo:
    """The quantization of a `remainder`, whose bytes span one of `quantization`'s steps."""
    return QuantizationInfo(parameters(quantization)[0] / 254, 128, np.uint8)


def dequantize(stored: jax.Array, *, encoding: Encoding, dtype: DTypeLike) -> jax.Array:
    real = dequantize_values(stored, encoding.quantization)
    return (real * _per_channel(real, encoding.shares)).astype(dtype)


def _per_channel(x: jax.Array, factors: np.ndarray | float) -> jax.Array:
    return jnp.asarray(np.reshape(factors, (1,) * (x.ndim - 1) + (-1,)), jnp.float32)


@jax.custom_jvp
def without_derivative(x: jax.Array) -> jax.Array:
    """Returns `x`, but raises if differentiated: rounding's zero slope would pass unnoticed."""
    return x


@without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValidationError(
        "accelerate: a function with a calibration runs in int8, which has no derivative. "
        "Differentiate acl.accelerate(fn) without the calibration, or put jax.lax.stop_gradient "
        "on its arguments to train only what follows it"
    )
