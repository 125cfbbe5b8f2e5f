"""The thin layers. On floats they are plain `lax`, which XLA fuses well."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from acl_jax.core.backend import choose
from acl_jax.errors import ValidationError
from acl_jax.ops.activation import Activation, activated, parse_activation
from acl_jax.ops.operands import accumulator, floats
from acl_jax.tensor.arguments import entry_point, integer, real
from acl_jax.tensor.layout import channel_axis, parse_layout


@entry_point
def activation(x: Any, activation: str | Activation, *, backend: str | None = None) -> jax.Array:
    """Applies an activation function, given by name or as an `Activation`."""
    choose(backend)
    values = floats("x", x).dense()
    wide = values.astype(accumulator(values.dtype))
    return activated(wide, parse_activation(activation)).astype(values.dtype)


@entry_point
def add(
    a: Any, b: Any, *, activation: str | Activation | None = None, backend: str | None = None
) -> jax.Array:
    """`activation(a + b)`, with NumPy's broadcasting."""
    choose(backend)
    first, second = floats("a", a).dense(), floats("b", b).dense()
    try:
        jnp.broadcast_shapes(first.shape, second.shape)
    except ValueError:
        raise ValidationError(
            f"shapes {first.shape} and {second.shape} do not broadcast together"
        ) from None
    return activated(first + second, parse_activation(activation))


@entry_point
def softmax(
    x: Any, axis: int = -1, *, beta: float = 1.0, log: bool = False, backend: str | None = None
) -> jax.Array:
    """`exp(beta * x)`, scaled to sum to one along `axis`, or the logarithm of that."""
    choose(backend)
    values = floats("x", x).dense()
    if not -values.ndim <= integer("axis", axis) < values.ndim:
        raise ValidationError(f"axis {axis} is outside x, whose shape is {values.shape}")
    scaled = real("beta", beta) * values.astype(accumulator(values.dtype))
    return (jax.nn.log_softmax if log else jax.nn.softmax)(scaled, axis).astype(values.dtype)


@entry_point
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
    choose(backend)
    values, axis = floats("x", x).dense(), channel_axis(parse_layout(layout))
    if values.ndim < -axis:
        raise ValidationError(f"x of shape {values.shape} has no channel axis in {layout}")
    if real("epsilon", epsilon) < 0:
        raise ValidationError(f"epsilon must not be negative, got {epsilon}")
    wide = accumulator(values.dtype)

    def per_channel(name: str, given: Any) -> jax.Array:
        vector = floats(name, given).dense()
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
    return activated(normal, parse_activation(activation)).astype(values.dtype)
