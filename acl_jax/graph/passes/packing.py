"""Hands known weights to their layers as `Constant`s, which a back end packs once."""

from __future__ import annotations

import functools

from acl_jax.core.invocation import Constant
from acl_jax.graph.builder import Builder
from acl_jax.graph.layers import Convolution, Rescale, Standardization
from acl_jax.graph.nodes import Graph, Value
from acl_jax.ir.folding import evaluate


def pack_weights(graph: Graph) -> Graph:
    builder = Builder()
    for node in builder.visit(graph):
        if isinstance(node.op, (Convolution, Standardization)):
            x, w, bias, *rest = node.inputs
            node = node.replace(inputs=(x, w and _constant(w), bias and _constant(bias), *rest))
        elif isinstance(node.op, Rescale) and not node.op.is_gate:
            vectors = (vector and _constant(vector) for vector in node.inputs[1:4])
            node = node.replace(inputs=(node.inputs[0], *vectors, *node.inputs[4:]))
        builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)


def _constant(value: Value) -> Value:
    if value.known is None:
        return value
    held = Constant(value.shape, value.dtype, functools.partial(evaluate, value.known))
    return Value(value.shape, value.dtype, known=value.known, held=held)
