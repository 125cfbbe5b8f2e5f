"""Seeded arrays, and their layouts."""

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

LAYOUTS = ["NHWC", "NCHW"]
layouts = st.sampled_from(LAYOUTS)
seeds = st.integers(0, 2**31)


def random(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    if dtype is bool:
        return rng.random(shape) < 0.5
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = np.asarray(rng.standard_normal(shape))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = np.asarray(values + 1j * rng.standard_normal(shape))
    return values.astype(dtype)


def row(values, dtype=np.float32):
    """An NHWC image that is one row of one channel."""
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def to_layout(nhwc, layout):
    return nhwc if layout == "NHWC" else np.moveaxis(nhwc, -1, -3)
