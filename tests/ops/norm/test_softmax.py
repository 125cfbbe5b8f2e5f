"""The kernels of `softmax`, against `jax.nn`."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from tests.support import assert_close, random, run_on_each
from tests.support.contract import Contract, Example


def written(x, axis, beta, log):
    return (jax.nn.log_softmax if log else jax.nn.softmax)(beta * x, axis)


def with_gradient(function, x, **options):
    result, pull_back = jax.vjp(functools.partial(function, **options), x)
    return result, pull_back(random(x.shape, seed=1))


def check(run, shape, beta=1.0, log=False):
    x, options = 3 * random(shape), {"axis": 1, "beta": beta, "log": log}
    want = with_gradient(written, x, **options)
    for got in run(functools.partial(with_gradient, acl.softmax, **options), x):
        assert_close(got, want)


@given(
    outer=st.sampled_from([1, 3, 4, 6]),
    length=st.sampled_from([2, 15, 16, 17, 70]),
    inner=st.sampled_from([1, 1, 3, 16, 21]),
    beta=st.sampled_from([1.0, 0.3, -2.0]),
    log=st.booleans(),
)
def test_values_and_gradient_at_each_edge(everywhere, outer, length, inner, beta, log):
    check(everywhere, (outer, length, inner), beta, log)


@pytest.mark.parametrize("shape", [(3, 9000, 1), (700, 30, 1), (2, 900, 50)])
def test_long_rows_and_many(everywhere, shape):
    check(everywhere, shape)


@pytest.mark.parametrize("shape", [(7, 40, 1), (2, 700, 3)])
def test_teams_of_items(like_a_gpu, shape):
    check(functools.partial(run_on_each, [like_a_gpu]), shape)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_infinities_and_nan(everywhere, axis, log):
    low = -np.inf
    rows = [[low, 0, 0], [low] * 3, [np.inf, 0, 1], [1, np.nan, 2], [-3e38, 3e38, 0], [-1e9] * 3]
    x = np.moveaxis(np.float32(rows), 1, axis)
    for got in everywhere(functools.partial(acl.softmax, axis=axis, log=log), x):
        np.testing.assert_allclose(got, written(x, axis, 1, log), rtol=1e-6)


class TestContract(Contract):
    examples = (Example("softmax", acl.softmax, (random((8, 4, 5)),), jax.nn.softmax),)
