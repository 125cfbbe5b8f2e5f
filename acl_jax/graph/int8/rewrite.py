"""Rewrites a float graph to run in 8 bits."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from jax import lax
from jax.typing import DTypeLike

from acl_jax.errors import ValidationError
from acl_jax.graph.builder import Builder
from acl_jax.graph.int8.calibration import Calibration, Choices, LayerRecord
from acl_jax.graph.int8.encoding import dequantize, quantize, remainder
from acl_jax.graph.int8.gates import find_gate_layers
from acl_jax.graph.int8.layer import convert_layer
from acl_jax.graph.int8.model import Model, has_fixed_bias
from acl_jax.graph.int8.placement import Placement
from acl_jax.graph.int8.rows import convert_by_row
from acl_jax.graph.layers import Convolution, Pad, Pool
from acl_jax.graph.nodes import Equation, Graph, Node, Op, Value
from acl_jax.graph.pipeline import fuse_layers
from acl_jax.tensor.output_stage import only_zero_point


def parse_keep_float(calibration: object, keep_float: Any) -> frozenset[str]:
    """Checks `accelerate`'s `calibration` and `keep_float`, and returns the layers' names."""
    if calibration is not None and not isinstance(calibration, Calibration):
        raise ValidationError(
            "calibration must come from acl.calibrate(fn, batches) or acl.Calibration.load(path); "
            f"got {type(calibration).__name__}"
        )
    is_many = isinstance(keep_float, Iterable) and not isinstance(keep_float, str)
    patterns, names = list(keep_float) if is_many else [keep_float], set[str]()
    for pattern in patterns:
        if calibration is None:
            raise ValidationError("keep_float needs a calibration; without one all is float")
        if not (found := isinstance(pattern, str) and _layers_matching(calibration, pattern)):
            raise ValidationError(
                f"keep_float has {pattern!r}, but takes names of layers as acl.explain shows them, "
                f"their scopes, or globs of either: {', '.join(calibration.layers)}"
            )
        names.update(found)
    return frozenset(names)


def _layers_matching(calibration: Calibration, pattern: str) -> list[str]:
    """A name means only its own layer. A scope may be any whole part of a layer's."""
    if pattern in calibration.layers or not pattern:
        return [pattern] * bool(pattern)
    scopes = dict(zip(sorted(calibration.layers), calibration.scopes, strict=False))

    def is_in(scope: str) -> bool:
        return f"/{pattern}/" in scope or fnmatch.fnmatchcase(scope, f"*/{pattern}/*")

    by_name = [name for name in calibration.layers if fnmatch.fnmatchcase(name, pattern)]
    return [*by_name, *(name for name, scope in scopes.items() if is_in(f"/{scope}/"))]


def rewrite_in_int8(read: Graph, calibration: Calibration, keep_float: Collection[str]) -> Graph:
    """Finds and fuses the layers as `fuse_layers` does, and converts the calibrated ones."""
    if read.inputs and not any(value.size for value in read.inputs):
        return fuse_layers(read)  # an empty batch has no layers to recognize the model by
    model = Model.of(read, calibration.version)
    return convert_layers(model, model.fit_records(calibration), calibration.choices, keep_float)


def convert_layers(
    model: Model,
    records: Mapping[str, LayerRecord],
    choices: Choices,
    keep_float: Collection[str] = (),
) -> Graph:
    reasons = dict.fromkeys(choices.in_float, "int8 here would exceed max_error")
    reasons |= dict.fromkeys(find_gate_layers(model.graph), "int8 is slower for a gate's one pixel")
    reasons |= dict.fromkeys(keep_float, "keep_float names it")
    builder = Int8Builder(model, {n: records[n] for n in model.layers if n not in reasons}, choices)
    for node in builder.visit(model.graph):
        if node in builder.records:
            builder.deliver(node.output, builder.layer(node))
        elif not builder.placement.stored.isdisjoint(node.outputs):
            builder.deliver(node.output, builder.carry(node))
        elif isinstance(node.op, Convolution):
            reason = reasons.get(node.name, "its weights are traced")
            builder.keep(node.replace(note=f"float, since {reason}"))
        else:
            builder.keep(node)
    return builder.finish(model.graph.inputs, model.graph.outputs)


