"""Tells designed filters, whose results a program may rely on exactly, from trained ones."""

from __future__ import annotations

import numpy as np

_FINEST_STEP = 1 / 256  # a 5x5 binomial blur's; multiples of it add without rounding
_DEAD = 1e-10  # training leaves such filters, whose weights may underflow to zero at random


def gives_exact_results(weights: np.ndarray) -> bool:
    """Whether a plain sum with some filter of HWIO `weights` keeps what Winograd's would not.

    A filter of one sign keeps the input's sign, one of whole numbers keeps whole numbers, one with
    an empty tap does not depend on that pixel, and an infinite weight gives an infinity.
    """
    if weights.size == 0:
        return False
    weights = np.asarray(weights, np.float32)
    low, high = weights.min(axis=-2), weights.max(axis=-2)  # of each tap of each filter
    low, high = low.reshape(-1, low.shape[-1]), high.reshape(-1, high.shape[-1])
    largest = np.maximum(high, -low)
    if not np.isfinite(largest).all():
        return True
    is_alive = largest.max(axis=0) > _DEAD
    has_one_sign = (low >= 0).all(axis=0) | (high <= 0).all(axis=0)
    if (is_alive & (has_one_sign | (largest == 0).any(axis=0))).any():
        return True
    return has_whole_filter(weights[..., is_alive & _is_whole(largest)])


def has_whole_filter(weights: np.ndarray) -> bool:
    """Whether some filter, other than zeros, is of whole numbers or such simple fractions."""
    if weights.size == 0:
        return False
    first_weights = weights[(0,) * (weights.ndim - 1)]  # these rule out trained filters cheaply
    with np.errstate(invalid="ignore"):
        candidates = weights[..., _is_whole(first_weights[None])]
        return bool(candidates[..., _is_whole(candidates)].any())


def _is_whole(filters: np.ndarray) -> np.ndarray:
    """For each index of the last axis, whether all values are multiples of the finest step."""
    return (filters % _FINEST_STEP == 0).all(axis=tuple(range(filters.ndim - 1)))
