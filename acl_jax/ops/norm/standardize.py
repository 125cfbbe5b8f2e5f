"""Layer, RMS, group and instance norm, which are one primitive with different `Statistics`.

It computes `activation(standardized(x + residual) * gamma + beta)`. Its gradient takes the
statistics again, from values that it has to read anyway, so the forward pass saves nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct, materialize
from acl_jax.core.joint import JointDerivative
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.activation import Activation, apply_activation, parse_activation
from acl_jax.ops.conv.convolution import FUSED_ACTIVATIONS
from acl_jax.ops.conv.weights import Weights, parse_weights, with_dtype
from acl_jax.ops.movement.relayout import channels_first, channels_last
from acl_jax.ops.operands import accumulator_dtype, parse_floats
from acl_jax.tensor.arguments import entry_point, integer, integers, is_sequence, one_of, real
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.layout import IMAGE_LAYOUTS, VOLUME_LAYOUTS, require_image
from acl_jax.tensor.statistics import Statistics


@entry_point
def layer_norm(
    x: Any,
    *,
    gamma: Any = None,
    beta: Any = None,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    backend: str | None = None,
) -> jax.Array:
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, over one or several trailing axes.

    `gamma` and `beta` have the shape of those axes. The statistics are float32 for float16 and
    bfloat16 too, and are accurate however large the mean is beside the spread.
    """
    values = parse_floats("x", x).dense()
    statistics = Statistics(_parse_epsilon(epsilon), channel_axes=_count_axes(axis, values))
    return standardize(values, gamma, beta, statistics=statistics, backend=backend)


@entry_point
def rms_norm(
    x: Any,
    *,
    gamma: Any = None,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-6,
    backend: str | None = None,
) -> jax.Array:
    """`x / sqrt(mean(x * x) + epsilon) * gamma`. The rest is as in `layer_norm`."""
    values = parse_floats("x", x).dense()
    statistics = Statistics(_parse_epsilon(epsilon), False, channel_axes=_count_axes(axis, values))
    return standardize(values, gamma, None, statistics=statistics, backend=backend)


@entry_point
def group_norm(
    x: Any,
    groups: int,
    *,
    gamma: Any = None,
    beta: Any = None,
    epsilon: float = 1e-5,
    activation: str | Activation | None = None,
    layout: str = "NHWC",
    backend: str | None = None,
) -> jax.Array:
    """`layer_norm` of each of `groups` runs of an image's channels, over all of its pixels.

    `gamma` and `beta` have one value for each channel, and the activation comes last. For volumes,
    `layout` is `"NDHWC"` or `"NCDHW"`.
    """
    count = integer("groups", groups, 1)
    return _over_pixels(x, count, gamma, beta, epsilon, activation, layout, backend)


@entry_point
def instance_norm(
    x: Any,
    *,
    gamma: Any = None,
    beta: Any = None,
    epsilon: float = 1e-5,
    activation: str | Activation | None = None,
    layout: str = "NHWC",
    backend: str | None = None,
) -> jax.Array:
    """`group_norm` with a group for each channel."""
    return _over_pixels(x, None, gamma, beta, epsilon, activation, layout, backend)


def _over_pixels(
    x: object,
    groups: int | None,
    gamma: object,
    beta: object,
    epsilon: float,
    activation: str | Activation | None,
    layout: str,
    backend: str | None,
) -> jax.Array:
    values = parse_floats("x", x).dense()
    layout = one_of("layout", layout, (*IMAGE_LAYOUTS, *VOLUME_LAYOUTS))
    require_image(values.shape, layout)
    images = channels_last(values, layout, backend)
    statistics = Statistics(
        _parse_epsilon(epsilon), pixel_axes=len(layout) - 2, groups=groups or images.shape[-1] or 1
    )
    options: dict[str, Any] = {"activation": parse_activation(activation), "backend": backend}
    result = standardize(images, gamma, beta, statistics=statistics, **options)
    return channels_first(result, layout, backend)


def _parse_epsilon(epsilon: object) -> float:
    if (number := real("epsilon", epsilon)) < 0:
        raise ValidationError(f"epsilon must not be negative, got {epsilon}")
    return number


