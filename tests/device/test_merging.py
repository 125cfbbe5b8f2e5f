"""Formulas share a launch only where that changes no value."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from acl_jax.device import compiler

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def as_for_a_model(monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_INTERPRETED", 0)


def test_an_update_of_adam_is_one_launch(agrees, launches):
    def update(weights, mean, square, gradient):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        return weights - mean * lax.rsqrt(square + 1), mean, square

    agrees(update, *rng.random((4, 150, 128), np.float32))
    assert [launch.kernel for launch in launches] == ["map"]


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((7, 300, 12), (0, 1)), ((7, 300, 13), (0, 1)), ((3, 9000), 1), ((40, 30, 16), 1)],
)
def test_reductions_of_one_array_share_launches(agrees, like_a_gpu, launches, shape, axes):
    agrees(lambda x: (x.sum(axes), (x * x).sum(axes)), rng.random(shape, np.float32))
    assert {dict(launch.program.macros)["RESULT_COUNT"] for launch in launches} == {2}


@pytest.mark.parametrize("seed", range(8))
def test_random_sharing_and_overwriting(agrees, seed):
    def function(x, at):
        own, made = np.random.default_rng(seed), [x, x * 2]
        for _ in range(14):
            a, b = (made[i] for i in own.integers(len(made), size=2))
            steps = [
                lambda a, b: a + b,
                lambda a, b: a.T - b,
                lambda a, b: a - b.sum(0) / 8,
                lambda a, b: a + b.max(1, keepdims=True),
                lambda a, b: lax.dynamic_update_slice(a, b[:2], (at, 0)),
                lambda a, b: a[::-1] * jnp.tanh(b),
            ]
            made.append(steps[own.integers(len(steps))](a, b))
        return [y for y in made if own.random() < 0.6]

    agrees(function, rng.random((8, 8), np.float32), 3, tolerance=1e-4)
