"""Calibrates quietly, and measures what 8 bits lose."""

import functools
from pathlib import Path

import numpy as np

import acl_jax as acl

VERSION_1 = Path(__file__).parents[1] / "data" / "calibration_v1.json"
calibrate = functools.partial(acl.calibrate, progress=False)


def error(got, want):
    """The root mean square of the difference, relative to the spread of what is wanted."""
    got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
    assert got.shape == want.shape
    return np.sqrt(np.mean((got - want) ** 2)) / want.std()
