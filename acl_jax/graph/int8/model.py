"""The float graph that is calibrated, and how a calibration recognizes it again."""

from __future__ import annotations

import dataclasses
import functools

from acl_jax.core.geometry import Geometry
from acl_jax.errors import ValidationError
from acl_jax.graph.builder import Builder
from acl_jax.graph.int8.calibration import VERSION, Calibration, LayerRecord, digest
from acl_jax.graph.int8.signature import Signature
from acl_jax.graph.layers import Convolution, Pool
from acl_jax.graph.nodes import Graph, Node
from acl_jax.graph.passes.convolutions import Scope
from acl_jax.graph.pipeline import fuse_layers
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES


@dataclasses.dataclass(frozen=True)
class Model:
    graph: Graph
    layers: dict[str, Node]  # those that can run in int8

    @classmethod
    def of(cls, read: Graph, version: int = VERSION) -> Model:
        """With the layers that a calibration of this version knows."""
        graph = fuse_layers(_open_calls(read), Scope.MOST if version == 1 else Scope.CALIBRATED)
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

    @functools.cached_property
    def signatures(self) -> dict[str, Signature]:
        users = self.graph.users()
        return {name: Signature.of(node, users) for name, node in self.layers.items()}

    def fit_records(self, calibration: Calibration) -> dict[str, LayerRecord]:
        """The layers' records, less the ranges of results that are fused otherwise here."""
        if difference := self._difference(calibration):
            raise ValidationError(
                f"the calibration is from another model: {difference}. "
                "Run acl.calibrate on this one"
            )
        return {
            name: record if self._ends_as_recorded(name, record) else record.without_result()
            for name, record in calibration.layers.items()
        }

    def layers_ending_otherwise(self, other: Model) -> set[str]:
        """The layers into which the same model, traced at other shapes, fuses more or less."""

        def ending(model: Model, name: str) -> tuple[object, ...]:
            node = model.layers[name]
            return model.signatures[name].fused, activation_name(node), node.inputs[3] is None

        return {name for name in self.layers if ending(self, name) != ending(other, name)}

    def _ends_as_recorded(self, name: str, record: LayerRecord) -> bool:
        found, recorded = self.signatures[name], Signature.parse(record.weights)
        is_same = found.fused.is_like(recorded.fused)
        return is_same and activation_name(self.layers[name]) == record.activation

    def _difference(self, calibration: Calibration) -> str:
        if len(calibration.layers) != len(self.layers):
            return (
                f"that had {len(calibration.layers)} convolutions and dense layers with "
                f"closed-over weights, and this has {len(self.layers)}"
            )
        if calibration.fingerprint != self.fingerprint():
            return "the layers differ in kind, shape or stride"
        for name, node in self.layers.items():
            record, found = calibration.layers[name], self.signatures[name]
            recorded = Signature.parse(record.weights)
            pairs = (found.fused, recorded.fused), (found.whole, recorded.whole)
            alike = [(ours, theirs) for ours, theirs in pairs if ours.has_weights_of(theirs)]
            if not alike:
                return f"{name} has different weights"
            if not has_recorded_epilogue(node, record):
                continue
            if not any(ours.is_like(theirs) for ours, theirs in alike):
                return f"{name} has a different bias"
            # An activation is fused only where all of the arithmetic before it is.
            is_all_fused = not (found.continued or recorded.continued)
            if is_all_fused and activation_name(node) != record.activation:
                return f"{name} has a different activation"
        return ""


def _without_padding(geometry: Geometry) -> list[object]:
    return list((geometry._asdict() | {"padding": None}).values())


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
