"""Runs elementwise nodes on a symbol, which gives the function that they compute on every real.

Comparisons, `max` and `abs` cut the line where a linear function changes sign. Between the cuts,
and at each of them, the function is a `terms.Sum`. A boolean is the number zero or one.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from acl_jax.graph.constants import known_scalar
from acl_jax.graph.match import terms
from acl_jax.graph.match.terms import ONE, ZERO, NoNormalForm, Sum
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES

_MOST_CUTS = 8  # no activation has more than two


@dataclasses.dataclass(frozen=True)
class Piecewise:
    """`pieces` holds the function below the first cut, at it, from there to the next, and so on."""

    pieces: tuple[Sum, ...]
    cuts: tuple[Fraction, ...] = ()

    def near(self, x: Fraction) -> Sum:
        """The piece that holds `x`."""
        return self.pieces[bisect.bisect_left(self.cuts, x) + bisect.bisect_right(self.cuts, x)]

    def simplify(self) -> Piecewise:
        """The same function, without the cuts at which nothing changes."""
        pieces, cuts = [self.pieces[0]], []
        for cut, at, after in zip(self.cuts, self.pieces[1::2], self.pieces[2::2], strict=True):
            at = next((side for side in (pieces[-1], after) if _agree(at, side, cut)), at)
            if not pieces[-1] == at == after:
                pieces += [at, after]
                cuts.append(cut)
        return Piecewise(tuple(pieces), tuple(cuts))

    @property
    def has_isolated_points(self) -> bool:
        """For a simplified function: whether its value at some cut is that of neither side."""
        pieces = self.pieces
        return any(pieces[i] not in pieces[i - 1 : i + 2 : 2] for i in range(1, len(pieces), 2))


IDENTITY = Piecewise((terms.X,))


def form_of_graph(graph: Graph, arguments: Sequence[Piecewise], dtype: np.dtype) -> Piecewise:
    """The function that a graph computes, from those of its first inputs."""
    return _form_of_body(graph, dict(zip(graph.inputs, arguments, strict=False)), dtype)


def _form_of_body(graph: Graph, forms: dict[Value, Piecewise], dtype: np.dtype) -> Piecewise:
    for node in graph.nodes:
        if not (node.outputs and all(value.known for value in node.outputs)):
            form = form_of_node(node, forms, dtype)
            forms[node.output] = form
    return _form_of_value(graph.outputs[0], forms)


def form_of_node(node: Node, forms: Mapping[Value, Piecewise], dtype: np.dtype) -> Piecewise:
    """The function that a node computes, from those of its operands that are not constants.

    Rounding to `dtype`, or to a wider one, is ignored. Any other conversion has no normal form.
    """
    if len(node.outputs) != 1 or node.op.has_effects or not _holds(node.output.dtype, dtype):
        raise NoNormalForm
    if node.kind in CUSTOM_DERIVATIVES:
        body = node.op.bodies[0]
        pairs = zip(body.inputs, node.operands, strict=True)
        return _form_of_body(body, {a: forms[b] for a, b in pairs if b in forms}, dtype)
    if node.kind in _CHOICES:
        return _choose_among(node.kind, node.operands, forms)
    operands = [_form_of_value(value, forms) for value in node.operands]
    if node.kind in _COMPARISONS:
        return _compare(_COMPARISONS[node.kind], *operands)
    if node.kind in ("abs", "sign"):
        sign = _compare(lambda sign: sign, operands[0], Piecewise((ZERO,)))
        return sign if node.kind == "sign" else _combine(operator.mul, sign, *operands)
    if node.kind == "integer_pow":
        return _combine(lambda base: base ** node.params["y"], *operands)
    is_test = node.kind == "convert_element_type" and node.output.dtype == bool
    if node.kind not in _SMOOTH or (is_test and node.operands[0].dtype != bool):
        raise NoNormalForm
    return _combine(_SMOOTH[node.kind], *operands)


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    is_float = jnp.issubdtype(wide, jnp.floating)
    return wide in (bool, narrow) or (is_float and wide.itemsize > narrow.itemsize)


def _form_of_value(value: Value, forms: Mapping[Value, Piecewise]) -> Piecewise:
    if value in forms:
        return forms[value]
    number = known_scalar(value)
    if number is None or not math.isfinite(number):
        raise NoNormalForm
    return Piecewise((terms.constant(number),))


def _agree(one: Sum, other: Sum, x: Fraction) -> bool:
    try:
        return (one - other).at(x) == 0
    except NoNormalForm:
        return False


def _samples(cuts: Sequence[Fraction]) -> list[Fraction]:
    """One number from each piece."""
    if not cuts:
        return [Fraction()]
    ends = itertools.pairwise([cuts[0] - 1, *cuts, cuts[-1] + 1])
    return [x for low, high in ends for x in ((low + high) / 2, high)][:-1]


def _over(cuts: Iterable[Fraction], piece: Callable[[Fraction], Sum]) -> Piecewise:
    ordered = sorted(set(cuts))
    if len(ordered) > _MOST_CUTS:
        raise NoNormalForm
    return Piecewise(tuple(map(piece, _samples(ordered))), tuple(ordered))


def _combine(function: Callable[..., Sum], *operands: Piecewise) -> Piecewise:
    cuts = (cut for operand in operands for cut in operand.cuts)
    return _over(cuts, lambda x: function(*(operand.near(x) for operand in operands)))


def _compare(of_sign: Callable[[int], int], left: Piecewise, right: Piecewise) -> Piecewise:
    """A function of the sign of `left - right`, whose pieces must be straight lines."""
    difference, roots = _combine(operator.sub, left, right), []
    for piece in difference.pieces:
        line = piece.polynomial()
        if max(line, default=0) > 1:
            raise NoNormalForm
        if 1 in line and difference.near(root := -line.get(0, Fraction()) / line[1]) == piece:
            roots.append(root)

    def result(x: Fraction) -> Sum:
        value = difference.near(x).at(x)
        return terms.constant(of_sign((value > 0) - (value < 0)))

    return _over([*difference.cuts, *roots], result)


def _choose_among(
    kind: str, operands: Sequence[Value], forms: Mapping[Value, Piecewise]
) -> Piecewise:
    if kind == "clamp":
        low, x, high = operands
        return _limit("min", _limit("max", _form_of_value(x, forms), low, forms), high, forms)
    x, bound = operands if operands[0] in forms else operands[::-1]
    return _limit(kind, _form_of_value(x, forms), bound, forms)


def _limit(kind: str, x: Piecewise, bound: Value, forms: Mapping[Value, Piecewise]) -> Piecewise:
    """The "max" or "min" of `x` and a bound, which may be the infinity that bounds nothing."""
    losing = -1 if kind == "max" else 1
    if known_scalar(bound) == losing * math.inf:
        return x
    other = _form_of_value(bound, forms)
    return _combine(_select, _compare(lambda sign: sign == losing, x, other), x, other)


def _select(which: Sum, *cases: Sum) -> Sum:
    if which not in (ZERO, ONE) or len(cases) != 2:
        raise NoNormalForm
    return cases[which == ONE]


def _raise(base: Sum, exponent: Sum) -> Sum:
    whole = exponent.at(Fraction())
    if exponent != terms.constant(int(whole)):
        raise NoNormalForm
    return base ** int(whole)


_TWO = terms.constant(2)
_CHOICES = ("max", "min", "clamp")
_COMPARISONS: dict[str, Callable[[int], int]] = {
    "lt": lambda sign: sign < 0,
    "le": lambda sign: sign <= 0,
    "gt": lambda sign: sign > 0,
    "ge": lambda sign: sign >= 0,
    "eq": lambda sign: sign == 0,
    "ne": lambda sign: sign != 0,
}
_SMOOTH: dict[str, Callable[..., Sum]] = {
    **dict.fromkeys(("copy", "stop_gradient", "name", "convert_element_type"), lambda x: x),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "square": lambda x: x * x,
    "pow": _raise,
    "exp": lambda x: terms.applied("exp", x),
    "expm1": lambda x: terms.applied("exp", x) - ONE,
    "logistic": lambda x: terms.sigmoidal("logistic", x),
    "tanh": lambda x: _TWO * terms.sigmoidal("logistic", _TWO * x) - ONE,
    "erf": lambda x: _TWO * terms.sigmoidal("step", x) - ONE,
    "erfc": lambda x: _TWO * terms.sigmoidal("step", -x),
    "and": operator.mul,
    "or": lambda a, b: a + b - a * b,
    "not": lambda a: ONE - a,
    "select_n": _select,
}
