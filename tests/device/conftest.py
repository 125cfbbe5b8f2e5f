"""The OpenCL device, and a comparison of programs on it with JAX's CPU device."""

import warnings

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.device import plugin
from tests.conftest import ON_CUDA, require


@pytest.fixture(params=["opencl"])
def device(request):
    if ON_CUDA:
        pytest.skip("is run with JAX_PLATFORMS=cpu")
    return acl.jax_device(require(request.param))


@pytest.fixture
def agrees(device):
    """`agrees(function, *args)` checks that the device alone gives the CPU's results."""

    def check(function, *args, tolerance=1e-5, on_host=False):
        expected = jax.jit(function)(*args)
        with warnings.catch_warnings(), jax.default_device(device):
            warnings.simplefilter("ignore" if on_host else "error", acl.FallbackWarning)
            found = jax.jit(function)(*args)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        for got, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert got.devices() == {device}
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            if jax.dtypes.issubdtype(got.dtype, np.inexact):
                got, wanted = (np.asarray(x).astype(np.complex128) for x in (got, wanted))
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
                np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)
            else:
                np.testing.assert_array_equal(got, wanted)

    return check


@pytest.fixture
def launches(monkeypatch):
    """Those of the programs that are compiled from now on."""
    seen, compile_program = [], plugin.compile_program

    def record(*args):
        code, results = compile_program(*args)
        seen.extend(code.launches)
        return code, results

    monkeypatch.setattr(plugin, "compile_program", record)
    return seen