def _count_axes(axis: object, x: jax.Array) -> int:
    axes = integers("axis", axis) if is_sequence(axis) else (integer("axis", axis),)
    from_end = sorted(each - x.ndim if each >= 0 else each for each in axes)
    if not 0 < len(axes) <= x.ndim or from_end != list(range(-len(axes), 0)):
        raise ValidationError(
            f"axis must name the last axis of x, or its last few; got {axis} for shape {x.shape}"
        )
    return len(axes)


def standardize(
    x: jax.Array,
    gamma: object,
    beta: object,
    residual: jax.Array | None = None,
    *,
    statistics: Statistics,
    activation: Activation | None = None,
    backend: str | Choice | None,
) -> jax.Array:
    """The general form, with any activation."""
    is_fused = activation is None or activation.name in FUSED_ACTIVATIONS
    vectors = (
        None
        if given is None
        else with_dtype(parse_weights(name, given), accumulator_dtype(x.dtype))
        for name, given in (("gamma", gamma), ("beta", beta))
    )
    result: jax.Array = _standardize.bind(
        x,
        *vectors,
        residual,
        backend=backend,
        statistics=statistics,
        activation=activation if is_fused else None,
    )
    return result if is_fused else apply_activation(result, activation)


def standardize_gradients(
    x: jax.Array,
    gamma: Weights | None,
    cotangent: jax.Array,
    wanted: tuple[int, ...],
    statistics: Statistics,
    backend: Choice,
) -> list[jax.Array]:
    """The gradients of `standardize` in `x`, `gamma` and `beta`, which are numbered from 0."""
    beta = jnp.zeros(x.shape[-statistics.channel_axes :], x.dtype) if 2 in wanted else None
    operands = x, gamma, beta, cotangent
    return _derivative.gradients(operands, wanted, backend, statistics=statistics)


def _shape(
    x: Shaped, gamma: Shaped | None, beta: Shaped | None, *_: object, **options: Any
) -> Struct:
    statistics: Statistics = options["statistics"]
    channels = x.shape[-statistics.channel_axes :]
    if channels[0] % statistics.groups:
        raise ValidationError(
            f"x has {channels[0]} channels, which groups={statistics.groups} does not divide"
        )
    for name, vector in ("gamma", gamma), ("beta", beta):
        if vector is not None and vector.shape != channels:
            raise ValidationError(f"{name} must have shape {channels}, got {vector.shape}")
    return Struct(x.shape, x.dtype)


def _definition(
    x: jax.Array,
    gamma: jax.Array | None,
    beta: jax.Array | None,
    residual: jax.Array | None = None,
    *,
    statistics: Statistics,
    activation: Activation | None = None,
) -> jax.Array:
    total = (x if residual is None else x + residual).astype(accumulator_dtype(x.dtype))
    values = total.reshape(*x.shape[: x.ndim - statistics.rank], *statistics.extents(x.shape)[1:])
    if statistics.centres:
        # The second mean is what rounding lost from the first.
        values -= lax.stop_gradient(values.mean((-3, -1), keepdims=True))
        values -= values.mean((-3, -1), keepdims=True)
    variance = jnp.square(values).mean((-3, -1), keepdims=True)
    result = (values * lax.rsqrt(variance + statistics.epsilon)).reshape(x.shape)
    for combine, vector in (jnp.multiply, gamma), (jnp.add, beta):
        if vector is not None:
            result = combine(result, jnp.expand_dims(vector, range(x.ndim - vector.ndim)))
    return apply_activation(result, activation).astype(x.dtype)


def _jvp(
    operands: Sequence[Any],
    tangents: Sequence[Any],
    backend: Choice,
    *,
    statistics: Statistics,
    activation: Activation | None,
) -> tuple[jax.Array, jax.Array | None]:
    (x, *vectors, residual), (dx, *changes, dresidual) = operands, tangents
    if residual is not None:
        x = x + residual
    if dresidual is not None:
        dx = dresidual if dx is None else dx + dresidual
    result = _standardize.bind(
        x, *vectors, None, backend=backend, statistics=statistics, activation=None
    )
    given = [x, *map(materialize, vectors)]
    change = _derivative.tangent(given, (), [dx, *changes], backend, statistics=statistics)
    return jax.jvp(activation, (result,), (change,)) if activation else (result, change)


def _rank(options: Mapping[str, Any]) -> int:
    return int(options["statistics"].rank)


_standardize = Operator("standardize", _shape, _definition, Batch("*,,,*->*", _rank), jvp=_jvp)
_derivative = JointDerivative("standardize", _shape, _definition, Batch("*,,->*", _rank))
