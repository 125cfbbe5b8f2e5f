"""Decides which tensors are stored in bytes, and in what encoding.

A tensor stays in bytes from the layer that writes it, through nodes that only move, pick or
average values, to the layers that read it. All tensors on such a path share one encoding.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from acl_jax.graph.int8.calibration import LayerRecord
from acl_jax.graph.int8.encoding import Encoding
from acl_jax.graph.int8.model import has_recorded_epilogue
from acl_jax.graph.layers import Convolution, Pad, Pool, Resample
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.ir.primitives import NUMPY_MOVEMENT
from acl_jax.tensor.taps import Taps

_UNBOUNDED = (-math.inf, math.inf)
_SMALLEST_SHARE = 2**-12  # for a branch that was silent, or nearly


class Placement:
    """Each int8 tensor's encoding. Those in `stored` are written in bytes, the rest converted."""

    def __init__(self, graph: Graph, records: Mapping[Node, LayerRecord]) -> None:
        self._records, self._producers, self._users = records, graph.producers(), graph.users()
        self.stored = _find_stored(graph, records)
        self.encodings: dict[Value, Encoding] = {}
        for value in [*self.stored, *(node.operands[0] for node in records)]:
            if value not in self.encodings:
                path = self._find_path(value)
                self.encodings |= self._joined(path, graph) or dict.fromkeys(
                    path, self._encoding(path)
                )

    def _is_carrier(self, node: Node | None) -> bool:
        if node is None or node in self._records:
            return False
        return not self.stored.isdisjoint(node.outputs)

    def _find_path(self, start: Value) -> set[Value]:
        found, pending = {start}, collections.deque([start])
        while pending:
            value = pending.pop()
            for node in (self._producers.get(value), *self._users[value]):
                if node and self._is_carrier(node):
                    pending += {*node.operands, node.output} - found
                    found |= {*node.operands, node.output}
        return found

    def _joined(self, path: set[Value], graph: Graph) -> dict[Value, Encoding] | None:
        """Where channels are concatenated, each keeps the step that its own layer needs."""
        nodes = {self._producers[value] for value in path & self.stored}
        carriers = nodes - self._records.keys()
        if not any(map(_joins_channels, carriers)):
            return None
        if any(node.inputs[3] in path for node in self._records):  # it is added as a residual
            return None
        if not all(_joins_channels(node) or _keeps_channels(node) for node in carriers):
            return None
        own = {node: seen for node in nodes - carriers if (seen := self._records[node].output)}
        spans = {
            node: (
                max(seen.low, min(_bounds(node)[0], 0)),
                min(seen.high, max(_bounds(node)[1], 0)),
            )
            for node, seen in own.items()
        }
        low, high = min(x for x, _ in spans.values()), max(x for _, x in spans.values())
        shares: dict[Value, np.ndarray] = {}
        for node in (node for node in graph.nodes if node in nodes):
            if node in carriers:
                shares[node.output] = np.concatenate([shares[x] for x in node.operands])
                continue
            need = max(spans[node][0] / (low or -math.inf), spans[node][1] / (high or math.inf))
            share = np.multiply(own[node].shares or 1, max(need, _SMALLEST_SHARE))
            shares[node.output] = np.full(
                node.output.shape[-1], share if _takes_shares(node) else 1, "f4"
            )
        whole = Encoding.from_bounds(low, high).quantization
        return {value: Encoding(whole, shares[value]) for value in path}

    def _encoding(self, path: set[Value]) -> Encoding:
        producers = [self._producers[value] for value in path & self.stored]
        writers = [node for node in producers if node in self._records]
        users = [n for value in path for n in self._users[value] if n and n in self._records]
        ranges = [self._records[node].input for node in users if node.operands[0] in path]
        ranges += filter(None, (self._records[node].output for node in writers))
        lows, highs = zip(*map(_bounds, writers), strict=True) if writers else zip(_UNBOUNDED)
        is_added = bool(writers) and any(node.inputs[3] in path for node in users)
        per_channel = not is_added and all(
            _takes_shares(node) if node in writers else _keeps_channels(node) for node in producers
        )
        return Encoding.from_ranges(ranges, (min(lows), max(highs)), per_channel)


def _find_stored(graph: Graph, records: Mapping[Node, LayerRecord]) -> set[Value]:
    """The tensors that can be in bytes from their source on, and that a layer wants so."""
    possible: set[Value] = set()
    for node in graph.nodes:
        if node in records:
            if has_recorded_epilogue(node, records[node]):
                possible.add(node.output)
        elif _can_carry(node) and possible.issuperset(node.inputs):
            possible.add(node.output)
    wanted: set[Value] = set()
    for node in reversed(graph.nodes):
        if node in records:
            wanted |= possible & {node.operands[0], node.inputs[3]}
        elif not wanted.isdisjoint(node.outputs):
            wanted.update(node.operands)
    return wanted


def _can_carry(node: Node) -> bool:
    """Whether the node means the same on stored integers as on real values."""
    if isinstance(node.op, Resample):
        return all(map(_is_average, filter(None, node.op.taps)))
    if isinstance(node.op, Pad):
        return node.op.fill == 0
    if node.kind == "convert_element_type":
        return bool(jnp.issubdtype(node.output.dtype, jnp.floating))
    if isinstance(node.op, Pool):
        return node.op.reduction != "sum" and len(node.operands) == 1
    return node.kind in NUMPY_MOVEMENT


def _is_average(taps: Taps) -> bool:
    return bool(taps.weights.min() >= 0 and np.allclose(taps.weights.sum(1), 1, atol=1e-4))


def _joins_channels(node: Node) -> bool:
    return node.kind == "concatenate" and node.params["dimension"] == node.output.ndim - 1


def _keeps_channels(node: Node) -> bool:
    if isinstance(node.op, (Pool, Pad, Resample)):
        return node.output.ndim - 1 not in node.op.axes
    return node.kind == "convert_element_type"


def _bounds(node: Node) -> tuple[float, float]:
    function = node.op_as(Convolution).activation
    return (function.bounds if function else None) or _UNBOUNDED


def _takes_shares(node: Node) -> bool:
    """Whether the layer's epilogue commutes with a factor for each channel."""
    function, (low, high) = node.op_as(Convolution).activation, _bounds(node)
    is_clamp = function is None or function.bounds is not None
    return is_clamp and low <= 0 <= high and node.inputs[3] is None
