"""Writes what follows from an array as polynomials in it, its sums and one reciprocal root.

The root is that of a variance plus a number, and is the first such that is met. Any other array
that takes part is a *leaf*, of which only the axes are known. Sums have a normal form, so it does
not matter in which order a model sums, broadcasts and multiplies.
"""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from acl_jax.graph.constants import known_scalar
from acl_jax.graph.match.factors import (
    Factor,
    Labeled,
    Open,
    after_view,
    finest,
    identify,
    is_view,
    size_of,
    skip_views,
)
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.patterns import Apply, Capture
from acl_jax.graph.match.polynomials import Monomial, Polynomial
from acl_jax.graph.nodes import Node, Value

ROUNDING = 4e-7  # how far a coefficient may be off: a mean may multiply by a float32 1 / n, twice
X, ROOT = Polynomial.symbol("x"), Polynomial.symbol("root")
# The slope that JAX gives `max(0, variance)`. It is one unless every centred value is zero.
SLOPE = Polynomial.symbol("slope")

_MOST_TERMS, _MOST_LEAVES, _HIGHEST_POWER = 12, 2, 3  # a gradient has fewer
_LARGEST_FACTOR = 1e12
_EXPONENTS = {"rsqrt": -0.5, "sqrt": 0.5, "square": 2}

_VARIANCE = Capture()
_CLAMPED = Apply("max", 0, _VARIANCE)
_SLOPE = Apply("select_n", Apply("eq", _VARIANCE, _CLAMPED), 0, 1) / Apply(
    "select_n", Apply("eq", 0, _CLAMPED), 1, 2
) | Apply(  # as newer JAX writes it
    "select_n", Apply("gt", _VARIANCE, 0), Apply("select_n", Apply("eq", _VARIANCE, 0), 0, 0.5), 1
)


@dataclasses.dataclass(frozen=True)
class _Sum:
    of: Monomial
    over: frozenset[Factor]


class Term(NamedTuple):
    """A value with a whole run for each axis, and what it holds."""

    array: Labeled
    polynomial: Polynomial


class Spread(NamedTuple):
    """The mean square over some factors, about the mean if it `centres`, plus `epsilon`."""

    over: frozenset[Factor]
    centres: bool
    epsilon: float


