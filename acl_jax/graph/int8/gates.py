"""Squeeze-and-excite in an int8 model.

The small layers that compute the gate stay in float, and the product with the gate is part of the
conversion to bytes. On the CPU, nothing of XLA's then interrupts the model's layers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Constant
from acl_jax.graph.builder import Builder
from acl_jax.graph.int8.encoding import Encoding, without_derivative
from acl_jax.graph.layers import Convolution, Layer, Rescale
from acl_jax.graph.nodes import Graph, Value
from acl_jax.graph.passes.rescaling import find_rescalings
from acl_jax.ops.quantized.conversion import to_bytes
from acl_jax.tensor.output_stage import only_zero_point
from acl_jax.tensor.view import SubTensor


def find_gate_layers(graph: Graph) -> set[str]:
    """The layers on one pixel whose result goes on to scale a whole image."""
    gates, names = set[Value](), set[str]()
    for node in reversed(graph.nodes):
        sizes = [x.size for x in node.operands]
        if node.kind == "mul" and node.output.ndim == 4 and max(sizes) == node.output.size:
            batch, *_, channels = node.output.shape
            gates.update(x for x in node.operands if x.size == batch * channels < max(sizes))
        if node.outputs and node.output in gates and node.operands:
            is_layer = isinstance(node.op, Convolution)
            if node.operands[0].shape[1:-1] == (1, 1) if is_layer else sizes[0] <= node.output.size:
                names.update([node.name] * is_layer)
                gates.update(node.operands[: 1 if is_layer else None])
    return names


@dataclasses.dataclass(frozen=True, eq=False)
class GatedBytes(Layer):
    """The bytes of an image times its gate."""

    encoding: Encoding
    kind = "gate"

    def describe(self) -> str:
        return "gate, to bytes"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        x, gate = map(without_derivative, inputs)
        factors = Constant.of(self.encoding.factors(x.shape[-1]))
        zero_point = only_zero_point(self.encoding.quantization)
        stored: jax.Array = to_bytes(x, gate, factors, zero_point=zero_point, backend=backend)
        return stored


def fuse_gates(graph: Graph) -> Graph:
    if not find_gate_layers(graph):
        return graph
    graph = find_rescalings(graph)
    builder, makers = Builder(), graph.producers()
    for node in builder.visit(graph):
        gated = makers.get(node.operands[0]) if node.kind == "quantize" else None
        if gated and isinstance(gated.op, Rescale) and gated.op.absorbed == ("gate",):
            node = node.replace(
                op=GatedBytes(node.params["encoding"]), inputs=gated.operands, note=""
            )
        builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)
