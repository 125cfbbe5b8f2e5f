"""Matches patterns against a graph, by backtracking from a result to its operands.

The search looks through copies, and reshapes and conversions that change nothing. On request it
also looks through `stop_gradient` and into functions with custom derivatives.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from acl_jax.graph.axes import Axes, compose, rearrangement
from acl_jax.graph.constants import known_scalar
from acl_jax.graph.match.patterns import Apply, Capture, Either, Number, Pattern, Rearranged
from acl_jax.graph.nodes import Equation, Graph, Node, Value
from acl_jax.ir.primitives import COMMUTATIVE, CUSTOM_DERIVATIVES

_Bound = Value | Node | float | Axes


@dataclasses.dataclass(frozen=True)
class Match:
    """What each pattern stands for, and the graph's `nodes` that they cover, in running order.

    Nodes that compute constants are not among them.
    """

    bound: Mapping[Pattern, _Bound]
    nodes: tuple[Node, ...] = ()

    def __contains__(self, pattern: Pattern) -> bool:
        """Whether the pattern took part, which an option of `Either` may not have."""
        return pattern in self.bound

    def value(self, pattern: Capture) -> Value:
        return cast(Value, self.bound[pattern])

    def number(self, pattern: Number) -> float:
        return cast(float, self.bound[pattern])

    def node(self, pattern: Apply) -> Node:
        return cast(Node, self.bound[pattern])

    def axes(self, pattern: Rearranged) -> Axes:
        return cast(Axes, self.bound[pattern])


class _Place(NamedTuple):
    """A value, and the calls that the search has entered to reach it, outermost first."""

    value: Value
    calls: tuple[Node, ...] = ()


class Matcher:
    """Searches one graph.

    With `any_derivative`, a match proves only that values agree. Whatever replaces it must then
    take its derivative from the match's nodes.
    """

    def __init__(self, graph: Graph, *, any_derivative: bool = False) -> None:
        self.users, self.producers = graph.users(), graph.producers()
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._any_derivative = any_derivative

    def match(self, pattern: Pattern, result: Value, *, shared: bool = False) -> Match | None:
        """The first way in which `result` is `pattern`.

        Unless `shared`, no value inside the match is captured, or used outside it.
        """
        return self._first(pattern, result, Match({}), shared)

    def match_user(self, pattern: Pattern, operand: Capture, value: Value) -> Match | None:
        """Matches the result of the only user of `value`, with `operand` standing for `value`."""
        user = self.only_user(value)
        if user is None or len(user.outputs) != 1:
            return None
        return self._first(pattern, user.output, Match({operand: value}), False)

    def position(self, node: Node) -> int:
        return self._positions[node]

    def producer(self, value: Value) -> Node | None:
        return self.producers.get(value)

    def only_user(self, value: Value) -> Node | None:
        """The node that uses `value`, if there is no other use and it is not an output."""
        users = self.users[value]
        return users[0] if len(users) == 1 else None

    def is_private(self, nodes: Collection[Node], result: Value) -> bool:
        """Whether all that the nodes compute, but `result`, is for them alone."""
        inside = set(nodes)
        values = (v for node in nodes for v in node.outputs if v is not result)
        return all(user in inside for value in values for user in self.users[value])

    def _first(self, pattern: Pattern, result: Value, start: Match, shared: bool) -> Match | None:
        for found in self._search(pattern, _Place(result), start):
            nodes = {node for node in found.nodes if not node.output.known}
            captured = (v for v in found.bound.values() if isinstance(v, Value))
            is_closed = nodes.isdisjoint(map(self.producers.get, captured))
            if shared or (is_closed and self.is_private(nodes, result)):
                return Match(found.bound, tuple(sorted(nodes, key=self._positions.__getitem__)))
        return None

    def _search(self, pattern: Pattern, place: _Place, found: Match) -> Iterator[Match]:
        match pattern:
            case Either():
                for option in pattern.options:
                    yield from self._search(option, place, found)
            case Number():
                number = known_scalar(place.value)
                if number is not None and _is_wanted(number, pattern, place.value.dtype):
                    yield from _bind(found, pattern, number)
            case Capture():
                yield from self._capture(pattern, place, found)
            case Rearranged():
                yield from self._rearranged(pattern, place, found, tuple(range(place.value.ndim)))
            case Apply():
                yield from self._apply(pattern, place, found)

    def _capture(self, pattern: Capture, place: _Place, found: Match) -> Iterator[Match]:
        # The copies in between are not covered: they may have other users, and are pruned if not.
        for alias, _ in self._aliases(place, found):
            if not alias.calls and pattern.where(alias.value):
                yield from _bind(found, pattern, alias.value)

    def _rearranged(
        self, pattern: Rearranged, place: _Place, found: Match, axes: Axes
    ) -> Iterator[Match]:
        """Tries the longest run of rearrangements first."""
        *_, (source, covered) = self._aliases(place, found)
        node = self.producers.get(source.value)
        if node and (step := rearrangement(node)) is not None:
            before = _Place(node.operands[0], source.calls)
            covered = _cover(covered, node, source)
            yield from self._rearranged(pattern, before, covered, compose(axes, step))
        for extended in _bind(found, pattern, axes):
            yield from self._search(pattern.inner, place, extended)

    def _apply(self, pattern: Apply, place: _Place, found: Match) -> Iterator[Match]:
        for alias, covered in self._aliases(place, found):
            node = self.producers.get(alias.value)
            if node is None or node.kind not in pattern.kinds or len(node.outputs) != 1:
                continue
            if len(node.operands) != len(pattern.operands) or not pattern.where(node):
                continue
            places = [_Place(operand, alias.calls) for operand in node.operands]
            for extended in _bind(_cover(covered, node, alias), pattern, node):
                for order in (places, places[::-1]) if node.kind in COMMUTATIVE else (places,):
                    yield from self._each(pattern.operands, order, extended)

    def _each(
        self, patterns: Sequence[Pattern], places: Sequence[_Place], found: Match
    ) -> Iterator[Match]:
        if not patterns:
            yield found
            return
        for extended in self._search(patterns[0], places[0], found):
            yield from self._each(patterns[1:], places[1:], extended)

    def _aliases(self, place: _Place, found: Match) -> Iterator[tuple[_Place, Match]]:
        """The place and each earlier one that holds the same array, with the nodes between."""
        while True:
            yield place, found
            (value, calls), node = place, self.producers.get(place.value)
            if node is None and calls and value in (inputs := calls[-1].op.bodies[0].inputs):
                place = _Place(calls[-1].operands[inputs.index(value)], calls[:-1])
            elif node and self._is_copy(node):
                place, found = _Place(node.operands[0], calls), _cover(found, node, place)
            elif node and self._can_enter(node):
                body = node.op.bodies[0]
                self.producers |= body.producers()
                place, found = _Place(body.outputs[0], (*calls, node)), _cover(found, node, place)
            else:
                return

    def _is_copy(self, node: Node) -> bool:
        if node.kind == "stop_gradient":
            return self._any_derivative
        if node.kind == "convert_element_type":
            return node.operands[0].dtype == node.output.dtype
        if (axes := rearrangement(node)) is None:
            return node.kind == "copy"
        shape = node.output.shape
        in_order = all(axis == i or shape[i] == 1 for i, axis in enumerate(axes))
        return in_order and node.operands[0].shape == shape

    def _can_enter(self, node: Node) -> bool:
        if not self._any_derivative or node.kind not in CUSTOM_DERIVATIVES or node.op.has_effects:
            return False
        # A call that the layout pass moved has a body whose axes are in another order.
        return [v.shape for v in node.op.bodies[0].outputs] == [node.output.shape] and all(
            inner.shape == outer.shape
            for inner, outer in zip(node.op.bodies[0].inputs, node.operands, strict=True)
        )


def _cover(found: Match, node: Node, place: _Place) -> Match:
    """Adds a node to those that the match covers. One inside a call is covered by the call."""
    return found if place.calls else Match(found.bound, (*found.nodes, node))


def _bind(found: Match, pattern: Pattern, thing: _Bound) -> Iterator[Match]:
    """The match with `pattern` standing for `thing`, unless it stands for something else."""
    earlier = found.bound.get(pattern)
    if earlier is None:
        yield Match({**found.bound, pattern: thing}, found.nodes)
    elif earlier == thing or _is_repeat(earlier, thing):
        yield found


def _is_repeat(first: _Bound, second: _Bound) -> bool:
    """Whether they are two nodes that would compute the same from the same operands."""
    if not (isinstance(first, Node) and isinstance(second, Node)):
        return False
    if not (isinstance(first.op, Equation) and isinstance(second.op, Equation)):
        return False
    one, other = ((n.kind, n.params, n.output.shape, n.output.dtype) for n in (first, second))
    return one == other


def _is_wanted(number: float, pattern: Number, dtype: np.dtype) -> bool:
    if pattern.equals is None or number == pattern.equals:
        return True
    is_float = dtype.kind not in "iub"
    return is_float and number == float(np.asarray(pattern.equals).astype(dtype))
