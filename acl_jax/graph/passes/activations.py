"""Recognizes an activation by what it computes, however it is written.

The elementwise nodes that follow a value are put in a normal form, and so is each function that
kernels can apply. Equal forms prove that the two agree on every real number. Both are then run on
the infinities and NaN, which no form speaks of.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.choice import Choice
from acl_jax.graph.constants import known_scalar
from acl_jax.graph.control import Control
from acl_jax.graph.match import terms
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.piecewise import IDENTITY, Piecewise, form_of_graph, form_of_node
from acl_jax.graph.match.terms import ZERO, NoNormalForm, Sum
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.layout import Reframed
from acl_jax.graph.reading import read
from acl_jax.ir.folding import apply_in_numpy
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES
from acl_jax.ops.activation import Activation

_MAX_NODES = 24  # the longest usual spelling, gelu's, has nine
_SIX_DIGITS = 1e-6  # how closely a model must write a constant such as sqrt(2 / pi)
_ROUNDINGS = 16  # how many units in the last place a spelling may lose
_SPECIAL = np.array([np.nan, np.inf, -np.inf])
# These can only veto a match: a formula may round on purpose, or give a zero the other sign.
_ORDINARY = np.outer([1, -1], [0.013, 0.37, 1.3, 2.7, 4.1, 7.7]).ravel()
_FLOAT32 = np.dtype(np.float32)


class Spelling(NamedTuple):
    """An activation, and the model's nodes for it. They read `x`, and then some constants."""

    activation: Activation
    written: Graph


def match_activation(x: Value, matcher: Matcher, *, shared: bool = False) -> Spelling | None:
    """The longest activation of `x` whose steps nothing else uses; nor `x`, unless `shared`."""
    nodes, forms = _functions_of(x, matcher)
    for last in reversed(nodes):
        steps = Graph((x,), tuple(nodes), last.outputs).prune().nodes
        has_every_user = shared or set(matcher.users[x]) <= set(steps)
        if not (has_every_user and matcher.is_private(steps, last.output)):
            continue
        constants = dict.fromkeys(v for node in steps for v in node.operands if v.known)
        written = Graph((x, *(v for v in constants if v.held is None)), steps, last.outputs)
        if activation := _identify(forms[last.output].simplify(), written):
            return Spelling(activation, written)
    return None


def has_usual_slope(clamp: Activation, written: Graph) -> bool:
    """Whether the user's derivative is that of `jax.nn.relu`: one between the bounds, else zero."""
    x, (node, *others) = written.inputs[0], written.nodes
    if clamp.bounds is None or others or node.operands != (x,) or node.kind != "custom_jvp_call":
        return False
    function = node.op
    while isinstance(function, Reframed):
        function = function.function
    assert isinstance(function, Control)
    aval = function.eqn.outvars[0].aval
    assert isinstance(aval, jax.core.ShapedArray)
    if aval.sharding.mesh.manual_axes != jax.sharding.get_abstract_mesh().manual_axes:
        return False  # the rule can only be traced inside its shard_map

    def tangent(point: jax.Array, change: jax.Array) -> jax.Array:
        return jax.jvp(lambda y: function.run([y], Choice("xla"))[0], [point], [change])[1]

    change, (low, high) = terms.symbol("change"), clamp.bounds
    try:  # a rule may refuse to run, which matters only if the user differentiates
        rule = read(jax.make_jaxpr(tangent)(aval, aval))
        slope = form_of_graph(rule, [IDENTITY, Piecewise((change,))], x.dtype).simplify()
    except Exception:
        return False
    below, above = ((ZERO, ZERO) * math.isfinite(bound) for bound in (low, high))
    cuts = tuple(Fraction(bound) for bound in (low, high) if math.isfinite(bound))
    at_nan = _values_at(rule, [np.asarray(number, x.dtype) for number in (np.nan, 1)])
    return slope == Piecewise((*below, change, *above), cuts) and bool(at_nan == 0)


def _functions_of(x: Value, matcher: Matcher) -> tuple[list[Node], dict[Value, Piecewise]]:
    """The nodes that are functions of `x` alone, each after its inputs, and their normal forms."""
    values, nodes, forms = [x], list[Node](), {x: IDENTITY}
    for value in values:
        for node in matcher.users[value]:
            if node is None or node in nodes or len(nodes) == _MAX_NODES:
                continue
            is_ready = all(v in forms or v.known for v in node.operands)
            if is_ready and [v.shape for v in node.outputs] == [x.shape]:
                with contextlib.suppress(NoNormalForm):
                    forms[node.output] = form_of_node(node, forms, x.dtype)
                    nodes.append(node)
                    values.append(node.output)
    return nodes, forms


def _identify(form: Piecewise, written: Graph) -> Activation | None:
    dtype = written.inputs[0].dtype
    if written.outputs[0].dtype not in (dtype, _FLOAT32) or form.has_isolated_points:
        return None
    for activation in _candidates(form):
        definition, wanted = _definition(activation)
        if _is_same_function(form, wanted, dtype) and _runs_alike(written, definition):
            return activation
    return None


