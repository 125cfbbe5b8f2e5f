"""The matcher, on a formula that branches and rejoins, and the normal form of smooth functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.patterns import Apply, Capture, Number, Rearranged, optional
from acl_jax.graph.match.piecewise import IDENTITY, form_of_graph
from acl_jax.graph.match.terms import NoNormalForm
from acl_jax.graph.reading import read
from tests.support.graphs import cases

IMAGE, EPSILON = Capture(), Number()
TOTAL = Apply("reduce_sum", IMAGE)
MEAN = Rearranged(TOTAL)
CENTRED = IMAGE - MEAN / 3
FORMULA = optional("neg", CENTRED * Apply("rsqrt", CENTRED * CENTRED + EPSILON))


def graph_of(function):
    return read(jax.make_jaxpr(function)(*np.zeros((2, 3, 3), np.float32)))


def find(function, **options):
    graph = graph_of(function)
    return Matcher(graph, **options).match(FORMULA, graph.outputs[0]), graph


def centre(x, axis=1):
    return x - x.sum(axis, keepdims=True) / 3


def squash(c, other=None):
    return c * lax.rsqrt(c * (c if other is None else other) + 0.25)


custom_squash = jax.custom_jvp(squash)
custom_squash.defjvp(lambda primals, tangents: (squash(primals[0]), tangents[0]))


@cases(
    "function",
    {
        "plain": lambda x, y: squash(centre(x)),
        "negated": lambda x, y: -squash(centre(x)),
        "commuted": lambda x, y: lax.rsqrt(0.25 + (c := centre(x)) * c) * c,
        "computed twice": lambda x, y: squash(centre(x), centre(x)),
        "copied": lambda x, y: squash(c := centre(x), jnp.copy(c)),
    },
)
def test_spellings_match(function):
    found, graph = find(function)
    assert found.nodes == graph.nodes
    assert (found.value(IMAGE), found.number(EPSILON)) == (graph.inputs[0], 0.25)
    assert (found.node(TOTAL).params["axes"], found.axes(MEAN)) == ((1,), (0, None))


@cases(
    "function",
    {
        "another value": lambda x, y: squash(centre(x), centre(y)),
        "another axis": lambda x, y: squash(centre(x), centre(x, 0)),
        "another constant": lambda x, y: squash(x - x.sum(1, keepdims=True) / 3.0001),
        "reversed": lambda x, y: squash(x.sum(1, keepdims=True) / 3 - x),
        "transposed": lambda x, y: squash(c := centre(x), c.T),
        "rounded": lambda x, y: squash(centre(x).astype(jnp.bfloat16).astype(x.dtype)),
        "a second user": lambda x, y: (squash(c := centre(x)), c),
    },
)
def test_near_misses_do_not(function):
    assert find(function, any_derivative=True)[0] is None


@cases(
    "function",
    {
        "stop_gradient": lambda x, y: squash(lax.stop_gradient(centre(x))),
        "custom_jvp": lambda x, y: custom_squash(centre(x)),
    },
)
def test_another_derivative_matches_only_on_request(function):
    assert find(function)[0] is None
    found, graph = find(function, any_derivative=True)
    assert found.nodes == graph.nodes


def test_a_value_inside_the_match_is_not_captured():
    graph, pattern = graph_of(lambda x, y: (z := x * y) + z), Capture() * Capture() + Capture()
    assert Matcher(graph).match(pattern, graph.outputs[0]) is None
    assert Matcher(graph).match(pattern, graph.outputs[0], shared=True).nodes == graph.nodes


def form(function):
    graph = graph_of(lambda x, y: function(x))
    return form_of_graph(graph, [IDENTITY], np.dtype(np.float32)).simplify()


@cases(
    "one, other",
    {
        "tanh": (lax.logistic, lambda x: jnp.tanh(x / 2) / 2 + 0.5),
        "mirrored": (lax.logistic, lambda x: 1 - 1 / (jnp.exp(x) + 1)),
        "erf": (lax.erfc, lambda x: 1 + lax.erf(-x)),
        "ramps": (jax.nn.relu6, lambda x: jax.nn.relu(x) - jax.nn.relu(x - 6)),
    },
)
def test_equal_functions_have_one_form_and_no_epsilon_is_lost(one, other):
    assert form(one) == form(other) != form(lambda x: other(x) + 1e-30)


def test_a_formula_that_would_explode_is_refused():
    with pytest.raises(NoNormalForm):
        form(lambda x: ((lax.erf(x) + lax.logistic(x) + x) ** 8) ** 8)
