"""Joins a depthwise convolution with its neighbours where what passes between them is too large to
stay in cache: the expand, depthwise and project of a MobileNet's early blocks.
"""

from __future__ import annotations

import math

import numpy as np

from acl_jax.core.invocation import Constant
from acl_jax.graph.builder import Builder
from acl_jax.graph.layers import Chain, Convolution
from acl_jax.graph.nodes import Graph, Node, Shape, Value
from acl_jax.ops.conv.convolution import FUSED_ACTIVATIONS

_SPILLS = 512 << 10  # bytes of an intermediate, over the batch
_WORTH_A_BAND = 256 << 10  # bytes of an intermediate, for one image
_WIDEST_ROW = 1 << 20  # bytes; bands are scratch memory, which is bounded


def chain_depthwise(graph: Graph) -> Graph:
    makers, users = graph.producers(), graph.users()

    def large_source(node: Node) -> Node | None:
        """The convolution whose large result only `node` reads."""
        value = node.operands[0]
        maker = makers.get(value)
        if maker is None or not _can_link(maker) or maker.inputs[3] is not None:
            return None
        return maker if len(users[value]) == 1 and _is_large(value) else None

    chains: dict[Node, list[Node]] = {}
    taken: set[Node] = set()
    for last in graph.nodes:
        middle = large_source(last) if _can_link(last) and _window(last) == (1, 1) else None
        if middle is None or middle in taken or not _is_depthwise(middle):
            continue
        first = large_source(middle)
        if (
            first is None
            or first in taken
            or (_window(first) != (1, 1) and first.operands[0].shape[-1] > 4)
        ):
            first = None  # a wide 3x3 is better off with Winograd
        chains[last] = [node for node in (first, middle, last) if node]
        taken.update(chains[last])

    builder = Builder()
    for node in builder.visit(graph):
        if node in chains:
            links = tuple(chains[node])
            inputs = tuple(value for link in links for value in link.inputs[link is not links[0] :])
            builder.keep(node.replace(op=Chain(links), inputs=inputs, name="", note=""))
        elif node not in taken:
            builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)


def _window(node: Node) -> Shape:
    return node.op_as(Convolution).window


def _is_depthwise(node: Node) -> bool:
    return (
        node.op_as(Convolution).geometry.groups
        == node.operands[0].shape[-1]
        == node.output.shape[-1]
    )


def _can_link(node: Node) -> bool:
    op = node.op
    if (
        type(op) is not Convolution
        or op.is_dense
        or not isinstance(node.operands[1].held, Constant)
    ):
        return False
    margins = zip(op.geometry.padding, op.window, strict=True)
    return (
        all(value is None or value.dtype == np.float32 for value in (*node.inputs[:4], node.output))
        and (node.inputs[3] is None or node.inputs[3].shape == node.output.shape)
        and op.geometry.input_dilation == op.geometry.dilation == (1, 1)
        and all(0 <= side < window <= 9 for sides, window in margins for side in sides)
        and (op.geometry.groups == 1 or _is_depthwise(node))
        and (op.activation is None or op.activation.name in FUSED_ACTIVATIONS)
    )


def _is_large(value: Value) -> bool:
    row, image = (4 * math.prod(value.shape[-axes:]) for axes in (2, 3))
    return 4 * value.size >= _SPILLS and image >= _WORTH_A_BAND and row <= _WIDEST_ROW