class Moments:
    """Evaluates what follows from `x`, except through `barrier`."""

    def __init__(self, x: Value, matcher: Matcher, barrier: Value | None = None) -> None:
        self.x, self._matcher, self._barrier = Labeled.anew(x), matcher, barrier
        self.terms = {x: Term(self.x, X)}
        self.leaves: dict[Value, Labeled] = {}
        self.nodes: list[Node] = []  # those whose results have terms, in order
        self.spread: Spread | None = None
        self.root_node: Node | None = None
        self._reads_barrier = False

        pending, seen = list[tuple[int, Node]](), set[Node]()

        def follow(value: Value) -> None:
            for user in filter(None, matcher.users[value]):
                if user not in seen:
                    seen.add(user)
                    heapq.heappush(pending, (matcher.position(user), user))

        follow(x)
        while pending:
            node = heapq.heappop(pending)[1]
            term = self._evaluate(node) if len(node.outputs) == 1 else None
            if term and self._is_small(term.polynomial):
                self.terms[node.output] = term
                self.nodes.append(node)
                if node.output is not barrier:
                    follow(node.output)

    def mean(self, polynomial: Polynomial, over: Collection[Factor]) -> Polynomial:
        return self.sum(polynomial, over) * Polynomial.number(1 / size_of(over))

    def sum(self, polynomial: Polynomial, over: Iterable[Factor]) -> Polynomial:
        total, factors = Polynomial({}), frozenset(finest(over))
        for monomial, factor in polynomial.terms.items():
            total = total.plus(self._sum(monomial, factors) * Polynomial.number(factor), ROUNDING)
        return total

    def _sum(self, monomial: Monomial, over: frozenset[Factor]) -> Polynomial:
        """Takes out what is the same in every term, and takes in a sum that can be distributed."""
        inner = frozenset(each for each in monomial if over & self._varies(each[0]))
        varying = over & self._varies_all(inner)
        outer = Polynomial({monomial - inner: float(size_of(over - varying))})
        for name, power in inner:
            others = inner - {(name, power)}
            if not isinstance(name, _Sum) or power != 1 or (others and not leaves_of(name.of)):
                continue
            if self._varies_all(others).isdisjoint(finest(name.over)):
                (merged,) = (Polynomial({others: 1.0}) * Polynomial({name.of: 1.0})).terms
                return outer * self._sum(merged, varying | set(finest(name.over)))
        return outer * Polynomial.symbol(_Sum(inner, varying)) if inner else outer

    def _varies(self, name: Hashable) -> frozenset[Factor]:
        if isinstance(name, _Sum):
            return self._varies_all(name.of) - set(finest(name.over))
        if isinstance(name, Value):
            return frozenset(self.leaves[name].order)
        fixed = finest(self.spread.over) if self.spread and name != "x" else ()
        return frozenset(self.x.order) - set(fixed)

    def _varies_all(self, monomial: Monomial) -> frozenset[Factor]:
        return frozenset().union(*(self._varies(name) for name, _ in monomial))

    def _is_small(self, polynomial: Polynomial) -> bool:
        return len(polynomial.terms) <= _MOST_TERMS and all(
            len(leaves_of(monomial)) <= _MOST_LEAVES
            and all(abs(power) <= _HIGHEST_POWER for _, power in monomial)
            for monomial in polynomial.terms
        )

    def _term(self, value: Value) -> Term | None:
        return None if value is self._barrier and not self._reads_barrier else self.terms.get(value)

    def _multiplies_leaf(self, node: Node) -> bool:
        """Newer JAX differentiates a division by multiplying the cotangent by its result."""
        terms = (self.terms.get(x) for x in node.operands if x is not self._barrier)
        has_leaf = any(term and all(map(leaves_of, term.polynomial.terms)) for term in terms)
        return node.kind == "mul" and has_leaf

    def _evaluate(self, node: Node) -> Term | None:
        self._reads_barrier = self._barrier in node.operands and self._multiplies_leaf(node)
        if node.output.dtype not in (np.float32, self.x.value.dtype):
            return None
        if is_view(node) and (term := self._term(node.operands[0])):
            array = after_view(term.array, node)
            return array and Term(_with_open_runs(array), term.polynomial)
        if node.kind == "reduce_sum" and (term := self._term(node.operands[0])):
            axes, order = node.params["axes"], term.array.order
            if len(set(order)) < len(order) or any(isinstance(each, Open) for each in order):
                return None
            runs = tuple(run for axis, run in enumerate(term.array.runs) if axis not in axes)
            return Term(
                Labeled(node.output, runs), self.sum(term.polynomial, term.array.along(axes))
            )
        compute = _ELEMENTWISE.get(node.kind)
        result = _with_open_runs(Labeled(node.output, ((),) * node.output.ndim))
        known = (term.array for term in map(self._term, node.operands) if term)
        if compute and all(_identify_all(result.operand(each.value), each) for each in known):
            polynomial = compute(self, node, result)
            return Term(result, polynomial) if polynomial else None
        return None

    def _read(self, value: Value, result: Labeled) -> Polynomial | None:
        """An operand of the elementwise operation that gives `result`."""
        if term := self._term(value):
            return term.polynomial
        if (number := known_scalar(value)) is not None:
            is_moderate = 1 / _LARGEST_FACTOR < abs(number) < _LARGEST_FACTOR
            return Polynomial.number(number) if is_moderate else None
        if found := self._matcher.match(_SLOPE, value, shared=True):
            variance = self._term(found.value(_VARIANCE))
            spread = variance and self._as_spread(variance.polynomial)
            if variance and spread and self.spread and spread[0][:2] == self.spread[:2]:
                return SLOPE if _identify_all(result.operand(value), variance.array) else None
        return self._leaf(result.operand(value))

    def _leaf(self, given: Labeled) -> Polynomial | None:
        x = skip_views(given, self._matcher.producers)
        maker = self._matcher.producer(x.value)
        if x.value not in self.leaves and maker and maker.kind == "mul":
            # A cotangent may be multiplied by gamma before anything else.
            sources = (skip_views(x.operand(v), self._matcher.producers) for v in maker.operands)
            if any(s.value in self.leaves and s.value.size < x.value.size for s in sources):
                first, second = (self._leaf(x.operand(v)) for v in maker.operands)
                return first and second and first * second
        is_alike = _identify_all(self.leaves.setdefault(x.value, x), x)
        return Polynomial.symbol(x.value) if is_alike else None

    def _add(self, node: Node, result: Labeled) -> Polynomial | None:
        """A number may be added to a statistic, and a leaf to what has a root, but only once."""
        terms = [self._term(value) for value in node.operands]
        operands = [term and term.polynomial for term in terms]
        if None in terms:
            side = terms.index(None)
            other, value = operands[1 - side], node.operands[side]
            if other is None or any(map(is_independent, other.terms)):
                return None
            if any(name == "root" for monomial in other.terms for name, _ in monomial):
                operands[side] = self._leaf(result.operand(value))
            elif (number := known_scalar(value)) is not None and math.isfinite(number):
                operands[side] = Polynomial.number(number)
        first, second = operands
        return first and second and first.plus(-second if node.kind == "sub" else second, ROUNDING)

    def _multiply(self, node: Node, result: Labeled) -> Polynomial | None:
        first, second = (self._read(value, result) for value in node.operands)
        if second and node.kind == "div":
            second = self._raise(second, -1, node)
        return first and second and first * second

    def _power(self, node: Node, result: Labeled) -> Polynomial | None:
        exponent = _EXPONENTS.get(node.kind) or node.params.get("y")
        exponent = known_scalar(node.operands[1]) if node.kind == "pow" else exponent
        base = self._term(node.operands[0])
        return self._raise(base.polynomial, exponent, node) if base and exponent else None

    def _raise(self, base: Polynomial, exponent: float, node: Node) -> Polynomial | None:
        if exponent == 2:
            return base * base
        if exponent not in (0.5, -0.5, -1, -1.5, -2) or not base.terms:
            return None
        if found := self._as_spread(base):
            spread, factor = found
            if self.spread is None:
                self.spread, self.root_node = spread, node
            root = Polynomial({frozenset([("root", int(-2 * exponent))]): factor**exponent})
            return root if spread == self.spread else None
        (monomial, factor), *others = base.terms.items()
        if others or exponent % 1 or any(name != "root" for name, _ in monomial):
            return None
        powers = frozenset((name, power * int(exponent)) for name, power in monomial)
        return Polynomial({powers: factor**exponent})

    def _as_spread(self, polynomial: Polynomial) -> tuple[Spread, float] | None:
        """The spread of which it is a positive multiple, and that multiple."""
        sums = [n for monomial in polynomial.terms for n, _ in monomial if isinstance(n, _Sum)]
        if not sums:
            return None
        over, terms = frozenset(finest(sums[0].over)), dict(polynomial.terms)
        number, mean = terms.pop(frozenset(), 0.0), self.mean(X, over)
        variance = self.mean(X * X, over)
        variance = variance - mean * mean if len(terms) > 1 else variance
        factor = Polynomial(terms).ratio_to(variance, ROUNDING)
        if factor is None or factor <= 0 or number < 0:
            return None
        factor = 1.0 if math.isclose(factor, 1, rel_tol=ROUNDING) else factor
        return Spread(over, len(terms) > 1, number / factor), factor

    def _clamp(self, node: Node, result: Labeled) -> Polynomial | None:
        """A variance is never below zero, but for rounding."""
        for value, bound in node.operands, node.operands[::-1]:
            term = self._term(value)
            if term and known_scalar(bound) == 0 and self._as_spread(term.polynomial):
                return term.polynomial
        return None

    def _select(self, node: Node, result: Labeled) -> Polynomial | None:
        """`jnp.var` checks its divisor, which is known."""
        which = known_scalar(node.operands[0])
        is_known = which is not None and node.operands[0].dtype == bool
        term = self._term(node.operands[1 + bool(which)]) if is_known else None
        return term and term.polynomial

    def _keep(self, node: Node, result: Labeled) -> Polynomial | None:
        term = self._term(node.operands[0])
        return term and (-term.polynomial if node.kind == "neg" else term.polynomial)


_ELEMENTWISE = {
    **dict.fromkeys(("add", "add_any", "sub"), Moments._add),
    **dict.fromkeys(("mul", "div"), Moments._multiply),
    **dict.fromkeys((*_EXPONENTS, "integer_pow", "pow"), Moments._power),
    **dict.fromkeys(("neg", "convert_element_type"), Moments._keep),
    "max": Moments._clamp,
    "select_n": Moments._select,
}


def leaves_of(monomial: Monomial) -> list[Value]:
    """Those in it and in its sums, each as often as it is a factor."""
    inner = (leaves_of(n.of) if isinstance(n, _Sum) else [n] for n, p in monomial for _ in range(p))
    return [name for names in inner for name in names if isinstance(name, Value)]


def is_independent(monomial: Monomial) -> bool:
    """Whether it is only leaves and numbers."""
    return all(isinstance(name, Value) for name, _ in monomial)


def _with_open_runs(x: Labeled) -> Labeled:
    sizes = zip(x.runs, x.value.shape, strict=True)
    return Labeled(x.value, tuple(run or (Open(size),) * (size > 1) for run, size in sizes))


def _identify_all(first: Labeled, second: Labeled) -> bool:
    return all(map(identify, first.runs, second.runs))
