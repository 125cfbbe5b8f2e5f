"""What a float32 result may be, as an interval in float64 around each element.

A sum may be off by its rounding error in any order, which is a fraction of its terms' sizes. So a
sum of zeros is zero, a sum of one sign keeps it, and a small sum of whole numbers is exact.
"""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

CONSTANT, ARGUMENT, COMPUTED = range(3)
_HEADROOM = 64  # how far a partial result may rise above the sum of its terms' sizes


@dataclasses.dataclass(frozen=True)
class Bounds:
    """An infinity or a NaN is both bounds. From -inf to inf means anything, even NaN."""

    low: np.ndarray
    high: np.ndarray
    size: np.ndarray  # the sum of the sizes of its terms, back to the last step that is not linear
    source: int = COMPUTED

    @classmethod
    def exactly(cls, array, source):
        values = np.asarray(array).astype(np.float64)
        return cls(values, values, finite_part(np.abs(values)), source)

    @classmethod
    def between(cls, low, high, is_open=False, size=None):
        """`is_open` marks the elements that may be anything."""
        is_same = (low == high) | (np.isnan(low) & np.isnan(high))
        is_open = is_open | ~(is_same | (np.isfinite(low) & np.isfinite(high)))
        low, high = np.where(is_open, -np.inf, low), np.where(is_open, np.inf, high)
        size = np.maximum(np.abs(low), np.abs(high)) if size is None else size
        return cls(low, high, np.broadcast_to(finite_part(size), low.shape))

    @classmethod
    def of_corners(cls, function, *operands, is_open=False, size=None):
        """For an elementwise function that is monotonic in each operand."""
        ends = [(each.low, each.high) for each in operands]
        values = np.array([function(*corner) for corner in itertools.product(*ends)], np.float64)
        is_open = is_open | (np.isnan(values).any(0) & ~np.isnan(values).all(0))
        for each in operands:
            is_open = is_open | each.is_open
        return cls.between(values.min(0), values.max(0), is_open, size)

    @property
    def is_open(self):
        return (self.low == -np.inf) & (self.high == np.inf)

    @property
    def is_finite(self):
        return np.isfinite(self.low)

    @property
    def is_exact(self):
        return (self.low == self.high) | np.isnan(self.low)

    @property
    def is_whole(self):
        return (self.low == self.high) & (self.low == np.round(self.low))

    @property
    def holds_zero(self):
        return (self.low <= 0) & (self.high >= 0)

    def round(self, dtype, steps, is_whole=False):
        """Widened by `steps` roundings to `dtype`, but not where all terms are small and whole."""
        if not jnp.issubdtype(dtype, jnp.floating):
            return self
        info = jnp.finfo(dtype)
        error = steps * (float(info.eps) * self.size + float(info.tiny) * (self.size > 0))
        rounded = self.widen(np.where(is_whole & (self.size * float(info.eps) < 1), 0, error))
        may_overflow = self.size > float(info.max) / _HEADROOM
        return Bounds.between(rounded.low, rounded.high, may_overflow, self.size)

    def widen(self, error):
        error = np.where(self.is_finite, error, 0)
        return Bounds.between(self.low - error, self.high + error, self.is_open, self.size + error)

    def clip(self, least, most):
        low, high = np.clip(self.low, least, most), np.clip(self.high, least, most)
        return Bounds.between(low, high, self.is_open)

    def admit(self, array):
        """Which elements of the array are within the bounds."""
        values = np.asarray(array).astype(np.float64)
        is_inside = (self.low <= values) & (values <= self.high)
        return is_inside | self.is_open | (np.isnan(values) & np.isnan(self.low))


def finite_part(array):
    return np.where(np.isfinite(array), array, 0)
