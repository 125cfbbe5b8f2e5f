"""The channels-last convolution primitives, and the general forms that layers are built on."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.geometry import Geometry
from acl_jax.core.invocation import Invocation, Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops import compaction
from acl_jax.ops.activation import (
    Activation,
    apply_activation,
    parse_activation,
    zero_where_clamped,
)
from acl_jax.ops.conv.weights import Prepared, parse_weights, with_dtype
from acl_jax.ops.operands import accumulator_dtype, parse_floats, parse_out, write_out
from acl_jax.ops.sliding import require_window_fits
from acl_jax.tensor.arguments import environment_flag, flag
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.view import Parts, SubTensor

# The activations that a kernel's epilogue applies. XLA applies any other to the kernel's result.
FUSED_ACTIVATIONS = (
    *("relu", "bounded_relu", "lu_bounded_relu", "leaky_relu"),
    *("hard_swish", "swish", "logistic", "gelu", "gelu_tanh"),
)
WINDOW_AXES = ("kd", "kh", "kw")


def allows_winograd(keyword: bool | None) -> bool:
    """Whether Winograd's algorithm may run: the `winograd=` keyword, or else the environment."""
    if keyword is None:
        return environment_flag("ACL_JAX_WINOGRAD", True)
    return flag("winograd", keyword)


def convolve(
    x: object,
    w: object,
    bias: object = None,
    residual: object = None,
    *,
    geometry: Geometry,
    activation: str | Activation | None = None,
    out: SubTensor | None = None,
    winograd: bool | None = None,
    backend: str | Choice | None,
) -> jax.Array:
    """`activation(conv(x, w) + bias + residual)` for NHWC `x` and HWIO `w`, or `out`'s parent.

    With a `geometry` of three axes, they are NDHWC and DHWIO.
    """
    source, target = parse_floats("x", x), parse_out(out, None)
    packed, packing = (w.packed, w.packing) if isinstance(w, Prepared) else (None, None)
    weights = parse_weights("w", w.weights if isinstance(w, Prepared) else w)
    dtype = jnp.promote_types(source.dtype, weights.dtype)
    if source.dtype != dtype:
        source = Parts(source.dense().astype(dtype))
    biases = None if bias is None else with_dtype(parse_weights("bias", bias), dtype)
    addend = None if residual is None else parse_floats("residual", residual).dense().astype(dtype)

    shape = convolution_shape(source, weights, biases, None, geometry=geometry).shape
    if addend is not None:
        addend = broadcast_residual(addend, shape)
    if depthwise := as_depthwise(source, weights, geometry):
        (source, geometry), packed, packing = depthwise, None, None

    function = parse_activation(activation)
    is_fused = function is None or function.name in FUSED_ACTIVATIONS
    values = _BY_RANK[geometry.rank].bind(
        source,
        with_dtype(weights, dtype),
        biases,
        addend,
        packed,
        backend=backend,
        out=target if is_fused else None,
        geometry=geometry,
        activation=function if is_fused else None,
        winograd=allows_winograd(winograd),
        packing=packing,
    )
    return values if is_fused else write_out(apply_activation(values, function), target)


