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

ROOT = Path(__file__).parents[2]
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


def random_rois(count, shape, scale, seed):
    """Boxes that may be inverted, empty or outside, with corners on ties as often as not."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-0.3, 1.3, (count, 4)) * np.tile(shape[2:0:-1], 2) / scale
    corners[::2] = np.round(corners[::2])
    return np.column_stack([rng.integers(0, shape[0], count), corners]).astype(np.float32)


def greedy_nms(boxes, scores, threshold, classes=None):
    """The indices that non-maximum suppression keeps, best first."""
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in np.argsort(-scores, kind="stable").tolist():
        rivals = np.array(kept, int)
        rivals = rivals if classes is None else rivals[classes[rivals] == classes[i]]
        near = np.maximum(boxes[rivals, :2], boxes[i, :2])
        shared = np.maximum(np.minimum(boxes[rivals, 2:], boxes[i, 2:]) - near, 0).prod(1)
        with np.errstate(invalid="ignore"):
            if not (shared / (areas[rivals] + areas[i] - shared) > threshold).any():
                kept.append(i)
    return kept


def row(values, dtype=np.float32):
    """An NHWC image that is one row of one channel."""
    return np.array(values, dtype).reshape(1, 1, -1, 1)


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


def run_with_cache(script, folder, *args):
    """The words that a script prints, with JAX's persistent cache in `folder`.

    It may call `count("hits")` or `count("misses")`.
    """
    preamble = """
        import sys, jax, numpy as np, acl_jax as acl
        jax.config.update("jax_compilation_cache_dir", sys.argv.pop(1))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        count = lambda kind: sum(name.endswith(f"cache_{kind}") for name in events)
    """
    whole = textwrap.dedent(preamble) + textwrap.dedent(script)
    return run_python(whole, folder, *args, JAX_PLATFORMS="cpu").split()


def check_forking(backend, unopened):
    """A fork works while the expression `unopened` holds, and is a clear error after a call."""
    script = f"""
        import os, sys, numpy as np, acl_jax as acl
        from pathlib import Path
        assert {unopened}
        def compute():
            try:
                print(acl.pad(np.ones(1), 1, backend=sys.argv[1]), flush=True)
            except acl.BackendError as error:
                print(error, flush=True)
        def in_child():
            if os.fork() == 0:
                compute()
                os._exit(0)
            os.wait()
        in_child()
        compute()
        in_child()
    """
    first, second, third = run_python(script, backend, JAX_PLATFORMS="cpu").splitlines()
    assert first == second == "[0. 1. 0.]"
    assert "before this process was forked" in third
