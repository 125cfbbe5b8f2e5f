"""Follows q, k or v back through a slice, to the projection that holds all three."""

from __future__ import annotations

from typing import NamedTuple

from acl_jax.graph.match.factors import (
    Factor,
    Labeled,
    Producers,
    Run,
    finest,
    size_of,
    skip_views,
)
from acl_jax.graph.nodes import Node


class Part(NamedTuple):
    """A slice of `whole`. Its run `taken` is the indices of the factor `cut` from `start` on."""

    whole: Labeled
    cut: Factor
    start: int
    taken: Run

    def around_cut(self) -> tuple[Run, Run] | None:
        """The whole's factors before and after the one that is cut, if that lies in one piece."""
        order, cut = self.whole.order, finest([self.cut])
        first = order.index(cut[0])
        is_together = order[first : first + len(cut)] == cut
        return (order[:first], order[first + len(cut) :]) if is_together else None


def find_part(x: Labeled, producers: Producers) -> Part | None:
    """How `x` is cut from a larger array along one axis, if it is."""
    node = producers.get(x.value)
    place = node and _where_cut(node, x)
    if not node or not place or node.operands[0].sharded:
        return None
    (axis, start), whole, runs = place, node.operands[0], list(x.runs)
    if node.kind == "unstack":
        runs.insert(axis, ())
    run, taken = finest(runs[axis]), 0
    while start % size_of(run[taken:]) or whole.shape[axis] % size_of(run[taken:]):
        taken += 1
    step = size_of(run[taken:])
    cut = Factor(whole.shape[axis] // step)
    if cut.size == 1:
        return None
    runs[axis] = (cut, *run[taken:])
    stored = skip_views(Labeled(whole, tuple(runs)), producers, broadcasts=False)
    return Part(stored, cut, start // step, run[:taken])


def _where_cut(node: Node, x: Labeled) -> tuple[int, int] | None:
    """The axis along which the node cuts `x` out of its operand, and the first index."""
    index = node.outputs.index(x.value)
    if node.kind == "unstack":
        return node.params["axis"], index
    if node.kind == "split":
        return node.params["axis"], int(sum(node.params["sizes"][:index]))
    if node.kind != "slice" or set(node.params["strides"] or ()) - {1}:
        return None
    axes = [a for a, size in enumerate(node.operands[0].shape) if size != x.value.shape[a]]
    return (axes[0], node.params["start_indices"][axes[0]]) if len(axes) == 1 else None