def weight_gradient(
    x: jax.Array,
    cotangent: jax.Array,
    window: Sequence[int],
    *,
    geometry: Geometry,
    backend: str | Choice | None,
) -> jax.Array:
    """The HWIO gradient of `convolve(x, w)` in `w`, summed over the batch."""
    shape = (*window, x.shape[-1] // geometry.groups, cotangent.shape[-1])
    convolution_shape(x, Struct(shape, x.dtype), None, cotangent, geometry=geometry)
    gradient: jax.Array = (
        _BY_RANK[geometry.rank]
        .adjoints[1]
        .bind(
            x,
            cotangent,
            None,
            None,
            None,
            backend=backend,
            result_shape=shape,
            **_linear_options(geometry, False),
        )
    )
    return gradient


def multiply_by_transpose(x: jax.Array, w: jax.Array, backend: str | Choice | None) -> jax.Array:
    """A dense layer on NHWC `x`, with `w` as `[1, 1, outputs, inputs]`, which is not copied."""
    product: jax.Array = (
        _BY_RANK[2]
        .adjoints[0]
        .bind(
            x,
            w,
            None,
            None,
            None,
            backend=backend,
            result_shape=(*x.shape[:-1], w.shape[2]),
            **_linear_options(Geometry(), False),
        )
    )
    return product


def _linear_options(geometry: Geometry, winograd: bool) -> dict[str, Any]:
    """The options of a bare convolution, which is linear in `x` and in `w`."""
    return {"geometry": geometry, "activation": None, "winograd": winograd, "packing": None}


def as_depthwise(x: Parts, w: Shaped, geometry: Geometry) -> tuple[Parts, Geometry] | None:
    """Rewrites a depthwise layer with a small channel multiplier as one with none, or gives None.

    Each channel is repeated once for each of its filters, which are too few to fill a vector.
    """
    multiplier = w.shape[-1] // geometry.groups
    if w.shape[-2] != 1 or geometry.groups == 1 or not 1 < multiplier < 16:
        return None
    return Parts(jnp.repeat(x.dense(), multiplier, -1)), geometry._replace(groups=w.shape[-1])


def broadcast_residual(residual: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    try:
        return residual if residual.shape == shape else jnp.broadcast_to(residual, shape)
    except (TypeError, ValueError):
        return residual  # for the shape rule to refuse


def convolution_shape(
    x: Shaped,
    w: Shaped,
    bias: Shaped | None,
    residual: Shaped | None,
    *_: object,
    geometry: Geometry,
    **__: object,
) -> Struct:
    """The shape rule of both the float and the 8-bit convolution."""
    batch, size, channels = x.shape[: -1 - geometry.rank], geometry.size_of(x.shape), x.shape[-1]
    *window, group_channels, filters = w.shape
    groups = geometry.groups
    if channels % groups:
        raise ValidationError(f"x has {channels} channels, which groups={groups} does not divide")
    if group_channels * groups != channels:
        raise ValidationError(
            f"x has {channels} channels, but w takes {group_channels * groups}"
            + f" ({group_channels} in each of {groups} groups)" * (groups > 1)
            + f". w is [{', '.join(WINDOW_AXES[-geometry.rank :])}, in, out] in both layouts, "
            + f"and x is N{'DHW'[-geometry.rank :]}C unless layout= is given"
        )
    if filters % groups:
        raise ValidationError(f"w has {filters} filters, which groups={groups} does not divide")
    if 0 in window:
        raise ValidationError(f"the window of w must be at least 1x1, got {tuple(window)}")
    if bias is not None and bias.shape != (filters,):
        raise ValidationError(
            f"bias must have shape ({filters},), one per filter; got {bias.shape}"
        )
    require_window_fits(size, window, geometry)
    shape = (*batch, *geometry.output_size(size, window), filters)
    if residual is not None and residual.shape != shape:
        raise ValidationError(
            f"residual must have the result's shape: channels last, {shape}; got {residual.shape}"
        )
    return Struct(shape, x.dtype)


def _definition(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    packed: jax.Array | None,
    *,
    geometry: Geometry,
    activation: Activation | None,
    winograd: bool,
    packing: Hashable,
) -> jax.Array:
    shape, wide = (
        convolution_shape(x, w, None, None, geometry=geometry).shape,
        accumulator_dtype(x.dtype),
    )
    total = jnp.zeros(shape, wide)
    if 0 not in x.shape and 0 not in w.shape:
        pixels, geometry = compaction.compact_convolution(x.astype(wide), w.shape[:-2], geometry)
        axes = "DHW"[-geometry.rank :]
        total = lax.conv_general_dilated(
            pixels.reshape(-1, *pixels.shape[-1 - geometry.rank :]),
            w.astype(wide),
            geometry.stride,
            geometry.padding,
            geometry.input_dilation,
            geometry.dilation,
            (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            geometry.groups,
            precision=lax.Precision.HIGHEST,
        ).reshape(shape)
    for addend in bias, residual:
        total = total if addend is None else total + jnp.broadcast_to(addend.astype(wide), shape)
    return apply_activation(total, activation).astype(x.dtype)


def _jvp(
    operands: Sequence[jax.Array | None],
    tangents: Sequence[jax.Array | None],
    backend: Choice,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    (x, w, *_), (dx, dw, dbias, dresidual, dpacked) = operands, tangents
    if dpacked is not None:
        raise ValidationError(
            "weights from acl.prepare are for inference: updating them would leave the packed copy "
            "stale. Differentiate with respect to the plain weights"
        )
    activation, convolution = options["activation"], _BY_RANK[options["geometry"].rank]
    bounds = activation and activation.bounds
    # A clamp's slope can be read from its result, so it stays fused.
    override = {} if bounds else {"activation": None}
    result = convolution.bind(*operands, backend=backend, **options | override)

    linear = _linear_options(options["geometry"], options["winograd"])
    terms = [
        convolution.bind(a, b, None, None, None, backend=backend.lenient(), **linear)
        for a, b in ((dx, w), (x, dw))
        if a is not None and b is not None
    ]
    terms += [] if dresidual is None else [dresidual]
    change = functools.reduce(operator.add, terms) if terms else jnp.zeros_like(result)
    if dbias is not None:
        change += jnp.expand_dims(dbias, range(result.ndim - 1))
    if bounds:
        return result, zero_where_clamped(change, result, activation)
    return jax.jvp(activation, (result,), (change,)) if activation else (result, change)


def _is_linear(invocation: Invocation) -> bool:
    return invocation.options["activation"] is None and invocation.slots[2:] == (None,) * 3


_BY_RANK = {
    rank: Operator(
        f"conv{rank}d",
        convolution_shape,
        _definition,
        Batch("*,,,*,->*", rank + 1),
        linear={0: f"conv{rank}d_input_adjoint", 1: f"conv{rank}d_weight_adjoint"},
        jvp=_jvp,
        is_linear=_is_linear,
    )
    for rank in (2, 3)
}
