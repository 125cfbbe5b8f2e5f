"""The nodes of a graph that reports speak of."""

from __future__ import annotations

from collections.abc import Iterator

from acl_jax.graph.layers import Chain, Concatenation, has_layers
from acl_jax.graph.nodes import Graph, Node
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES, IDENTITIES

FREE = ("reshape", "squeeze", "broadcast_in_dim", *IDENTITIES)


def working_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes that do work on each call, in order."""
    for node in graph.nodes:
        if isinstance(node.op, Concatenation):
            yield from (inner for inner in node.op.graph.nodes if inner.name)
            yield node
        elif isinstance(node.op, Chain):
            yield from (*node.op.links, node)
        elif node.kind in CUSTOM_DERIVATIVES and not has_layers(node.op.bodies[0]):
            yield from working_nodes(node.op.bodies[0])
        elif node.op.bodies:
            for body in node.op.bodies:
                yield from working_nodes(body)
        elif node.outputs and not node.output.known:
            yield node
