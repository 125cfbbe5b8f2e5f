"""The layers with weights. Each rewrites its arguments as the one general convolution."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.backend import with_precision
from acl_jax.core.geometry import Geometry
from acl_jax.core.invocation import Constant
from acl_jax.errors import ValidationError
from acl_jax.ops.activation import Activation
from acl_jax.ops.conv.convolution import allows_winograd, convolve
from acl_jax.ops.conv.designed import is_designed
from acl_jax.ops.conv.hwio import as_hwio, is_quantized
from acl_jax.ops.conv.weights import Prepared
from acl_jax.ops.movement.relayout import relayout
from acl_jax.ops.operands import parse_floats, parse_out, wrap_result, write_out
from acl_jax.ops.quantized.convolution import convolve_quantized, require_per_tensor
from acl_jax.ops.quantized.quantize import output_quantization
from acl_jax.ops.sliding import parse_geometry, parse_transposed_geometry
from acl_jax.tensor.layout import hwc, parse_layout, require_image
from acl_jax.tensor.quantization import QuantizationInfo
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Parts, SubTensor, Tensor, unpack


@tensor_operator
def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    groups: int = 1,
    activation: str | Activation | None = None,
    residual: Any = None,
    layout: str = "NHWC",
    winograd: bool | None = None,
    out_quantization: QuantizationInfo | None = None,
    out: SubTensor | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> Any:
    """`activation(conv(x, w) + bias + residual)`, where `w` is `[kh, kw, C / groups, filters]`.

    Weights that are known while tracing are packed once. A 3x3 window may run as Winograd's
    algorithm, which rounds differently; `winograd=False` or `ACL_JAX_WINOGRAD=0` rules that out.
    With `out`, the result is written into that view and its parent is returned.

    `precision` permits products in `"bfloat16"` or `"bfloat16_3x"`, where the CPU is faster so.
    Sums stay float32. By default it is that of the operands, or of an enclosing `accelerate`.

    `x` and `w` may both be `QTensor`s of int8 or uint8, and `w` may have a scale for each filter.
    `bias` is then int32, in units of `x.scale * w.scale`. The result is a `QTensor` in
    `out_quantization`, bit for bit what ACL gives, or float32 without it. As in ACL, an activation
    that does more than clip is applied to the quantized result. ACL fuses no residual; with one,
    the result is computed in float32 and rounded once.
    """
    source, layout = _parse_image(x, layout)
    weights, hwio = as_hwio("conv2d", w, groups)
    size = hwc(source.shape, layout)[:2]
    geometry = parse_geometry(size, hwio.shape[:2], stride, padding, dilation, groups)
    options = {
        "geometry": geometry,
        "activation": activation,
        "winograd": winograd,
        "backend": with_precision(backend, precision),
    }
    return _convolve_in_layout(
        source, weights, bias, residual, layout, out_quantization, out, **options
    )


@tensor_operator
def depthwise_conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    activation: str | Activation | None = None,
    residual: Any = None,
    layout: str = "NHWC",
    out_quantization: QuantizationInfo | None = None,
    out: SubTensor | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> Any:
    """Convolves each channel alone. Filter `c * multiplier + m` of `w` reads channel `c`.

    `w` is `[kh, kw, C * multiplier]` or `[kh, kw, 1, C * multiplier]`. `QTensor`s are as in
    `conv2d`.
    """
    source, layout = _parse_image(x, layout)
    weights, hwio = as_hwio("depthwise_conv2d", w, 1)
    channels = hwc(source.shape, layout)[2]
    if channels == 0 or hwio.shape[3] % channels:
        raise ValidationError(
            f"w has {hwio.shape[3]} filters, which is no multiple of the {channels} channels of x"
        )
    size = hwc(source.shape, layout)[:2]
    geometry = parse_geometry(size, hwio.shape[:2], stride, padding, dilation, channels)
    options = {
        "geometry": geometry,
        "activation": activation,
        "backend": with_precision(backend, precision),
    }
    return _convolve_in_layout(
        source, weights, bias, residual, layout, out_quantization, out, **options
    )


@tensor_operator
def conv2d_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = "VALID",
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | Activation | None = None,
    layout: str = "NHWC",
    winograd: bool | None = None,
    out_quantization: QuantizationInfo | None = None,
    out: SubTensor | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> Any:
    """PyTorch's transposed convolution, where `w` is `[kh, kw, C, filters / groups]`.

    Each axis grows to `(n - 1) * stride + (k - 1) * dilation + 1`, less `padding` and plus
    `output_padding` at the end. `"SAME"` gives `n * stride`, as in TensorFlow. `QTensor`s
    are as in `conv2d`.
    """
    source, layout = _parse_image(x, layout)
    weights, hwio = as_hwio("conv2d_transpose", w, groups)
    size, window = hwc(source.shape, layout)[:2], hwio.shape[:2]
    geometry = parse_transposed_geometry(
        size, window, stride, padding, output_padding, dilation, groups
    )
    options = {
        "geometry": geometry,
        "activation": activation,
        "winograd": winograd,
        "backend": with_precision(backend, precision),
    }
    return _convolve_in_layout(
        source, weights, bias, None, layout, out_quantization, out, **options
    )


@tensor_operator
def fully_connected(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | Activation | None = None,
    out_quantization: QuantizationInfo | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> Any:
    """`activation(x @ w + bias)`, where `x` is `[..., inputs]` and `w` is `[inputs, outputs]`.

    `QTensor`s are as in `conv2d`.
    """
    values = _parse_input(x)
    weights, hwio = as_hwio("fully_connected", w, 1)
    if values.shape[-1:] != hwio.shape[2:3]:
        raise ValidationError(
            f"w takes {hwio.shape[2]} inputs, but x has shape {values.shape}; "
            "flatten an image into its last axis first"
        )
    pixels = Parts(jnp.expand_dims(values.dense(), (-3, -2)), None, values.quantization)
    options = {
        "geometry": Geometry(),
        "activation": activation,
        "backend": with_precision(backend, precision),
    }
    result = _convolve(pixels, weights, bias, None, out_quantization, None, **options)
    return jax.tree.map(lambda array: array.squeeze((-3, -2)), result)


def _parse_input(x: object) -> Parts:
    source = unpack("x", x)
    if source.quantization is None:
        return parse_floats("x", source)
    require_per_tensor("x", source.quantization)
    return source


def _parse_image(x: object, layout: str) -> tuple[Parts, str]:
    source, layout = _parse_input(x), parse_layout(layout)
    require_image(source.shape, layout)
    return source, layout


def _convolve(
    x: Parts,
    w: object,
    bias: object,
    residual: object,
    quantization: QuantizationInfo | None,
    out: SubTensor | None,
    **options: Any,
) -> Tensor:
    """Runs the float or the 8-bit convolution, whichever the operands call for."""
    if x.quantization is None and not is_quantized(w):
        output_quantization(x, quantization)
        winograd = allows_winograd(options.pop("winograd", None)) and not needs_plain_sums(w)
        return convolve(x, w, bias, residual, out=out, winograd=winograd, **options)
    allows_winograd(options.pop("winograd", None))  # checked, but has no effect on integers
    return convolve_quantized(
        x, w, bias, residual, out_quantization=quantization, out=out, **options
    )


def needs_plain_sums(w: object) -> bool:
    """Whether they are known to be designed 3x3 filters, which Winograd would not keep exact."""
    if isinstance(w, Prepared):
        return w.is_exact
    if not isinstance(w, Constant) or w.shape[-4:-2] != (3, 3) or w.shape[-2] == 1:
        return False
    return is_designed(np.asarray(w.load()))


def _convolve_in_layout(
    x: Parts,
    w: object,
    bias: object,
    residual: object,
    layout: str,
    quantization: QuantizationInfo | None,
    out: SubTensor | None,
    **options: Any,
) -> Tensor:
    """Convolves in either layout. The primitive is NHWC, so NCHW is transposed there and back."""
    if layout == "NHWC":
        return _convolve(x, w, bias, residual, quantization, out, **options)
    backend = options["backend"]
    addend = None if residual is None else _to_nhwc(unpack("residual", residual), backend)
    result = _convolve(_to_nhwc(x, backend), w, bias, addend, quantization, None, **options)
    values, target = unpack("result", result).array, parse_out(out, quantization)
    return wrap_result(write_out(relayout(values, "NCHW", backend), target), quantization, target)


def _to_nhwc(x: Parts, backend: str | None) -> Parts:
    values = x.dense().reshape((1,) * (3 - len(x.shape)) + x.shape)
    return Parts(relayout(values, "NHWC", backend), None, x.quantization)
