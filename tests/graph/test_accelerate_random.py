"""Random small graphs give the same values and gradients before and after `accelerate`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acl_jax as acl
from tests.support import assert_close
from tests.support.random_graphs import RandomGraph

EXAMPLES = int(os.environ.get("ACL_JAX_TEST_EXAMPLES", 12))


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_graph(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(rng.choice([1, 4, 4, 3], 4)).astype(np.float32)
    first = RandomGraph(seed)
    jax.eval_shape(first, x)
    weights = first.drawn

    def model(x, given):
        return RandomGraph(seed, given)(x)

    def differentiated(function):
        def loss(*args):
            outputs = function(*args)
            return sum(jnp.sin(y / 4 + 1).sum() for y in outputs), outputs

        return jax.grad(loss, (0, 1), has_aux=True)

    gradients, outputs = jax.jit(differentiated(model))(x, weights)
    assert_close(jax.jit(acl.accelerate(lambda x: model(x, weights)))(x), outputs, 1e-4)
    either_order = differentiated(acl.accelerate(model)), acl.accelerate(differentiated(model))
    got = jax.jit(either_order[seed % 2])(x, weights)
    assert_close(got[1], outputs, 1e-4)
    flat = [np.concatenate([np.ravel(g) for g in jax.tree.leaves(t)]) for t in (got[0], gradients)]
    assert_close(*flat, 1e-4)
