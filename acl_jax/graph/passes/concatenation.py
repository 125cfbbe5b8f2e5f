"""Lets the branches of a concatenation write straight into their parts of its result."""

from __future__ import annotations

from acl_jax.graph.builder import Builder
from acl_jax.graph.layers import Concatenation, Copy, Layer
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.limits import suits_kernels


def concatenate_in_place(graph: Graph) -> Graph:
    builder, producers, users = Builder(), graph.producers(), graph.users()

    def branch(join: Node, part: Value) -> Node:
        node = producers.get(part)
        if node and isinstance(node.op, Layer) and node.op.writes_views and len(users[part]) == 1:
            return node
        return Node(Copy(), (part,), (part,), join.origin)

    for node in builder.visit(graph):
        if node.kind == "concatenate" and suits_kernels(node.output, [0]):
            branches = tuple(branch(node, part) for part in node.operands)
            if not all(isinstance(each.op, Copy) for each in branches):
                layer = Concatenation(branches, node.params["dimension"])
                inputs = tuple(value for each in branches for value in each.inputs)
                node = node.replace(op=layer, inputs=inputs)
        builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)
