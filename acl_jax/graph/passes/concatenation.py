"""Lets the branches of a concatenation write straight into their parts of its result.

A concatenation *grows* if earlier ones join some of its parts, and its later parts are computed
from those, as in a DenseNet. All of them then share one buffer, and nothing is copied twice.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from acl_jax.graph.builder import Builder
from acl_jax.graph.layers import Layer, has_layers
from acl_jax.graph.layers.concatenation import Concatenation, reads_view
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.limits import suits_kernels
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES, ELEMENTWISE, RESHAPES

_MOST_PARTS = 1024  # joining a result to itself again and again doubles them each time
_GLUE = (*ELEMENTWISE, *CUSTOM_DERIVATIVES, *RESHAPES, "broadcast_in_dim", "reduce_sum")


def concatenate_in_place(graph: Graph, has_glue: bool = False) -> Graph:
    """`has_glue` says that simple equations between the layers run in the layers' own call."""
    planner, layers = _Planner(graph, has_glue), dict[Node, Concatenation]()
    for node in reversed(graph.nodes):
        is_free = node.kind == "concatenate" and node not in planner.taken
        if not is_free or not suits_kernels(node.output, [0]) or node.output.known:
            continue
        if layer := planner.plan_growing(node) or planner.plan(node, node.operands, {node}):
            layers[node] = layer
            planner.taken.update(layer.graph.nodes)

    builder = Builder()
    for node in builder.visit(graph):
        if node in layers:
            builder.keep(node.replace(op=layers[node], inputs=layers[node].graph.inputs))
        elif node not in planner.taken:
            builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)


class _Planner:
    """Makes the layers of one graph. `taken` are the nodes that are inside one already."""

    def __init__(self, graph: Graph, has_glue: bool) -> None:
        self.makers, self.users, self.has_glue = graph.producers(), graph.users(), has_glue
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.taken: set[Node] = set()
        # For each concatenation, its parts, with those of a concatenation in place of that one.
        self.leaves: dict[Node, tuple[Value, ...]] = {}
        for node in graph.nodes:
            if node.kind == "concatenate":
                nested = map(functools.partial(self._leaves_of, _axis(node)), node.operands)
                self.leaves[node] = tuple(itertools.islice(itertools.chain(*nested), _MOST_PARTS))

    def _leaves_of(self, axis: int, part: Value) -> tuple[Value, ...]:
        maker = self.makers.get(part)
        return self.leaves[maker] if maker in self.leaves and _axis(maker) == axis else (part,)

    def plan_growing(self, last: Node) -> Concatenation | None:
        """The layer for `last` and the concatenations within it, if nothing else needs those."""
        parts = self.leaves[last]
        places = {part: index for index, part in enumerate(parts)}
        if len(places) < len(parts) or len(parts) == _MOST_PARTS:
            return None
        joins = {
            node: places[own[0]]
            for node, own in self.leaves.items()
            if own[0] in places
            and own == parts[places[own[0]] :][: len(own)]
            and _axis(node) == _axis(last)
            and self.positions[node] <= self.positions[last]
        }
        inside = self._between(joins, last)
        if inside is None or len(joins) == 1 or not all(map(self._can_hold, inside - joins.keys())):
            return None
        layer = self.plan(last, parts, inside, joins)
        needs_copies = layer and not self.has_glue and not self._reads_in_place(layer)
        return None if needs_copies else layer

    def _between(self, joins: Iterable[Node], last: Node) -> set[Node] | None:
        """The joins and what is computed from them, if all of that is only for `last`."""
        found, pending = {last}, list(joins)
        while pending:
            node = pending.pop()
            if node in self.taken or self.positions[node] > self.positions[last]:
                return None
            if node not in found:
                found.add(node)
                users = [user for value in node.outputs for user in self.users[value]]
                if None in users or node.op.has_effects:
                    return None
                pending += filter(None, users)
        return found

    def _can_hold(self, node: Node) -> bool:
        is_glue = node.kind in (_GLUE if self.has_glue else RESHAPES)
        return isinstance(node.op, Layer) or (is_glue and not _has_own_layers(node))

    def _reads_in_place(self, layer: Concatenation) -> bool:
        joins = set(layer.joins)
        return all(
            value not in layer.starts or reads_view(node, index)
            for node in layer.graph.nodes
            if node not in joins
            for index, value in enumerate(node.inputs)
        )

    def plan(
        self,
        last: Node,
        parts: Sequence[Value],
        inside: Collection[Node],
        joins: Mapping[Node, int] | None = None,
    ) -> Concatenation | None:
        """The layer that runs the nodes `inside`, if a layer can write any of the parts in place.

        `joins` are the concatenations among those nodes, each with the index of its first part.
        """
        axis, joins = _axis(last), joins or {last: 0}
        offsets = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
        placed = tuple(zip(parts, offsets, strict=False))
        starts = {
            part: start
            for part, start in placed
            if parts.count(part) == 1 and self._writes_in_place(part, joins)
        }
        if not starts or not all(part.size for part in parts):
            return None
        nodes = sorted(
            {*inside, *map(self.makers.__getitem__, starts)}, key=self.positions.__getitem__
        )
        starts |= {join.output: offsets[index] for join, index in joins.items()}
        made = {value for node in nodes for value in node.outputs}
        inputs = dict.fromkeys(v for node in nodes for v in node.operands if v not in made)
        return Concatenation(Graph(tuple(inputs), tuple(nodes), last.outputs), axis, placed, starts)

    def _writes_in_place(self, part: Value, joins: Collection[Node]) -> bool:
        node = self.makers.get(part)
        can_write = node is not None and isinstance(node.op, Layer) and node.op.writes_views
        return can_write and all(user in joins for user in self.users[part])


def _axis(join: Node) -> int:
    return int(join.params["dimension"])


def _has_own_layers(node: Node) -> bool:
    return any(map(has_layers, node.op.bodies))
