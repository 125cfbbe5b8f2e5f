"""The 8-bit form of a layer that reads single pixels, each with a range of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Constant
from acl_jax.graph.constants import evaluate_constant
from acl_jax.graph.int8.calibration import LayerRecord
from acl_jax.graph.int8.encoding import without_derivative
from acl_jax.graph.int8.layer import constant
from acl_jax.graph.layers import Convolution, Layer
from acl_jax.graph.nodes import Node, Value
from acl_jax.ops.activation import apply_activation
from acl_jax.ops.conv.convolution import FUSED_ACTIVATIONS
from acl_jax.ops.quantized.conversion import MIDDLE, finish_rows, rows_to_bytes
from acl_jax.ops.quantized.convolution import convolve_quantized
from acl_jax.tensor.quantization import QTensor, QuantizationInfo
from acl_jax.tensor.view import SubTensor

_STEPS = QuantizationInfo(1, MIDDLE, np.uint8)


def can_go_by_row(node: Node) -> bool:
    layer = node.op_as(Convolution)
    is_plain = max(*layer.geometry.stride, layer.geometry.groups) == 1
    return is_plain and layer.geometry.reads_single_pixels(layer.window)


@dataclasses.dataclass(frozen=True, eq=False)
class RowConvolution(Layer):
    """Takes and gives floats. Its inputs are `x`, the stored `w`, a bias and a residual.

    `x` is divided by `shares`, which the weights undo. `totals` are their sums for each filter.
    """

    original: Convolution
    w: QuantizationInfo
    shares: np.ndarray
    totals: np.ndarray
    error: float

    @property
    def kind(self) -> str:
        return self.original.kind

    def describe(self) -> str:
        return f"int8 by row {self.original.describe()}"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        x, w, bias, residual = inputs
        factors, activation = Constant.of(1 / self.shares), self.original.activation
        stored, ranges = rows_to_bytes(without_derivative(x), factors, backend=backend)
        sums = convolve_quantized(
            QTensor(stored, _STEPS),
            QTensor(w, self.w),
            geometry=self.original.geometry,
            backend=backend,
        )
        residual = residual if residual is None else without_derivative(residual)
        fused = activation if activation and activation.name in FUSED_ACTIVATIONS else None
        operands = sums, ranges, Constant.of(self.totals), bias, residual
        y = finish_rows(*operands, activation=fused, middle=MIDDLE, backend=backend)
        return apply_activation(y, None if fused else activation)


def convert_by_row(node: Node, record: LayerRecord) -> tuple[RowConvolution, Value]:
    """The layer, and its weights."""
    w = evaluate_constant(node.operands[1])[0, 0]
    shares = np.full(len(w), record.input.shares or 1, np.float32)
    shared = w * shares[:, None]
    scales = np.maximum(np.abs(shared).max(0) / 127, np.float32(1e-20))
    stored = np.rint(shared / scales)
    weights = QuantizationInfo(scales, 0, np.int8, axis=-1)
    totals = stored.sum(0) * scales
    layer = RowConvolution(node.op_as(Convolution), weights, shares, totals, record.error)
    return layer, constant(stored.astype(np.int8)[None, None])
