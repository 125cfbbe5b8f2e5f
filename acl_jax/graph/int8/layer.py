"""The 8-bit form of a convolution or dense layer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from acl_jax.core.backend import is_for_cpu
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Constant
from acl_jax.graph.constants import evaluate_constant
from acl_jax.graph.int8.calibration import LayerRecord, Range
from acl_jax.graph.int8.encoding import Encoding, remainder_quantization, without_derivative
from acl_jax.graph.int8.model import has_fixed_bias
from acl_jax.graph.layers import Convolution, Layer
from acl_jax.graph.nodes import Node, Value
from acl_jax.ir.folding import Recipe
from acl_jax.ops.activation import Activation
from acl_jax.ops.conv.convolution import FUSED_ACTIVATIONS
from acl_jax.ops.norm.rescale import rescale
from acl_jax.ops.quantized.activation import activate_quantized
from acl_jax.ops.quantized.convolution import convolve_quantized
from acl_jax.tensor.quantization import QTensor, QuantizationInfo, parameters
from acl_jax.tensor.view import SubTensor


@dataclasses.dataclass(frozen=True, eq=False)
class Int8Convolution(Layer):
    """A convolution or dense layer on bytes.

    Its inputs are the stored `x`, `w` and bias, then a residual and the remainder of `x`, which may
    be None. A tensor whose quantization is None is float32.
    """

    original: Convolution
    x: QuantizationInfo
    w: QuantizationInfo
    residual: QuantizationInfo | None
    before_table: QuantizationInfo | None
    result: QuantizationInfo | None
    error: float

    @property
    def kind(self) -> str:
        return self.original.kind

    def describe(self) -> str:
        return f"int8 {self.original.describe()}"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        x, w, bias, residual, remainder = inputs
        convolve = functools.partial(
            convolve_quantized, geometry=self.original.geometry, backend=backend
        )
        weights = QTensor(w, self.w)
        if remainder is not None:
            residual = convolve(QTensor(remainder, remainder_quantization(self.x)), weights)
        elif self.residual:
            residual = QTensor(residual, self.residual)
        elif residual is not None:
            residual = without_derivative(residual)
        function = self.original.activation
        if self._ends_in_floats(residual, backend):
            sums: Any = convolve(QTensor(x, self.x), weights, bias)
            return rescale(sums, [None] * 3, residual, activation=function, backend=backend)
        y: Any = convolve(
            QTensor(x, self.x),
            weights,
            bias,
            residual,
            activation=None if self.before_table else function,
            out_quantization=self.before_table or self.result,
            single_rounding=True,
        )
        if self.before_table and self.result:
            return activate_quantized(y.values, function, self.before_table, self.result, backend)
        return y.values if self.result else y

    def _ends_in_floats(self, residual: object, backend: Choice) -> bool:
        """Whether a second kernel should do the ending, which would otherwise be left to XLA."""
        function = self.original.activation
        is_left = residual is not None or (function is not None and function.bounds is None)
        has_kernel = is_for_cpu(backend) and (not function or function.name in FUSED_ACTIVATIONS)
        return is_left and has_kernel and not (self.result or self.residual)


def convert_layer(
    node: Node, record: LayerRecord, x: Encoding, residual: Encoding | None, result: Encoding | None
) -> tuple[Int8Convolution, Value, Value]:
    """The layer that reads and writes these encodings, with its weights and bias."""
    layer, w, bias = node.op_as(Convolution), node.operands[1], node.inputs[2]
    biases = evaluate_constant(bias) if bias and has_fixed_bias(node) else np.float32(0)
    stored, scales, sums = _quantize_weights(layer, evaluate_constant(w), biases, record, x, result)
    before_table = None
    if result and record.before_activation and layer.activation:
        before_table = _table_input(layer.activation, record.before_activation, result)
    int8 = Int8Convolution(
        layer,
        x.quantization,
        QuantizationInfo(scales, 0, np.int8, axis=-1),
        residual.quantization if residual else None,
        before_table,
        result.quantization if result else None,
        record.error,
    )
    return int8, constant(stored), constant(sums)


def constant(array: np.ndarray) -> Value:
    recipe = Recipe(array.shape, array.dtype, array)
    return Value(array.shape, array.dtype, known=recipe, held=Constant.of(array))


def _quantize_weights(
    layer: Convolution,
    w: np.ndarray,
    bias: np.ndarray | np.float32,
    record: LayerRecord,
    x: Encoding,
    result: Encoding | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stored weights, their scale for each filter, and the stored bias."""
    (*window, channels, filters), groups = w.shape, layer.geometry.groups
    shares = np.broadcast_to(np.float32(x.shares), groups * channels).reshape(groups, channels).T
    grouped = np.multiply(w.reshape(*window, channels, groups, -1), shares[..., None], order="C")
    step = parameters(x.quantization)[0]
    scales = _scales(np.abs(grouped).reshape(-1, filters), np.abs(bias) / step)
    grouped /= scales.reshape(groups, -1)
    adjacent = layer.geometry.dilation == layer.geometry.input_dilation == (1, 1)
    stored = np.clip(_diffuse(grouped) if adjacent else np.rint(grouped), -127, 127)

    # Rounding shifts each filter's mean response, and the bias takes that back.
    means = np.reshape(record.input_means, (-1, channels, groups)) / (shares * step)
    errors = (stored - grouped).reshape(-1, groups, filters // groups)
    shift = np.einsum("dg,dgf->gf", means.reshape(-1, groups).astype(np.float32), errors)
    sums = np.rint(bias / (np.float64(step) * scales) - shift.ravel()).astype(np.int32)
    return stored.astype(np.int8).reshape(w.shape), scales / (result.shares if result else 1), sums


def _scales(magnitudes: np.ndarray, bias_steps: np.ndarray) -> np.ndarray:
    """Each filter's scale. Even a dead filter's keeps its bias in int32, and is not subnormal."""
    fitting = magnitudes.max(0) / 127
    summable = (255 * magnitudes.sum(0) + bias_steps) / 2**30
    floor = max(fitting.max() / 2**24, 1e-20)
    return np.asarray(np.maximum(np.maximum(fitting, summable), floor), np.float32)


def _diffuse(w: np.ndarray) -> np.ndarray:
    """Rounds each tap with its neighbour's error. Nearby pixels are alike, so errors cancel."""
    stored, carried = np.empty_like(w), np.zeros_like(w[0, 0])
    for row in range(w.shape[0]):
        for column in range(w.shape[1])[:: -1 if row % 2 else 1]:
            carried += w[row, column]
            carried -= np.rint(carried, out=stored[row, column])
    return stored


@functools.partial(jax.jit, static_argnums=0)
def _apply(function: Activation, x: jax.Array) -> jax.Array:
    return function(x)


def _table_input(function: Activation, seen: Range, result: Encoding) -> QuantizationInfo:
    """The quantization of an activation table's input, less the ends where it is flat."""
    points = np.linspace(seen.low, seen.high, 1024, dtype=np.float32)
    scale, zero_point = parameters(result.quantization)
    with jax.core.eval_context():
        values = np.asarray(_apply(function, points))
    changes = np.flatnonzero(np.diff(np.clip(np.rint(values / scale) + zero_point, 0, 255)))
    low, high = points[[changes[0], changes[-1] + 1] if changes.size else [0, -1]].tolist()
    return Encoding.from_bounds(min(low, 0), max(high, 0)).quantization
