"""Hands runs of nodes to the region compiler, which makes few custom calls of many layers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from acl_jax.core.choice import Choice
from acl_jax.graph.control import with_bodies
from acl_jax.graph.layers import Concatenation
from acl_jax.graph.nodes import Graph, Node, Op, Origin, Value
from acl_jax.ir.primitives import RESHAPES
from acl_jax.regions.fallbacks import NO_JIT, warn_of_transfers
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
            warn_of_transfers(self.request, NO_JIT)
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
        has_work = not has_effects and any(map(is_operator, Graph((), body, ()).walk()))
        nodes += [_enclose(body, members, users, request)] if has_work else body
    return dataclasses.replace(graph, nodes=tuple(nodes))


def enclose_consecutive_operators(graph: Graph, request: Request) -> Graph:
    """Puts an `Enclosure` around each run of operators that nothing of XLA's interrupts.

    This is for a back end that shares XLA's memory, where a longer enclosure would save no
    transfer, and would keep more tensors alive at once than XLA's own order does.
    """
    users, nodes, run = graph.users(), list[Node](), list[Node]()

    def end_run() -> None:
        is_worth_it = sum(map(is_operator, run)) > 1 or any(
            isinstance(n.op, Concatenation) for n in run
        )
        nodes.extend([_enclose(run, set(run), users, request)] if is_worth_it else run)
        run.clear()
        made.clear()

    made: set[Value] = set()
    for node in graph.nodes:
        goes_early = _can_go_early(node) and made.isdisjoint(node.operands)
        if is_operator(node) or (run and node.kind in RESHAPES and not goes_early):
            run.append(node)
            made.update(node.outputs)
            continue
        if not goes_early:
            end_run()
        nodes.append(with_bodies(node, lambda body: enclose_consecutive_operators(body, request)))
    end_run()
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _can_go_early(node: Node) -> bool:
    """Whether it costs nothing to keep its results: constants, and vectors such as a norm's."""
    is_small = (v.known or v.size == max(v.shape, default=1) for v in node.outputs)
    return bool(node.outputs) and all(is_small) and not node.op.has_effects


def _enclose(
    body: Sequence[Node],
    members: Collection[Node],
    users: Mapping[Value, Sequence[Node | None]],
    request: Request,
) -> Node:
    """One node for `body`. `members` are the nodes that it stands for, as `users` knows them."""
    made = dict.fromkeys(value for node in body for value in node.outputs)
    read = dict.fromkeys(value for node in body for value in node.operands)
    inputs = tuple(value for value in read if value not in made and _is_operand(value))
    outputs = tuple(v for v in made if any(user not in members for user in users[v]))
    origin = Origin(body[0].origin.position, source_info_util.new_name_stack(), None)
    return Node(Enclosure(Graph(inputs, tuple(body), outputs), request), inputs, outputs, origin)


def _is_operand(value: Value) -> bool:
    return value.held is None or isinstance(value.held, jax.core.Tracer)
