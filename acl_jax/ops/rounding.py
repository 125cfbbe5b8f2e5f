"""Float32 arithmetic that rounds alike on every device, for results that must not differ."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def multiply_unfused(steps: jax.Array, scale: float | Sequence[float] | np.ndarray) -> jax.Array:
    """`steps * scale` in float32, which the compiler cannot fuse with an addition that follows.

    Only some processors have a fused multiply-add, and results must not depend on that.
    """
    product = steps.astype(jnp.float32) * jnp.broadcast_to(
        np.asarray(scale, np.float32), steps.shape
    )
    return jnp.minimum(product, np.finfo(np.float32).max)


def prevent_fusion(product: jax.Array) -> jax.Array:
    """Forces `product` to be rounded here. XLA would otherwise fuse it into the next operation."""
    return jnp.maximum(product, np.finfo(product.dtype).min)


def divide(value: jax.Array, by: jax.Array | int) -> jax.Array:
    """Divides with correct rounding, which bin edges and thresholds depend on.

    In float32 XLA multiplies by reciprocals, or on a GPU approximates. The remainder repairs that.
    """
    if value.dtype != np.float32 or (isinstance(by, int) and by.bit_count() == 1):
        return value / by
    remainder, divisor = prevent_fusion(value), jnp.asarray(by, np.float32)
    estimate = prevent_fusion(remainder / divisor)
    parts = [divisor] if isinstance(by, int) and by < 2**12 else _split_mantissa(divisor)
    for half, part in itertools.product(_split_mantissa(estimate), parts):
        remainder -= half * part
    return estimate + remainder / divisor


def square_root(value: jax.Array) -> jax.Array:
    """The correctly rounded root of a float32, which a GPU only approximates."""
    remainder, estimate = prevent_fusion(value), prevent_fusion(jnp.sqrt(value))
    for first, second in itertools.product(_split_mantissa(estimate), repeat=2):
        remainder -= first * second
    return estimate + remainder / jnp.where(estimate > 0, 2 * estimate, 1)


def _split_mantissa(value: jax.Array) -> list[jax.Array]:
    """Splits a float32 into two terms of twelve bits each, so that their products are exact."""
    high = lax.reduce_precision(value, 8, 11)
    return [high, value - high]


def root_of_mean(mean: jax.Array) -> jax.Array:
    """The square root of a mean of squares. Its slope at zero is taken to be zero."""
    return jnp.where(mean == 0, 0, jnp.sqrt(jnp.where(mean == 0, 1, mean)))
