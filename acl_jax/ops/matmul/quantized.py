"""`matmul` of 8-bit tensors: a dense layer for each matrix of `b`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from acl_jax.errors import ValidationError
from acl_jax.ops.conv.layers import fully_connected
from acl_jax.tensor.quantization import QTensor, QuantizationInfo


def multiply_quantized(
    a: QTensor, b: QTensor, bias: Any, shape: tuple[int, ...], **options: Any
) -> Any:
    """`shape` is the result's, and the options are those of `fully_connected`."""
    left, right, steps = a.values, b.values, b.quantization
    if a.quantization.axis is not None:
        raise ValidationError(f"a must have one scale, got {a.quantization}")
    if steps.axis is not None:
        if right.ndim == 1 or steps.axis % right.ndim != right.ndim - 1:
            raise ValidationError(f"b must have one scale, or one for each column; got {steps}")
        steps = QuantizationInfo(steps.scale, steps.zero_point, steps.dtype, axis=-1)
    left, right = (
        left[None] if left.ndim == 1 else left,
        right[:, None] if right.ndim == 1 else right,
    )

    def multiply(x: jax.Array, w: jax.Array) -> Any:
        if w.ndim > 2:
            return jax.vmap(multiply)(x, w)
        return fully_connected(QTensor(x, a.quantization), QTensor(w, steps), bias, **options)

    if right.ndim > 2:
        batch = jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = (jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (left, right))
    return jax.tree.map(lambda values: values.reshape(shape), multiply(left, right))
