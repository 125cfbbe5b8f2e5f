"""Arithmetic with one number for each channel, and an activation. `accelerate` emits it.

It stands for a batch norm whose statistics are given, and for the gate of squeeze-and-excite.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.derivatives import jvp_of_definition
from acl_jax.core.invocation import Constant, Struct
from acl_jax.core.operator import Operator
from acl_jax.ops.activation import Activation, apply_activation
from acl_jax.ops.operands import parse_floats, parse_out
from acl_jax.tensor.view import SubTensor

Vector = jax.Array | Constant | None


def rescale(
    x: jax.Array | SubTensor,
    vectors: Sequence[Vector],
    residual: jax.Array | None = None,
    *,
    activation: Activation | None = None,
    is_gate: bool = False,
    out: SubTensor | None = None,
    backend: str | Choice | None,
) -> jax.Array:
    """`activation((x - centre) * scale + shift + residual)` for float32, channels-last images.

    `vectors` are the centre, scale and shift, of which any may be None. The scale of a gate has a
    row for each image, as `[..., 1, 1, channels]`. The activation is one of `FUSED_ACTIVATIONS`.
    """
    result: jax.Array = _rescale.bind(
        parse_floats("x", x),
        *vectors,
        residual,
        backend=backend,
        out=parse_out(out, None),
        activation=activation,
        is_gate=is_gate,
    )
    return result


def rescale_in_lax(
    x: jax.Array, *operands: jax.Array | None, activation: Activation | None = None, **_: object
) -> jax.Array:
    """The definition. `operands` are the centre, scale, shift and residual."""
    for combine, operand in zip(
        (jnp.subtract, jnp.multiply, jnp.add, jnp.add), operands, strict=True
    ):
        if operand is not None:
            x = combine(x, jnp.expand_dims(operand, range(x.ndim - operand.ndim)))
    return apply_activation(x, activation)


def _batch(options: Mapping[str, Any]) -> Batch:
    return Batch("*,,*,,*->*" if options["is_gate"] else "*,,,,*->*")


_rescale = Operator(
    "rescale",
    lambda x, *_, **__: Struct(x.shape, x.dtype),
    rescale_in_lax,
    _batch,
    jvp=jvp_of_definition(rescale_in_lax),
)
