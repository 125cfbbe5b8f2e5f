"""The static part of an attention call, which the operator and its planners share."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# What `jax.nn.dot_product_attention` puts in place of a masked score.
JAX_MASKED_SCORE = float(np.float32(-0.7) * np.finfo(np.float32).max)


class Scoring(NamedTuple):
    """How `q . k` becomes a weight: `softmax(where(mask, q . k * scale + bias, masked_score))`.

    A query that may attend to no key thus gets the mean of all values, or NaN if `masked_score`
    is minus infinity. With `zeroes_masked`, masked keys have no weight, and that query gets zeros.
    """

    scale: float
    is_causal: bool = False  # query i attends only to keys 0 to i
    masked_score: float = JAX_MASKED_SCORE
    zeroes_masked: bool = False


# The heads of each of q, k and v, among those of the array that holds them, which may be shared.
Heads = tuple[range, range, range]
