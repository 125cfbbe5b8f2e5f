"""Summaries of a stream of tensors, in memory that does not grow, and the ranges they suggest."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.graph.int8.calibration import Range, round_as_stored

# A value's bin is its sign, its exponent and four more bits, so bins need no range beforehand.
_DROPPED_BITS = 19
_BINS = 1 << (32 - _DROPPED_BITS)
_CLIPS = np.geomspace(1, 1 / 16, 49)
_SMALLEST_SHARE = 1 / 8  # a channel's weights shrink with its share, and would lose their bits


class Summary(NamedTuple):
    counts: jax.Array | np.ndarray  # of the values in each bin
    lows: jax.Array | np.ndarray  # of each channel
    highs: jax.Array | np.ndarray

    def merge(self, other: Summary) -> Summary:
        counts = np.add(self.counts, other.counts, dtype=np.int64)
        return Summary(
            counts, np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        )

    def is_finite(self) -> bool:
        return not self.counts[~np.isfinite(_centres())].any()

    def extremes(self) -> Range:
        low, high = round_as_stored([min(self.lows.min(), 0), max(self.highs.max(), 0)])
        return Range(low, high)

    def range(self) -> Range:
        """The range with the least squared error, widened by how little has been seen.

        Late layers have few pixels, and respond most to what the batches did not show. The two
        margins were chosen on trained ResNets that had seen eight photographs.
        """
        pixels = int(self.counts.sum()) / len(self.lows)
        low, high = np.multiply(self._best_clip(), 1 + 0.5 / (1 + pixels / 500))
        needs = np.maximum(self.lows / (low or -math.inf), self.highs / (high or math.inf))
        typical = np.median(needs[needs > 0]) if np.any(needs > 0) else 1
        shares = np.clip(np.maximum(needs, typical) * (1 + 6000 / pixels), _SMALLEST_SHARE, 1)
        low, high = round_as_stored([low, high])
        return Range(low, high, round_as_stored(shares.round(3)) if shares.min() < 1 else ())

    def _best_clip(self) -> tuple[float, float]:
        whole, centres = self.extremes(), _centres()
        used = (self.counts > 0) & (np.abs(centres) > np.finfo(np.float32).tiny)  # zero is exact
        values, counts = np.clip(centres[used], whole.low, whole.high), self.counts[used]
        lows, highs = whole.low * _CLIPS[:, None], whole.high * _CLIPS[:, None]
        below, above = np.maximum(lows - values, 0), np.maximum(values - highs, 0)
        rounding = counts.sum() * ((highs.T - lows) / 255) ** 2 / 12
        errors = (below**2 @ counts)[:, None] + above**2 @ counts + rounding
        i, j = np.unravel_index(errors.argmin(), errors.shape)
        return lows[i, 0], highs[j, 0]


def summarize(x: jax.Array) -> Summary:
    """The histogram and per-channel extremes of one float32 tensor, channels last."""
    pixels = x.reshape(-1, x.shape[-1])
    bins = (lax.bitcast_convert_type(pixels, jnp.uint32) >> _DROPPED_BITS).astype(jnp.int32)
    counts = jnp.zeros(_BINS, jnp.int32).at[bins.ravel()].add(1, mode="promise_in_bounds")
    return Summary(counts, pixels.min(0), pixels.max(0))


def _centres() -> np.ndarray:
    bits = np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS | 1 << (_DROPPED_BITS - 1)
    with np.errstate(invalid="ignore"):
        return bits.view(np.float32).astype(np.float64)
