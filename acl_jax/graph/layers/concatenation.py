"""A concatenation whose parts are written where they belong in its result, and are read there."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from acl_jax.core.choice import Choice
from acl_jax.graph import cost
from acl_jax.graph.layers.layer import Layer, differentiate_as
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.ops.movement.pad import copy_into
from acl_jax.tensor.view import SubTensor, sub_tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Concatenation(Layer):
    """Runs `graph`, whose last node joins `parts`, with one buffer for that node's result.

    `starts` says where along `axis` the buffer holds a node's result. That is a part which a layer
    writes in place, or a concatenation of neighbouring parts, as those of a DenseNet are. Other
    parts are copied, once each.
    """

    graph: Graph
    axis: int
    parts: tuple[tuple[Value, int], ...]  # each with its start
    starts: Mapping[Value, int]
    kind = "concat"

    @property
    def joins(self) -> list[Node]:
        """The concatenations that it stands for."""
        return [n for n in self.graph.nodes if n.kind == "concatenate" and n.output in self.starts]

    def estimate(self, site: cost.Site) -> cost.Times:
        copied = [part for part, _ in self.parts if part not in self.starts]
        return cost.concatenation(site, copied, [join.output for join in self.joins], self.axis)

    def describe(self) -> str:
        makers = self.graph.producers()
        names = (makers[part].name if part in self.starts else "a copy" for part, _ in self.parts)
        return "growing " * (len(self.joins) > 1) + "concatenation of " + ", ".join(names)

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        def as_written(operands: Sequence[Any]) -> jax.Array:
            result: jax.Array = self.graph.run(operands, backend)[0]
            return result

        return [differentiate_as(as_written, lambda given: self.apply(given, backend), inputs)]

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        arrays: dict[Value | None, Any] = dict(zip(self.graph.inputs, inputs, strict=True))
        (result,), joins = self.graph.outputs, set(self.joins)
        whole = jax.lax.empty(result.shape, result.dtype)
        to_copy = {start: part for part, start in self.parts if part not in self.starts}

        def view(value: Value, start: int) -> SubTensor:
            corner = [start * (axis == self.axis) for axis in range(value.ndim)]
            return sub_tensor(whole, corner, value.shape)

        def read(value: Value | None, as_view: bool) -> Any:
            if value is None or value not in self.starts:
                return arrays.get(value)
            return (
                view(value, self.starts[value])
                if as_view
                else view(value, self.starts[value]).read()
            )

        for node in self.graph.nodes:
            with node.context():
                if node in joins:
                    first = self.starts[node.output]
                    inside = range(first, first + node.output.shape[self.axis])
                    for start in [start for start in to_copy if start in inside]:
                        part = to_copy.pop(start)
                        whole = copy_into(arrays[part], view(part, start), backend=backend)
                    continue
                takes_view = [reads_view(node, index) for index in range(len(node.inputs))]
                operands = list(map(read, node.inputs, takes_view))
                if node.output in self.starts:
                    target = view(node.output, self.starts[node.output])
                    whole = _as_layer(node).apply(operands, backend, target)
                elif isinstance(operands[0], SubTensor):
                    arrays[node.output] = _as_layer(node).apply(operands, backend)
                else:
                    arrays.update(zip(node.outputs, node.op.run(operands, backend), strict=True))
        return whole


def reads_view(node: Node, index: int) -> bool:
    """Whether the node can read this input of its own where it lies in a larger array."""
    return index == 0 and isinstance(node.op, Layer) and node.op.reads_views


def _as_layer(node: Node) -> Layer:
    assert isinstance(node.op, Layer)
    return node.op