def _candidates(form: Piecewise) -> Iterator[Activation]:
    """The activations that have as many pieces as `form`, with its own constants."""
    first, last = form.pieces[0], form.pieces[-1]
    if not form.cuts:
        yield from map(Activation, ("logistic", "gelu", "gelu_tanh"))
        factors = (factor for product, _ in first.terms for factor in product.factors)
        yield from (Activation("swish", _round(c)) for f in factors for _, c in f.argument)
    elif first.is_polynomial and last.is_polynomial:
        low, high = (
            unbounded if 1 in piece.polynomial() else _round(piece.at(Fraction()))
            for piece, unbounded in ((first, -math.inf), (last, math.inf))
        )
        if (low, high) == (0, math.inf):
            yield Activation("relu")
        elif low < high:
            yield Activation("lu_bounded_relu" if low else "bounded_relu", high, low)
        yield Activation("hard_swish")
        # With a slope of zero this is relu as `x * (x > 0)` gives it: NaN at minus infinity.
        slope = _round(first.polynomial().get(1, Fraction()))
        yield from (Activation("leaky_relu", a) for a in ([slope] if slope else [0.0, -0.0]))


def _round(number: Fraction, dtype: np.dtype = _FLOAT32) -> float:
    if abs(number) > float(jnp.finfo(dtype).max):
        return math.inf if number > 0 else -math.inf
    return float(np.asarray(float(number)).astype(dtype))


def _definition(activation: Activation) -> tuple[Graph, Piecewise | None]:
    return _read_definition(activation, math.copysign(1, activation.a))


@functools.lru_cache(maxsize=64)
def _read_definition(activation: Activation, sign: float) -> tuple[Graph, Piecewise | None]:
    """What kernels compute. `sign` only keeps the two zeros apart in the cache."""

    def define(x: jax.Array) -> jax.Array:
        return activation(x) if activation.bounds is None else jnp.clip(x, *activation.bounds)

    graph = read(jax.make_jaxpr(define)(jax.ShapeDtypeStruct((), np.float32)))
    try:
        return graph, form_of_graph(graph, [IDENTITY], _FLOAT32).simplify()
    except NoNormalForm:  # a factor that is too large for float32
        return graph, None


def _is_same_function(form: Piecewise, wanted: Piecewise | None, dtype: np.dtype) -> bool:
    if wanted is None or _outline(form) != _outline(wanted):
        return False
    slack = max(_SIX_DIGITS, float(jnp.finfo(dtype).eps))

    def is_same(got: Fraction, want: Fraction) -> bool:
        if want == _round(want, np.dtype(jnp.bfloat16)):  # such as 0, 1 or 6, which need no digits
            return got == want or (want != 0 and _round(got, dtype) == want)
        return abs(got - want) <= Fraction(slack) * abs(want)

    return all(map(is_same, _numbers(form), _numbers(wanted)))


def _outline(form: Piecewise) -> list[object]:
    """Everything about the pieces between the cuts but their numbers."""

    def outline(piece: Sum) -> object:
        return [
            (power, [(f.function, list(dict(f.argument))) for f in factors])
            for (power, factors), _ in piece.terms
        ]

    return list(map(outline, form.pieces[::2]))


def _numbers(form: Piecewise) -> Iterator[Fraction]:
    yield from form.cuts
    for piece in form.pieces[::2]:
        for product, coefficient in piece.terms:
            yield coefficient
            yield from (c for factor in product.factors for _, c in factor.argument)


def _runs_alike(written: Graph, definition: Graph) -> bool:
    dtype = written.inputs[0].dtype
    x = np.concatenate([_SPECIAL, _ORDINARY]).astype(dtype)
    got = _values_at(written, [x]).astype(np.float32)
    want = _values_at(definition, [x.astype(np.float32)])
    slack = _ROUNDINGS * float(jnp.finfo(dtype).eps)
    is_close = np.isclose(got, want, rtol=slack, atol=slack, equal_nan=True)
    has_other_zero = (got == 0) & (want == 0) & (np.signbit(got) != np.signbit(want))
    return bool(is_close.all() and not has_other_zero.any())


def _values_at(graph: Graph, arguments: Sequence[np.ndarray]) -> np.ndarray:
    """Runs in NumPy a graph that has a normal form."""
    arrays = dict(zip(graph.inputs, arguments, strict=False))

    def read_value(value: Value) -> np.ndarray:
        return np.asarray(known_scalar(value), value.dtype) if value.known else arrays[value]

    for node in graph.nodes:
        if all(value.known for value in node.outputs):
            continue
        operands = list(map(read_value, node.operands))
        if node.kind in CUSTOM_DERIVATIVES:
            result = _values_at(node.op.bodies[0], operands)
        else:
            result = apply_in_numpy(node.kind, node.params, operands, node.output.dtype)
        arrays[node.output] = result
    return read_value(graph.outputs[0])
