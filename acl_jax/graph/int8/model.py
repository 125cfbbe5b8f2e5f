"""The float graph that is calibrated, and how a calibration recognizes it again."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from acl_jax.core.geometry import Geometry
from acl_jax.errors import ValidationError
from acl_jax.graph.builder import Builder
from acl_jax.graph.constants import evaluate_constant
from acl_jax.graph.int8.calibration import Calibration, LayerRecord, digest, round_as_stored
from acl_jax.graph.layers import Convolution, Pool
from acl_jax.graph.nodes import Graph, Node
from acl_jax.graph.pipeline import fuse_layers
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES

_SIGNED_WEIGHTS = 4096
_SIGNATURE_TOLERANCE = 1e-3  # folding a batch norm does not round alike on every machine


@dataclasses.dataclass(frozen=True)
class Model:
    graph: Graph
    layers: dict[str, Node]  # those that can run in int8

    @classmethod
    def of(cls, read: Graph) -> Model:
        graph = fuse_layers(_open_calls(read))
        convolutions = [node for node in graph.nodes if isinstance(node.op, Convolution)]
        layers = {node.name: node for node in convolutions if node.operands[1].known}
        if not layers:
            raise ValidationError(_why_no_layers(graph))
        return cls(graph, layers)

    def fingerprint(self) -> str:
        """A digest of the layers. It omits what depends on the arguments' shapes, like padding."""
        layers = [
            (name, node.operands[1].shape, _without_padding(node.op_as(Convolution).geometry))
            for name, node in sorted(self.layers.items())
        ]
        pools = [(n.name, n.op.reduction) for n in self.graph.nodes if isinstance(n.op, Pool)]
        # Stored calibrations count a window sum as a mean.
        pools = [(name, "avg" if kind == "sum" else kind) for name, kind in pools]
        return digest([layers, sorted(pools)])

    def require_match(self, calibration: Calibration) -> None:
        if difference := self._difference(calibration):
            raise ValidationError(
                f"the calibration is from another model: {difference}. "
                "Run acl.calibrate on this one"
            )

    def _difference(self, calibration: Calibration) -> str:
        if len(calibration.layers) != len(self.layers):
            return (
                f"that had {len(calibration.layers)} convolutions and dense layers with "
                f"closed-over weights, and this has {len(self.layers)}"
            )
        if calibration.fingerprint != self.fingerprint():
            return "the layers differ in kind, shape or stride"
        for name, node in self.layers.items():
            record, found = calibration.layers[name], signature(node)
            if _differs(found[:2], record.weights[:2]):
                return f"{name} has different weights"
            if has_recorded_epilogue(node, record) and _differs(found[2:], record.weights[2:]):
                return f"{name} has a different bias"
            if has_recorded_epilogue(node, record) and activation_name(node) != record.activation:
                return f"{name} has a different activation"
        return ""


def _without_padding(geometry: Geometry) -> list[object]:
    return list((geometry._asdict() | {"padding": None}).values())


def signature(node: Node) -> tuple[float, ...]:
    """Two numbers for the weights, and two for the bias, which are zero unless it is known."""
    w, bias = node.operands[1], node.inputs[2]
    biases = evaluate_constant(bias) if bias and bias.known else np.zeros(1)
    return _sketch(evaluate_constant(w)) + _sketch(biases)


def _sketch(array: np.ndarray) -> tuple[float, ...]:
    """The length of a sample of the values, and its projection on a fixed direction."""
    places = np.linspace(0, array.size - 1, min(array.size, _SIGNED_WEIGHTS)).astype(np.int64)
    sample = array[np.unravel_index(places, array.shape)].astype(np.float64)
    return round_as_stored([np.linalg.norm(sample), sample @ np.cos(np.arange(sample.size))])


def _differs(found: Sequence[float], recorded: Sequence[float]) -> bool:
    distances = (abs(a - b) for a, b in zip(found, recorded, strict=False))
    return not all(distance <= _SIGNATURE_TOLERANCE * recorded[0] for distance in distances)


def activation_name(node: Node) -> str:
    function = node.op_as(Convolution).activation
    return "" if function is None else f"{function.name}({function.a:.4g}, {function.b:.4g})"


def has_fixed_bias(node: Node) -> bool:
    return node.inputs[2] is None or node.inputs[2].known is not None


def has_recorded_epilogue(node: Node, record: LayerRecord) -> bool:
    """Whether `record.output` is of this node's result. A batch of one can fuse more additions."""
    same_residual = record.has_residual == (node.inputs[3] is not None)
    return record.output is not None and has_fixed_bias(node) and same_residual


def _has_products(graph: Graph) -> bool:
    return any(node.kind in ("conv_general_dilated", "dot_general") for node in graph.walk())


def _open_calls(graph: Graph) -> Graph:
    """Opens the checkpoints and custom derivatives around layers, which inference does not need."""
    builder = Builder()
    for node in builder.visit(graph):
        if node.kind not in ("remat2", *CUSTOM_DERIVATIVES) or not _has_products(*node.op.bodies):
            builder.keep(node)
            continue
        body = _open_calls(*node.op.bodies)
        for inner, outer in zip(body.inputs, node.operands, strict=True):
            builder.replace(inner, outer)
        for step in body.nodes:
            scope = node.origin.scope + step.origin.scope
            builder.keep(step.replace(origin=dataclasses.replace(step.origin, scope=scope)))
        for outer, inner in zip(node.outputs, body.outputs, strict=True):
            builder.replace(outer, inner)
    return builder.finish(graph.inputs, graph.outputs)


def _why_no_layers(graph: Graph) -> str:
    layers = [node for node in graph.walk() if isinstance(node.op, Convolution)]
    if any(node.operands[1].known for node in layers):
        return (
            "every layer of fn is inside a loop, a branch, a shard_map or a jit with shardings, "
            "where int8 does not reach; give the function inside it instead"
        )
    if layers or any(n.kind == "dot_general" and "closed over" in n.note for n in graph.walk()):
        return (
            "int8 weights are quantized once, so they cannot be arguments or traced values; "
            "close over them, as in lambda x: model.apply(variables, x)"
        )
    return "fn has no convolution or dense layer that can run in int8; acl.explain shows why"