class Int8Builder(Builder):
    """Builds a graph with each tensor in bytes and in floats. The unread form is pruned."""

    def __init__(self, model: Model, records: Mapping[str, LayerRecord], choices: Choices) -> None:
        super().__init__()
        self.choices, self.records = (
            choices,
            {
                model.layers[name]: record.without_result()
                if name in choices.float_results
                else record
                for name, record in records.items()
            },
        )
        fixed = {node: x for node, x in self.records.items() if node.name not in choices.by_row}
        self.placement = Placement(model.graph, fixed)
        self._bytes: dict[Value, Value] = {}

    def as_bytes(self, value: Value) -> Value:
        if value not in self._bytes:
            op = Equation(quantize, {"encoding": self.placement.encodings[value]})
            note = "floats enter an int8 layer"
            self._bytes[value] = self.add(op, [value], value.shape, np.uint8, note=note)
        return self._bytes[value]

    def as_floats(self, original: Value, result: Value) -> Value:
        if original not in self.placement.stored:
            return result
        params = {"encoding": self.placement.encodings[original], "dtype": original.dtype}
        op, note = Equation(dequantize, params), "an int8 result is read as floats"
        return self.add(op, [result], original.shape, original.dtype, note=note)

    def deliver(self, original: Value, result: Value) -> None:
        if original in self.placement.stored:
            self._bytes[original] = result
        self.replace(original, self.as_floats(original, result))

    def layer(self, node: Node) -> Value:
        if node.name in self.choices.by_row:
            by_row, w = convert_by_row(node, self.records[node])
            return self._replace_node(
                node, by_row, (node.inputs[0], w, *node.inputs[2:4]), np.float32
            )
        record = self.records[node]
        if node.name in self.choices.float_results:
            node = node.replace(note="gives floats, which keeps the residual stream accurate")
        x, (bias, residual), placement = node.operands[0], node.inputs[2:4], self.placement
        added, result = (
            placement.encodings[value] if value in placement.stored else None
            for value in (residual, node.output)
        )
        if bias and not has_fixed_bias(node):
            shape = node.output.shape
            bias = self.broadcast(self.reshape(bias, (1,) * (len(shape) - 1) + shape[-1:]), shape)
            residual, added = self.arithmetic(lax.add, residual, bias) if residual else bias, None
        op, *weights = convert_layer(node, record, placement.encodings[x], added, result)
        inputs = (
            self.as_bytes(x),
            *weights,
            self.as_bytes(residual) if residual and added else residual,
        )
        is_head = (
            x.shape[-3:-1] == (1, 1) and x not in placement.stored and not (result or residual)
        )
        extra = self._remainder(x) if is_head else None
        return self._replace_node(node, op, (*inputs, extra), np.uint8 if result else np.float32)

    def _remainder(self, x: Value) -> Value:
        """A second byte for a classifier's input, most of whose features are under half a step."""
        op = Equation(remainder, {"encoding": self.placement.encodings[x]})
        note = "a head reads its floats as two bytes"
        return self.add(op, [x, self.as_bytes(x)], x.shape, np.uint8, note=note)

    def carry(self, node: Node) -> Value:
        op, inputs = node.op, [self.as_bytes(value) for value in node.operands]
        zero = only_zero_point(self.placement.encodings[node.output].quantization)
        if node.kind == "convert_element_type":
            return inputs[0]
        if isinstance(op, Pad) and op.mode == "constant":
            op = dataclasses.replace(op, fill=zero)
        elif isinstance(op, Pool) and zero and _counts_padding(op):
            shape = np.add(inputs[0].shape, np.sum(op.padding, 1)).tolist()
            inputs = [self.add(Pad(op.padding, "constant", zero), inputs, shape)]
            op = dataclasses.replace(op, padding=((0, 0),) * len(shape))
        return self._replace_node(node, op, inputs, np.uint8)

    def _replace_node(
        self, node: Node, op: Op, inputs: Iterable[Value | None], dtype: DTypeLike
    ) -> Value:
        result = Value(node.output.shape, np.dtype(dtype), node.output.sharded)
        self.keep(node.replace(op=op, inputs=tuple(inputs), outputs=(result,)))
        return result


def _counts_padding(pool: Pool) -> bool:
    return pool.reduction == "avg" and not pool.exclude_padding and bool(np.any(pool.padding))
