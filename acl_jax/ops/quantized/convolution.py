"""The 8-bit convolution primitive, which is NHWC, and the general form that layers are built on."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.geometry import Geometry
from acl_jax.core.invocation import Constant, Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops import compaction
from acl_jax.ops.activation import Activation, apply_activation, parse_activation
from acl_jax.ops.conv.convolution import as_depthwise, broadcast_residual, convolution_shape
from acl_jax.ops.conv.weights import Prepared, Weights, parse_quantized_weights
from acl_jax.ops.operands import parse_floats, parse_int32, parse_out, wrap_result, write_out
from acl_jax.ops.quantized.activation import activate_quantized
from acl_jax.ops.quantized.quantize import quantize_values
from acl_jax.ops.quantized.requantize import apply_stage
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.output_stage import OutputStage, only_zero_point
from acl_jax.tensor.quantization import QuantizationInfo, require_quantization
from acl_jax.tensor.view import Parts, SubTensor, Tensor, unpack

BYTES = ("int8", "uint8")


def convolve_quantized(
    x: object,
    w: object,
    bias: object = None,
    residual: object = None,
    *,
    geometry: Geometry,
    activation: str | Activation | None = None,
    out_quantization: QuantizationInfo | None = None,
    single_rounding: bool = False,
    out: SubTensor | None = None,
    backend: str | Choice | None,
) -> Tensor:
    """`activation(conv(x, w) + bias + residual)` on 8-bit NHWC tensors, summed exactly in int32.

    x: a `QTensor` or a view of one, int8 or uint8, with one scale and any zero point. uint8 is
        the faster on x86, which multiplies unsigned by signed bytes, and int8 on Arm.
    w: an HWIO `QTensor`, int8 or uint8, with one scale or one per filter (`axis=-1`). Its values
        are packed once if they are a NumPy array, a concrete JAX array or a `Constant`, as in
        `QTensor(Constant.of(array), QuantizationInfo(scales, 0, jnp.int8, axis=-1))`. Zero
        points of 0 are the fastest. A fully connected layer is a 1x1 window, and a depthwise
        one has `geometry.groups` equal to the channels.
    bias: int32 of shape `(filters,)`, in units of `x.scale * w.scale`: an array or a `Constant`.
        Sums wrap, so give a dead filter a scale large enough to keep its bias below 2**30.
    residual: broadcasts to the result. An 8-bit `QTensor` with one scale and zero point of its
        own is fused. Floats are added by XLA, after a float32 result.
    activation: relu, bounded_relu and lu_bounded_relu are fused. Under ACL's rounding any other
        is a second pass over the quantized result, as in ACL; otherwise XLA applies it to a
        float32 result. It is faster to give the layer the quantization of the values before
        the activation, and then call `acl.activation`, which is a table.
    out_quantization: int8 or uint8 with one scale, for a `QTensor`; None for a float32 array.
    single_rounding: scale the sums in float32 and round once, to even. This is faster and
        closer than ACL's two fixed-point roundings, which are the default. A residual implies
        it, since ACL fuses none. Either way every back end gives the same bits.
    out: a view to write into. Its parent is returned.
    """
    source = unpack("x", x)
    given = require_per_tensor("x", source.quantization)
    packed, packing = (w.packed, w.packing) if isinstance(w, Prepared) else (None, None)
    weights = parse_quantized_weights("w", w.weights if isinstance(w, Prepared) else w)
    if out_quantization is not None:
        require_per_tensor(
            "out_quantization", require_quantization("out_quantization", out_quantization)
        )
    target, function = parse_out(out, out_quantization), parse_activation(activation)
    biases = None if bias is None else _parse_bias(bias, given, weights.quantization)
    shape = convolution_shape(source, weights, biases, None, geometry=geometry).shape

    addend = None if residual is None else unpack("residual", residual)
    float_residual = (
        None if addend is None or addend.quantization else parse_floats("residual", addend).dense()
    )
    if float_residual is not None:
        addend, float_residual = None, broadcast_residual(float_residual.astype(np.float32), shape)
        convolution_shape(source, weights, None, float_residual, geometry=geometry)
    is_fused = float_residual is None and (function is None or function.bounds is not None)
    rounds_once = single_rounding or residual is not None
    stored = out_quantization if is_fused or not rounds_once else None
    stage = OutputStage.between(
        given,
        weights.quantization,
        require_per_tensor("residual", addend.quantization) if addend else None,
        stored,
        (is_fused and function and function.bounds) or (-np.inf, np.inf),
        rounds_once,
    )
    values = sum_products(
        source,
        weights.values,
        biases,
        broadcast_residual(addend.dense(), shape) if addend else None,
        packed,
        zero_points=(only_zero_point(given), weights.quantization.zero_point),
        geometry=geometry,
        stage=stage,
        packing=packing,
        out=target if is_fused else None,
        backend=backend,
    )
    if is_fused:
        return wrap_result(values, out_quantization, target)
    if stored:
        values = activate_quantized(values, function, stored, stored, backend)
    else:
        values = apply_activation(
            values if float_residual is None else values + float_residual, function
        )
        values = quantize_values(values, out_quantization) if out_quantization else values
    return wrap_result(write_out(values, target), out_quantization, target)


def sum_products(
    x: Parts,
    w: Weights,
    bias: Weights | None = None,
    residual: jax.Array | None = None,
    packed: jax.Array | None = None,
    *,
    zero_points: tuple[int, int | tuple[int, ...]],
    geometry: Geometry,
    stage: OutputStage,
    packing: Hashable = None,
    out: Parts | None = None,
    backend: str | Choice | None,
) -> jax.Array:
    """Binds the primitive to stored integers. The zero points are those of `x` and of `w`."""
    _require_room_in_int32(x.dtype, w, *zero_points)
    if depthwise := as_depthwise(x, w, geometry):
        (x, geometry), packed, packing = depthwise, None, None
    result: jax.Array = _convolution.bind(
        x,
        w,
        bias,
        residual,
        packed,
        backend=backend,
        out=out,
        zero_points=zero_points,
        geometry=geometry,
        stage=stage,
        packing=packing,
    )
    return result


def require_per_tensor(name: str, quantization: QuantizationInfo | None) -> QuantizationInfo:
    if quantization is None:
        raise ValidationError(f"{name} must be a QTensor, since w is one; acl.quantize makes it")
    if quantization.dtype.name not in BYTES or quantization.axis is not None:
        raise ValidationError(
            f"{name} must be quantized to int8 or uint8 with one scale, got {quantization}"
        )
    return quantization


def _parse_bias(bias: object, x: QuantizationInfo, w: QuantizationInfo) -> Weights:
    if isinstance(bias, Constant) and bias.dtype == np.int32:
        return bias
    if (own := getattr(bias, "quantization", None)) is not None:
        scales, unit = np.ravel(own.scale), np.multiply(x.scale, np.ravel(w.scale))
        fits = 1 in (scales.size, unit.size) or scales.size == unit.size
        if own.zero_point != 0 or not fits or not np.allclose(scales, unit, 1e-5, 0):
            raise ValidationError(
                f"bias must have zero point 0 and the scale of x times that of w, got {own}"
            )
    values = parse_int32("bias", bias)
    return Constant.of(values) if isinstance(values, np.ndarray) else values


def _require_room_in_int32(
    x: np.dtype, w: Weights, x_zero: int, w_zero: int | tuple[int, ...]
) -> None:
    """Refuses a layer whose sums could overflow. Known weights give a tighter bound."""

    def reach(dtype: np.dtype, zero: int | tuple[int, ...]) -> int:
        limits = np.iinfo(dtype)
        return int(np.abs(np.subtract.outer((limits.min, limits.max), zero)).max(initial=0))

    depth = w.shape[0] * w.shape[1] * w.shape[2]
    if jax.export.is_symbolic_dim(depth):
        return
    room = np.iinfo(np.int32).max // reach(x, x_zero)
    largest = depth * reach(w.dtype, w_zero)
    if largest > room and isinstance(w, Constant):
        centred = np.asarray(w.load(), np.int16) - np.asarray(w_zero, np.int16)
        largest = np.abs(centred).sum((0, 1, 2), np.int64).max(initial=0)
    if largest > room:
        raise ValidationError(
            f"a sum of {depth} products could overflow int32; with these zero points at most "
            f"{room // reach(w.dtype, w_zero)} are safe. Split the sum"
        )


def _shape(
    x: Shaped,
    w: Shaped,
    bias: Shaped | None,
    residual: Shaped | None,
    *_: object,
    stage: OutputStage,
    **options: Any,
) -> Struct:
    return Struct(convolution_shape(x, w, bias, residual, **options).shape, stage.dtype)


def _definition(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    packed: jax.Array | None,
    *,
    zero_points: tuple[int, int | tuple[int, ...]],
    geometry: Geometry,
    stage: OutputStage,
    packing: Hashable,
) -> jax.Array:
    shape = convolution_shape(x, w, None, None, geometry=geometry).shape
    sums = jnp.zeros(shape, jnp.int32) if bias is None else jnp.broadcast_to(bias, shape)
    if 0 not in x.shape and 0 not in w.shape:
        x, w = (
            values.astype(jnp.int32) - jnp.broadcast_to(np.asarray(zero, np.int32), values.shape)
            for values, zero in zip((x, w), zero_points, strict=True)
        )
        x, geometry = compaction.compact_convolution(x, w.shape[:2], geometry)
        sums = _add_taps(sums, x, w, geometry)
    return apply_stage(stage, sums, residual)


def _add_taps(sums: jax.Array, x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    """A matrix product for each tap, because XLA has no int32 convolution on a GPU."""
    margins = [
        (*sides, gap - 1)
        for sides, gap in zip(geometry.padding, geometry.input_dilation, strict=True)
    ]
    padded = lax.pad(x, jnp.int32(0), [*[(0, 0, 0)] * (x.ndim - 3), *margins, (0, 0, 0)])
    height, width, channels, filters = w.shape
    grouped = w.reshape(height * width, channels, geometry.groups, filters // geometry.groups)

    def add_tap(tap: int, total: jax.Array) -> jax.Array:
        pixels = padded
        for i, position in enumerate(divmod(tap, width)):
            axis, stride = x.ndim - 3 + i, geometry.stride[i]
            reach = (sums.shape[axis] - 1) * stride + 1
            pixels = lax.dynamic_slice_in_dim(pixels, position * geometry.dilation[i], reach, axis)
            pixels = lax.slice_in_dim(pixels, 0, reach, stride, axis)
        pixels = pixels.reshape(*pixels.shape[:-1], geometry.groups, channels)
        return total + jnp.einsum("...gc,cgf->...gf", pixels, grouped[tap]).reshape(sums.shape)

    return (
        add_tap(0, sums) if height * width == 1 else lax.fori_loop(0, len(grouped), add_tap, sums)
    )


_convolution = Operator("quantized_conv2d", _shape, _definition, Batch("*,,,*,->*"))
