"""A few of the random graphs of `tests.fuzz.graphs`, and tests of the judge that it relies on."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.conftest import require
from tests.fuzz.graphs.judge import bound_results
from tests.fuzz.graphs.trial import Trial
from tests.support.graphs import W, X, cases, conv

EXAMPLES = int(os.environ.get("ACL_JAX_TEST_EXAMPLES", 12))
MASK = np.float32(X > -1)


@pytest.mark.filterwarnings("ignore::acl_jax.FallbackWarning")
@pytest.mark.parametrize("index", range(EXAMPLES))
@pytest.mark.parametrize(("seed", "name"), [(0, "cpu"), (1, "opencl")])
def test_random_graph(seed, name, index):
    trial = Trial(seed, index)
    assert trial.find_fault(require(name)) is None, trial.description


def count(mask):
    return lax.reduce_window(mask, 0.0, lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")


def gradient(activation):
    return jax.grad(lambda x: activation(conv(x)).sum())


SLIGHTLY_WRONG = {
    "an epsilon": (
        lambda x: jax.nn.sigmoid(conv(x)) + 1e-8,
        lambda x: jax.nn.sigmoid(conv(x)),
        20 * X,
    ),
    "a zero": (conv, lambda x: conv(x) + 1e-30, 0 * X),
    "a sign": (lambda x: conv(x, W * W), lambda x: conv(x, W * W) - 1e-12, 1e-20 * MASK),
    "a whole number": (count, lambda x: jnp.nextafter(count(x), 0), MASK),
    "an infinity": (count, lambda x: count(x) + 0 * x, np.where(X > 2, np.float32(np.inf), X)),
    "a slope at zero": (gradient(lambda y: jnp.maximum(y, 0)), gradient(jax.nn.relu), 0 * X),
}


@cases("right, wrong, x", SLIGHTLY_WRONG)
def test_the_judge_tells_a_fault_from_rounding(right, wrong, x):
    ((bounds,),) = bound_results(right, [(x,)])
    assert bounds.admit(jax.jit(right)(x)).all()
    assert not bounds.admit(jax.jit(wrong)(x)).all()
