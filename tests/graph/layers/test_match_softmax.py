"""The recognizer of softmax, on its spellings and its near misses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.softmax import match_softmax
from acl_jax.graph.reading import read
from tests.support.graphs import logsumexp

X, MASK = np.zeros((4, 4, 4), np.float32), np.ones((4, 4), bool)


def recognize(function, x=X):
    graph = read(jax.make_jaxpr(function)(x, MASK))
    return match_softmax(graph.outputs[0], Matcher(graph)), graph


def powers(x, axis=1):
    return jnp.exp(x - x.max(axis, keepdims=True))


def by_hand(x, finish=lambda e, total: e / total):
    e = powers(x)
    return finish(e, e.sum(1, keepdims=True))


def with_custom_jvp(x, **options):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(x, 1, **options)


straight_through = jax.custom_jvp(lambda x: by_hand(x))
straight_through.defjvp(lambda x, t: (straight_through(*x), t[0]))

SPELLINGS = {
    "jax.nn": lambda x, m: jax.nn.softmax(x, 1),
    "log": lambda x, m: jax.nn.log_softmax(x, 1),
    "where": lambda x, m: jax.nn.softmax(x, 1, where=m),
    "log where": lambda x, m: jax.nn.log_softmax(x, 1, where=m),
    "custom": lambda x, m: with_custom_jvp(x),
    "custom where": lambda x, m: with_custom_jvp(x, where=m),
    "by hand": lambda x, m: by_hand(x),
    "reciprocal": lambda x, m: by_hand(x, lambda e, total: e * (1 / total)),
    "inverse": lambda x, m: by_hand(x, lambda e, total: jnp.reciprocal(total) * e),
    "exp of it": lambda x, m: jnp.exp(jax.nn.log_softmax(x, 1)),
    "merged": lambda x, m: jnp.exp(x - logsumexp(x, 1)),
    "log merged": lambda x, m: x - logsumexp(x, 1),
    "in float32": lambda x, m: jax.nn.softmax(x.astype("float32"), 1).astype(x.dtype),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, dtype):
    found, graph = recognize(SPELLINGS[name], X.astype(dtype))
    assert (found.x, found.axes, found.is_log) == (graph.inputs[0], (1,), "log" in name)
    assert found.merges_logarithm == ("merged" in name)
    assert set(found.nodes) == {node for node in graph.nodes if not node.output.known}
    if "where" in name:
        assert (found.mask, found.mask_axes) == (graph.inputs[1], (None, 0, 1))


NEAR_MISSES = {
    "another row's maximum": lambda x, m: (
        (e := jnp.exp(x.swapaxes(0, 2) - x.max(1, keepdims=True))) / e.sum(1, keepdims=True)
    ),
    "no shift": lambda x, m: jnp.exp(x) / jnp.exp(x).sum(1, keepdims=True),
    "two axes": lambda x, m: (e := powers(x, 2)) / e.sum(1, keepdims=True),
    "another row's sum": lambda x, m: (e := powers(x)) / e.sum(1)[None],
    "epsilon": lambda x, m: by_hand(x, lambda e, total: e / (total + 1e-6)),
    "constant sum": lambda x, m: by_hand(x, lambda e, total: e / lax.stop_gradient(total)),
    "rounded sum": lambda x, m: by_hand(x, lambda e, total: e / total.astype("float16")),
    "second user": lambda x, m: by_hand(x, lambda e, total: (e / total, total)),
    "own derivative": lambda x, m: straight_through(x),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    assert recognize(NEAR_MISSES[name])[0] is None
