"""A convolution with `rescale` before or after it, as one primitive that one kernel can run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.derivatives import jvp_of_definition
from acl_jax.core.geometry import Geometry
from acl_jax.core.invocation import Constant
from acl_jax.core.operator import Operator
from acl_jax.ops.activation import Activation
from acl_jax.ops.conv.convolution import allows_winograd, convolution_shape, convolve
from acl_jax.ops.norm.rescale import Vector, rescale_in_lax
from acl_jax.ops.operands import parse_floats, parse_out
from acl_jax.tensor.view import SubTensor


def convolve_rescaled(
    x: jax.Array | SubTensor,
    w: jax.Array | Constant,
    bias: Vector = None,
    residual: jax.Array | None = None,
    *,
    geometry: Geometry,
    before: Sequence[Vector] = (None, None, None),
    input_activation: Activation | None = None,
    is_gate: bool = False,
    after: Sequence[Vector] = (None, None),
    activation: Activation | None = None,
    winograd: bool | None = None,
    out: SubTensor | None = None,
    backend: str | Choice | None,
) -> jax.Array:
    """`activation((conv(y, w) + bias) * scale + shift + residual)` in float32.

    `after` has that scale and shift; a shift needs a scale. `y` is the `rescale` of `x` by
    `before`, `input_activation` and `is_gate`, and is padded afterwards.
    """
    result: jax.Array = _rescaled.bind(
        parse_floats("x", x),
        w,
        bias,
        residual,
        *after,
        *before,
        backend=backend,
        out=parse_out(out, None),
        geometry=geometry,
        input_activation=input_activation,
        is_gate=is_gate,
        activation=activation,
        winograd=allows_winograd(winograd),
    )
    return result


def _definition(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    scale: jax.Array | None,
    shift: jax.Array | None,
    *before: jax.Array | None,
    geometry: Geometry,
    input_activation: Activation | None,
    activation: Activation | None,
    **_: object,
) -> jax.Array:
    y = rescale_in_lax(x, *before, None, activation=input_activation)
    sums = convolve(y, w, bias, geometry=geometry, backend="xla")
    return rescale_in_lax(sums, None, scale, shift, residual, activation=activation)


def _batch(options: Mapping[str, Any]) -> Batch:
    return Batch("*,,,*,,,,*,->*" if options["is_gate"] else "*,,,*,,,,,->*")


_rescaled = Operator(
    "conv2d_rescaled", convolution_shape, _definition, _batch, jvp=jvp_of_definition(_definition)
)
