"""Tells designed filters, whose results a program may rely on exactly, from trained ones."""

from __future__ import annotations

import math

import numpy as np

_FINEST_STEP = 1 / 256  # a 5x5 binomial blur's; multiples of it add without rounding
_DEAD = 1e-10  # training leaves such filters, whose weights may underflow to zero at random
_SAMPLED_CHANNELS = 8  # enough to rule out a trained filter without reading the rest


def is_designed(weights: np.ndarray) -> bool:
    """Whether a plain sum with some filter of HWIO `weights` keeps what Winograd's would not.

    A filter of one sign keeps the input's sign, one of whole numbers keeps whole numbers, one with
    an empty tap does not depend on that pixel, and an infinite weight gives an infinity.
    """
    if weights.size == 0:
        return False
    weights = np.asarray(weights, np.float32)
    if not np.isfinite(weights).all():
        return True
    candidates = weights[..., _have_structure(weights[..., :_SAMPLED_CHANNELS, :])]
    return bool(np.abs(candidates[..., _have_structure(candidates)]).max(initial=0) > _DEAD)


def _have_structure(weights: np.ndarray) -> np.ndarray:
    """For each filter: whether it has one sign, only whole steps, or an empty tap."""
    taps = weights.reshape(math.prod(weights.shape[:-2]), *weights.shape[-2:])
    has_one_sign = (taps >= 0).all((0, 1)) | (taps <= 0).all((0, 1))
    return has_one_sign | _are_whole(taps) | (taps == 0).all(1).any(0)


def has_whole_filter(weights: np.ndarray) -> bool:
    """Whether a filter of HWIO `weights` holds only whole steps, which sum without rounding."""
    weights = np.asarray(weights, np.float32)
    candidates = weights[..., _are_whole(weights[..., :_SAMPLED_CHANNELS, :])]
    return bool(candidates[..., _are_whole(candidates)].any())


def _are_whole(weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (weights % _FINEST_STEP == 0).all(axis=tuple(range(weights.ndim - 1)))
