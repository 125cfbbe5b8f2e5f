"""`activation`, `add`, `softmax` and `batch_norm`: mostly plain `lax`, which XLA fuses.

Softmax has a kernel, and so has the activation of an 8-bit tensor, which looks it up in a table.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.backend import choose
from acl_jax.errors import ValidationError
from acl_jax.ops.activation import Activation, apply_activation, parse_activation
from acl_jax.ops.norm.softmax import softmax_along, softmax_in_lax
from acl_jax.ops.operands import accumulator_dtype, parse_floats
from acl_jax.ops.quantized.activation import activate_quantized
from acl_jax.ops.quantized.quantize import output_quantization, quantize_values
from acl_jax.ops.rounding import multiply_unfused
from acl_jax.regions.plain import plain_lax
from acl_jax.tensor.arguments import entry_point, flag, integer, real
from acl_jax.tensor.layout import channel_axis, parse_layout
from acl_jax.tensor.quantization import QTensor, QuantizationInfo, fit_to_shape, parameters
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Parts, Tensor, unpack


@tensor_operator
@plain_lax
def activation(
    x: Any,
    activation: str | Activation,
    *,
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Any:
    """Applies an activation function, given by name or as an `Activation`.

    A `QTensor` gives a `QTensor` in `out_quantization`, or float32 without it.
    """
    choice, source, function = choose(backend), unpack("x", x), parse_activation(activation)
    target = _result_quantization(source, out_quantization, source.shape)
    if source.quantization and target:
        stored = activate_quantized(source.dense(), function, source.quantization, target, choice)
        return QTensor(stored, target)
    values = _real_values("x", source)
    return apply_activation(values.astype(accumulator_dtype(values.dtype)), function).astype(
        values.dtype
    )


@tensor_operator
@plain_lax
def add(
    a: Any,
    b: Any,
    *,
    activation: str | Activation | None = None,
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Any:
    """`activation(a + b)`, with NumPy's broadcasting.

    Two `QTensor`s, each with its own quantization, are added in float32. The sum is rounded once
    to `out_quantization`, if that is given.
    """
    first, second = unpack("a", a), unpack("b", b)
    if (first.quantization is None) != (second.quantization is None):
        raise ValidationError("a and b must both be QTensors or both be floats; quantize the other")
    try:
        shape = jnp.broadcast_shapes(first.shape, second.shape)
    except ValueError:
        raise ValidationError(
            f"shapes {first.shape} and {second.shape} do not broadcast together"
        ) from None
    total = apply_activation(
        _real_values("a", first) + _real_values("b", second), parse_activation(activation)
    )
    return _quantize_result(total, _result_quantization(first, out_quantization, shape))


@tensor_operator
@plain_lax
def softmax(
    x: Any,
    axis: int = -1,
    *,
    beta: float = 1.0,
    log: bool = False,
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Any:
    """`exp(beta * x)`, scaled to sum to one along `axis`, or the logarithm of that.

    A `QTensor` gives a `QTensor` in `out_quantization`, or float32 without it. ACL's choice is a
    scale of 1 / 256 with the dtype's lowest value as zero point, and (1 / 16, 127) for int8 logs.
    """
    source = unpack("x", x)
    values = _real_values("x", source)
    if not -values.ndim <= integer("axis", axis) < values.ndim:
        raise ValidationError(f"axis {axis} is outside x, whose shape is {values.shape}")
    options: dict[str, Any] = {"beta": real("beta", beta), "log": flag("log", log)}
    if values.dtype.name in ("float32", "float16", "bfloat16"):
        result = softmax_along(values, axis, backend=backend, **options)
    else:
        result = softmax_in_lax(values, axis=axis, **options)
    return _quantize_result(result, _result_quantization(source, out_quantization, source.shape))


@entry_point
@plain_lax
def batch_norm(
    x: Any,
    mean: Any,
    var: Any,
    *,
    beta: Any = None,
    gamma: Any = None,
    epsilon: float = 1e-3,
    activation: str | Activation | None = None,
    layout: str = "NHWC",
    backend: str | None = None,
) -> jax.Array:
    """`activation(gamma * (x - mean) / sqrt(var + epsilon) + beta)` along the channels."""
    values, axis = parse_floats("x", x).dense(), channel_axis(parse_layout(layout))
    if values.ndim < -axis:
        raise ValidationError(f"x of shape {values.shape} has no channel axis in {layout}")
    if real("epsilon", epsilon) < 0:
        raise ValidationError(f"epsilon must not be negative, got {epsilon}")
    wide = accumulator_dtype(values.dtype)

    def per_channel(name: str, given: object) -> jax.Array:
        vector = parse_floats(name, given).dense()
        if vector.shape != (values.shape[axis],):
            raise ValidationError(
                f"{name} must have shape ({values.shape[axis]},), one value for each channel "
                f"of x; got {vector.shape}"
            )
        return vector.astype(wide).reshape(vector.shape + (1,) * (-axis - 1))

    scale = jax.lax.rsqrt(per_channel("var", var) + epsilon)
    scale = scale if gamma is None else scale * per_channel("gamma", gamma)
    normal = (values.astype(wide) - per_channel("mean", mean)) * scale
    normal = normal if beta is None else normal + per_channel("beta", beta)
    return apply_activation(normal, parse_activation(activation)).astype(values.dtype)


def _real_values(name: str, x: Parts) -> jax.Array:
    """The floats in `x`, or those that a `QTensor` stands for."""
    if x.quantization is None:
        return parse_floats(name, x).dense()
    scale, zero_point = parameters(x.quantization)
    steps = x.dense().astype(jnp.float32) - jnp.broadcast_to(np.float32(zero_point), x.shape)
    return multiply_unfused(steps, scale)


def _result_quantization(
    x: Parts, requested: object, shape: tuple[int, ...]
) -> QuantizationInfo | None:
    target = None if requested is None else output_quantization(x, requested)
    return target and fit_to_shape(target, shape)


def _quantize_result(values: jax.Array, target: QuantizationInfo | None) -> Tensor:
    return QTensor(quantize_values(values, target), target) if target else values
