"""Hands runs of nodes to the region compiler, for a back end that runs whole regions."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from acl_jax.core.choice import Choice
from acl_jax.graph.control import with_bodies
from acl_jax.graph.nodes import Graph, Node, Op, Origin, Value
from acl_jax.regions.primitive import enclose
from acl_jax.regions.steps import Request


@dataclasses.dataclass(frozen=True, eq=False)
class Enclosure(Op):
    """Consecutive nodes without effects. Lowering divides them between regions and XLA."""

    graph: Graph
    request: Request
    kind = "enclosure"
    is_ours = True

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.graph,)

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        if not any(isinstance(array, jax.core.Tracer) for array in inputs):
            return self.graph.run(inputs, backend)
        return list(enclose(self.request, lambda *args: self.graph.run(args, backend), *inputs))


def is_operator(node: Node) -> bool:
    """Whether it is a layer, or one of our operators that the function calls itself."""
    return bool(node.op.is_ours or node.kind.startswith("acl_"))


def enclose_operators(graph: Graph, request: Request) -> Graph:
    """Puts an `Enclosure` around each run of nodes that has an operator and no effects."""
    users, nodes = graph.users(), list[Node]()
    for has_effects, group in itertools.groupby(graph.nodes, lambda node: node.op.has_effects):
        members = dict.fromkeys(group)
        body = tuple(
            with_bodies(node, lambda inner: enclose_operators(inner, request)) for node in members
        )
        if has_effects or not any(map(is_operator, Graph((), body, ()).walk())):
            nodes += body
            continue
        made = dict.fromkeys(value for node in body for value in node.outputs)
        read = dict.fromkeys(value for node in body for value in node.operands)
        inputs = tuple(value for value in read if value not in made and _is_operand(value))
        outputs = tuple(v for v in made if any(user not in members for user in users[v]))
        origin = Origin(body[0].origin.position, source_info_util.new_name_stack(), None)
        nodes.append(
            Node(Enclosure(Graph(inputs, body, outputs), request), inputs, outputs, origin)
        )
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _is_operand(value: Value) -> bool:
    return value.held is None or isinstance(value.held, jax.core.Tracer)
