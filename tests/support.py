"""Helpers that tests of every operator use."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

ROOT = Path(__file__).parents[1]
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


def to_layout(nhwc, layout):
    return nhwc if layout == "NHWC" else np.moveaxis(nhwc, -1, -3)


def assert_same(got, want):
    """Equal in shape, dtype and every value."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if got.dtype.kind == "V":  # NumPy does not see NaN in bfloat16
        got, want = got.astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(got, want)


def assert_close(got, want, tolerance=1e-5):
    """Every leaf is within `tolerance` of the largest finite value wanted."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert ours.shape == theirs.shape
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)


def compiled(function, *args, **jit_options):
    return jax.jit(function, **jit_options).lower(*args).compile()


def custom_calls(function, *args):
    """The targets of the custom calls in the compiled program."""
    return re.findall(r'custom_call_target="([^"]+)"', compiled(function, *args).as_text())


def run_python(script, *args, check=True, **environment):
    """Runs a script in a new process, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, args)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout
