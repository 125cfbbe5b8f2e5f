"""Proves that the other equations that read an attention's softmax are its gradient.

With weights `P` and a cotangent `dO`, let `D = dO . v`. Each array that follows from `D` or from
the softmax's exponentials is written as a polynomial in those two. The gradient in the scores is
`dS = P * (D - sum(P * D))`, however the steps are ordered. All that is left afterwards must be a
product of `P` with `dO`, a product of `dS` with k or q, or `dS` itself, which is a bias's gradient.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from acl_jax.graph.constants import known_scalar
from acl_jax.graph.match.factors import (
    Labeled,
    ProductAxes,
    Run,
    after_view,
    finest,
    is_view,
    label_partner,
    label_result,
    size_of,
    without,
)
from acl_jax.graph.match.polynomials import Indicator, Polynomial
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.attention.forward import Found, Search, has_plain_algorithm, is_moderate
from acl_jax.graph.passes.attention.masks import always_holds, read_conditions
from acl_jax.graph.passes.limits import suits_kernels

Q, K, V, BIAS = range(4)  # the operator's operands
_ARITHMETIC = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}
_OTHER_STEPS = "div", "neg", "integer_pow", "select_n", "convert_element_type"


class Gradient(NamedTuple):
    """A value of the graph that is `scale` times the operator's gradient in an operand."""

    value: Labeled
    slot: int
    scale: float


class Backward(NamedTuple):
    cotangent: Labeled
    gradients: dict[Node, Gradient]  # by the node that computes each


class _Term(NamedTuple):
    array: Labeled
    polynomial: Polynomial


def find_backward(found: Found, graph: Graph, search: Search) -> Backward | None:
    """The gradient of this attention, if nothing else reads its scores or weights."""
    if found.scores.multipliers or found.outline.softmax.merges_logarithm:
        return None
    proofs = (_Proof(found, search, *each).run(graph) for each in _cotangents(found, search))
    return next(filter(None, proofs), None)


def _cotangents(found: Found, search: Search) -> Iterator[tuple[Labeled, Labeled]]:
    """The arrays that may be `dO`, since they are multiplied by v, each with its `D`."""
    v, features = found.v, set(finest(found.value_features))
    rows = [run for run in found.result.runs if without(run, v.order)]
    for node in search.users[v.value]:
        if not node or node.kind != "dot_general" or node in found.nodes:
            continue
        side = node.operands.index(v.value)
        other, axes = node.operands[1 - side], ProductAxes.of(node, 1 - side)
        if [other.shape[axis] for axis in axes.free if other.shape[axis] != 1] != list(
            map(size_of, rows)
        ):
            continue
        remaining = iter(rows)
        free = [() if other.shape[axis] == 1 else next(remaining) for axis in axes.free]
        cotangent = label_partner(node, side, v, free)
        is_whole = set(cotangent.order) == set(found.result.order)
        if (
            is_whole
            and set(v.along(ProductAxes.of(node, side).summed)) == features
            and _is_plain(node)
        ):
            yield cotangent, label_result(node, side, v, cotangent)


def _is_plain(product: Node) -> bool:
    return has_plain_algorithm(product) and all(
        map(suits_kernels, (*product.operands, product.output))
    )


class _Proof:
    def __init__(self, found: Found, search: Search, cotangent: Labeled, change: Labeled) -> None:
        self.found, self.search, self.cotangent = found, search, cotangent
        self.change = _Term(change, Polynomial.symbol("D"))
        self.terms, self.gradients = dict[Value, _Term](), dict[Node, Gradient]()

    def run(self, graph: Graph) -> Backward | None:
        found, second = self.found, self.found.outline.second.node
        if not (powers := self._find_powers()):
            return None
        self.terms = {term.array.value: term for term in (powers, self.change)}
        followers = list[Node]()
        for node in graph.nodes:
            if node is second or not any(x in self.terms for x in node.operands):
                continue
            if term := len(node.outputs) == 1 and self._evaluate(node):
                self.terms[node.output] = term
            else:
                followers.append(node)

        if not (weights := self.terms.get(second.operands[found.outline.second.slot])):
            return None
        weighted = weights.polynomial * self.change.polynomial
        slope = weighted - weights.polynomial * weighted.sum_rows()
        for number in range(len(found.scores.conditions)):
            slope *= Polynomial.symbol(Indicator(number))
        others = [n for n in followers if not self._take_product(n, weights.polynomial, slope)]
        escaping = [x for node in others for x in node.operands] + list(graph.outputs)
        if not all(self._take_bias(self.terms[x], slope) for x in escaping if x in self.terms):
            return None
        scores = (x for n in found.nodes - {second} for x in n.outputs if x not in self.terms)
        is_private = all(user in found.nodes for x in scores for user in self.search.users[x])
        return Backward(self.cotangent, self.gradients) if is_private and self.gradients else None

    def _find_powers(self) -> _Term | None:
        softmax, powers = self.found.outline.softmax, Polynomial.symbol("e")
        nodes = [node for node in softmax.nodes if node.kind in ("exp", "custom_jvp_call")]
        if len(nodes) != 1:
            return None
        if nodes[0].kind != "exp":  # only the weights are seen, and they are all that matters
            powers *= self._indicator(self.found.scores.zeroes_masked)
        return _Term(Labeled(nodes[0].output, self.found.powers.runs), powers)

    def _indicator(self, is_masked: bool) -> Polynomial:
        count = len(self.found.scores.conditions) if is_masked else 0
        symbols = (Polynomial.symbol(Indicator(number)) for number in range(count))
        return functools.reduce(operator.mul, symbols, Polynomial.number(1))

    def _evaluate(self, node: Node) -> _Term | None:
        if not suits_kernels(node.output):
            return None
        if is_view(node):
            array, polynomial = self.terms[node.operands[0]]
            return (later := after_view(array, node)) and _Term(later, polynomial)
        if node.kind == "reduce_sum":
            return self._sum(node)
        if node.kind not in (*_ARITHMETIC, *_OTHER_STEPS):
            return None
        if (runs := _join([self.terms[x].array for x in node.operands if x in self.terms])) is None:
            return None
        result = Labeled(node.output, runs)
        found = self._choose(node, result) if node.kind == "select_n" else self._compute(node)
        return _Term(result, found) if found else None

    def _read(self, x: Value) -> Polynomial | None:
        if x in self.terms:
            return self.terms[x].polynomial
        number = known_scalar(x)
        if number is None or (number and not is_moderate(number)):
            return None
        return Polynomial.number(number)

    def _compute(self, node: Node) -> Polynomial | None:
        operands = list(filter(None, map(self._read, node.operands)))
        if len(operands) != len(node.operands):
            return None
        x, *others = operands
        if node.kind == "div":
            return (inverse := others[0].power(-1)) and x * inverse
        if node.kind == "integer_pow":
            return x.power(node.params["y"])
        if node.kind in _ARITHMETIC:
            return _ARITHMETIC[node.kind](x, *others)
        return -x if node.kind == "neg" else x

    def _choose(self, node: Node, result: Labeled) -> Polynomial | None:
        mask, *cases = node.operands
        zero = next((i for i, case in enumerate(cases) if known_scalar(case) == 0), None)
        if mask.dtype != bool or zero is None or cases[1 - zero] not in self.terms:
            return None
        kept = self.terms[cases[1 - zero]].polynomial
        for condition in read_conditions(result.operand(mask), self.search.producers, zero == 1):
            same = list(map(condition.is_same, self.found.scores.conditions))
            if any(same) and size_of(result.order) == result.value.size:
                kept *= Polynomial.symbol(Indicator(same.index(True)))
            elif not always_holds(condition):
                return None
        return kept

    def _sum(self, node: Node) -> _Term | None:
        (array, polynomial), axes = self.terms[node.operands[0]], node.params["axes"]
        summed = array.along(axes)
        if any(size_of(array.runs[axis]) != array.value.shape[axis] for axis in axes):
            return None
        if summed and set(summed) != set(finest(self.found.keys)):
            return None
        runs = tuple(run for axis, run in enumerate(array.runs) if axis not in axes)
        return _Term(Labeled(node.output, runs), polynomial.sum_rows() if summed else polynomial)

    def _take_product(self, node: Node, weights: Polynomial, slope: Polynomial) -> bool:
        """Notes the node as the gradient of q, k or v, if it is one."""
        sides = [side for side, x in enumerate(node.operands) if x in self.terms]
        if node.kind != "dot_general" or len(sides) != 1 or not _is_plain(node):
            return False
        found, side = self.found, sides[0]
        (array, polynomial), scale = self.terms[node.operands[side]], found.scores.scale
        if size_of(array.order) != array.value.size or set(array.order) != set(found.powers.order):
            return False
        for slot, own, partner, expected, factor in (
            (Q, found.q, found.k, slope, 1 / scale),
            (K, found.k, found.q, slope, 1 / scale),
            (V, found.v, self.cotangent, weights, 1),
        ):
            ratio = polynomial.ratio_to(expected)
            if ratio is None or partner.value is not node.operands[1 - side]:
                continue
            free = [partner.runs[axis] for axis in ProductAxes.of(node, 1 - side).free]
            result = label_result(node, side, array, partner)
            is_aligned = label_partner(node, side, array, free).is_same(partner)
            if (
                is_aligned
                and len(result.order) == len(own.order)
                and set(result.order) == set(own.order)
            ):
                self.gradients[node] = Gradient(result, slot, ratio * factor)
                return True
        return False

    def _take_bias(self, term: _Term, slope: Polynomial) -> bool:
        ratio, array = term.polynomial.ratio_to(slope), term.array
        if (
            ratio is None
            or not self.found.scores.biases
            or size_of(array.order) != array.value.size
        ):
            return False
        self.gradients[self.search.producers[array.value]] = Gradient(array, BIAS, ratio)
        return True


def _join(arrays: Sequence[Labeled]) -> tuple[Run, ...] | None:
    """The runs of an elementwise result. None if the operands disagree about an axis."""
    runs = []
    for column in zip(*(array.runs for array in arrays if array.runs), strict=True):
        distinct = {finest(run) for run in column if run}
        if len(distinct) > 1:
            return None
        runs.append(distinct.pop() if distinct else ())
    return tuple(runs)
