"""Exact means of integers of any width, from int32 sums of 8-bit digits.

Back ends supply only the sums, which have one right value; so every back end gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.errors import ValidationError
from acl_jax.ops.rounding import divide
from acl_jax.tensor.view import Parts

_ROOM_BITS = 30  # each dividend of the long division is below `2 * count << digit bits`, in int32
_FRACTIONS = 2**16  # `Mean.subtract` rounds to multiples of its reciprocal


class Mean(NamedTuple):
    """An exact mean: `whole + remainder / divisor`, where `0 <= remainder < divisor`."""

    whole: jax.Array
    remainder: jax.Array
    divisor: jax.Array

    def round(self) -> jax.Array:
        """The nearest integer, with halves away from zero."""
        return self.whole + (2 * self.remainder + (self.whole >= 0) > self.divisor)

    def subtract(self, origin: int | np.ndarray) -> jax.Array:
        """The mean less `origin`, in float32. A fused multiply-add cannot change it."""
        step = divide(jnp.float32(_FRACTIONS), self.divisor)
        fraction = jnp.round(self.remainder * step)
        return self.whole.astype(jnp.float32) - np.float32(origin) + fraction / _FRACTIONS


def exact_mean(
    x: Parts,
    window_sums: Callable[[Any], jax.Array],
    count: jax.Array,
    largest_count: int,
    padded: jax.Array,
    padding_value: int | np.ndarray,
) -> Mean:
    """Averages each window by long division, a digit of `x` at a time.

    A window has `count` values, of which `padded` are `padding_value` and the rest come from `x`.
    """
    bits = min(8, _ROOM_BITS - largest_count.bit_length())
    if bits < 1:
        raise ValidationError(
            f"a window of integers must have fewer than 2**{_ROOM_BITS - 1} pixels, "
            f"got {largest_count}; convert x to floats"
        )
    is_signed = jnp.issubdtype(x.dtype, jnp.signedinteger)
    shifts = range(0, 8 * x.dtype.itemsize, bits)[::-1]

    def digit(values: Any, shift: int) -> Any:
        if shift == shifts[0]:
            return (values >> shift).astype(np.int8 if is_signed else np.uint8)
        return (values >> shift).astype(np.uint8) & np.uint8((1 << bits) - 1)

    whole = jnp.zeros((), x.dtype if x.dtype.itemsize >= 4 else jnp.int32)
    remainder = jnp.zeros((), jnp.int32)
    for shift in shifts:
        sums = window_sums(x if len(shifts) == 1 else digit(x.dense(), shift))
        sums += padded * digit(np.asarray(padding_value), shift).astype(np.int32)
        quotient, remainder = _divmod((remainder << bits) + sums, count)
        whole = (whole << bits) + quotient.astype(whole.dtype)
    return Mean(whole, remainder, count)


def _divmod(total: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`divmod` for small quotients. Integer division has no vector instruction."""
    estimate = jnp.round(total * (np.float32(1) / count)).astype(jnp.int32)
    quotient = estimate - (estimate * count > total)
    return quotient, total - quotient * count
