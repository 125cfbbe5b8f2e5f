"""Computes an attention's q, k and v with one product, where they come from one input.

Attention then reads its heads where that product leaves them. It pays where three small products
would each leave part of the device idle, and costs nothing elsewhere, if the weights are known.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np

from acl_jax.graph.axes import maker_before_reshapes, readers_after_reshapes
from acl_jax.graph.builder import Builder, number
from acl_jax.graph.layers import Attention, Convolution
from acl_jax.graph.nodes import Equation, Graph, Node, Value
from acl_jax.graph.reading import concatenate
from acl_jax.ir.primitives import RESHAPES


def join_projections(graph: Graph) -> Graph:
    builder, makers, users = Builder(), graph.producers(), graph.users()
    for node in builder.visit(graph):
        if isinstance(node.op, Attention) and not node.op.saves:
            sources: dict[Value, dict[int, Node]] = {}
            for slot, operand in enumerate(node.operands[:3]):
                maker = maker_before_reshapes(operand, makers)
                if maker and _can_join(maker, node, slot):
                    is_private = list(readers_after_reshapes(maker.output, users)) == [node]
                    own = sources.setdefault(_before_reshapes(maker.operands[0], makers), {})
                    own |= {slot: maker} if is_private else {}
            for layers in sources.values():
                node = _join(builder, node, layers) if len(layers) > 1 else node
        builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)


def _before_reshapes(x: Value, makers: Mapping[Value, Node]) -> Value:
    maker = makers.get(x)
    return _before_reshapes(maker.operands[0], makers) if maker and maker.kind in RESHAPES else x


def _can_join(maker: Node, attention: Node, slot: int) -> bool:
    layer, heads = maker.op, attention.op_as(Attention).heads
    if type(layer) is not Convolution or not layer.is_dense or layer.activation or maker.inputs[3]:
        return False
    *_, count, features = attention.operands[slot].shape
    is_whole = heads is not None and heads[slot] == range(count)
    is_plain = all(x.known for x in maker.operands[1:]) and not maker.output.sharded
    has_rows = count * features == maker.output.shape[-1]
    return is_whole and is_plain and has_rows and features == attention.operands[0].shape[-1]


def _join(builder: Builder, attention: Node, layers: Mapping[int, Node]) -> Node:
    first = next(iter(layers.values()))
    if (
        len(
            {
                (node.operands[0].shape[-1], node.op_as(Convolution).precision)
                for node in layers.values()
            }
        )
        > 1
    ):
        return attention
    widths = [node.output.shape[-1] for node in layers.values()]

    def side_by_side(parts: list[Value]) -> Value:
        op = Equation(concatenate, {"dimension": parts[0].ndim - 1})
        return builder.add(op, parts, (*parts[0].shape[:-1], sum(widths)))

    nothing = number(0, np.float32)
    biases = [
        n.inputs[2] or builder.broadcast(nothing, n.output.shape[-1:]) for n in layers.values()
    ]
    weights = side_by_side([node.operands[1] for node in layers.values()])
    result = Value((*first.output.shape[:-1], sum(widths)), first.output.dtype)
    roles = ", ".join("qkv"[slot] for slot in layers)
    inputs = first.inputs[0], weights, side_by_side(biases), None
    builder.keep(first.replace(inputs=inputs, outputs=(result,), note=f"{roles} as one product"))

    layer, operands = attention.op_as(Attention), list(attention.inputs)
    heads, starts = list(layer.heads or ()), itertools.accumulate(widths, initial=0)
    for slot, start in zip(layers, starts, strict=False):
        *rows, count, features = attention.operands[slot].shape
        operands[slot] = builder.reshape(result, (*rows, sum(widths) // features, features))
        heads[slot] = range(start // features, start // features + count)
    layer = dataclasses.replace(layer, heads=(heads[0], heads[1], heads[2]))
    return attention.replace(op=layer, inputs=tuple(operands))
