"""ACL's low-precision matrix product, run as a pointwise convolution."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.backend import choose
from acl_jax.core.geometry import Geometry
from acl_jax.core.invocation import materialize
from acl_jax.errors import ValidationError
from acl_jax.ops.conv.weights import Weights, constant_if_known, rearrange
from acl_jax.ops.operands import parse_int32
from acl_jax.ops.quantized.convolution import BYTES, sum_products
from acl_jax.tensor.arguments import entry_point, is_traced
from acl_jax.tensor.output_stage import OutputStage
from acl_jax.tensor.view import Parts, unpack


@entry_point
def gemmlowp(
    a: Any, b: Any, *, a_zero_point: Any = 0, b_zero_point: Any = 0, backend: str | None = None
) -> jax.Array:
    """The exact int32 product `(a - a_zero_point) @ (b - b_zero_point)` of int8 or uint8 matrices.

    `a` is `[..., M, K]`, and `b` is `[K, N]` or has batch axes that broadcast with those of `a`.
    Zero points are subtracted, whereas ACL adds its offsets. They may be traced, and `b` may have
    one for each column. A `QTensor` brings its own. A `K` at which int32 could overflow is refused.
    """
    choice, left, right = choose(backend), _parse_matrix("a", a), _parse_matrix("b", b)
    if left.shape[-1] != right.shape[-2]:
        raise ValidationError(
            f"a has {left.shape[-1]} columns, but b has {right.shape[-2]} rows; "
            f"their shapes are {left.shape} and {right.shape}"
        )
    try:
        batch = jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ValidationError(
            f"the batch axes of shapes {left.shape} and {right.shape} do not broadcast together"
        ) from None
    a_zero, a_rest = _split_zero_point("a", left, a_zero_point, [()])
    b_zero, b_rest = _split_zero_point("b", right, b_zero_point, [(), right.shape[-1:]])

    def multiply(rows: jax.Array, weights: Weights) -> jax.Array:
        return sum_products(
            Parts(jnp.expand_dims(rows, (-3, -2))),
            rearrange(weights, lambda w: w[None, None]),
            zero_points=(a_zero, b_zero),
            geometry=Geometry(),
            stage=OutputStage(),
            backend=choice,
        ).squeeze((-3, -2))

    rows, weights = left.dense(), constant_if_known("b", b)
    if weights.ndim == 2:
        sums = multiply(rows, weights)
    else:
        for _ in batch:
            multiply = jax.vmap(multiply)
        sums = multiply(
            *(jnp.broadcast_to(m, batch + m.shape[-2:]) for m in (rows, materialize(weights)))
        )

    def broadcast(values: Any) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(values, jnp.int32), sums.shape)

    depth = rows.shape[-1]
    if a_rest is not None:
        column_sums = right.dense().sum(-2, jnp.int32, keepdims=True)
        whole = broadcast(b_zero) + broadcast(0 if b_rest is None else b_rest)
        sums -= a_rest * (broadcast(column_sums) - depth * whole)
    if b_rest is not None:
        sums -= broadcast(b_rest) * (rows.sum(-1, jnp.int32, keepdims=True) - depth * a_zero)
    return sums


def _parse_matrix(name: str, value: object) -> Parts:
    parts = unpack(name, value)
    if parts.dtype.name not in BYTES or len(parts.shape) < 2:
        raise ValidationError(
            f"{name} must be an int8 or uint8 matrix, got {parts.dtype}{list(parts.shape)}"
        )
    return parts


def _split_zero_point(
    name: str, matrix: Parts, given: object, shapes: list[tuple[int, ...]]
) -> tuple[Any, Any]:
    """Splits a zero point into the part that kernels take and the rest, or None for no rest.

    Kernels need one that is static and fits the dtype. The caller corrects the sums for the rest.
    """
    zero, own = parse_int32(f"{name}_zero_point", given), matrix.quantization
    if own is not None:
        if is_traced(zero) or (np.any(zero) and not np.array_equal(zero, own.zero_point)):
            raise ValidationError(f"{name} is a QTensor with {own}; leave {name}_zero_point out")
        zero = np.asarray(own.zero_point)
    if zero.shape not in shapes or (zero.ndim and own and own.axis != -1):
        raise ValidationError(
            f"{name} takes one zero point{', or one for each column' * (len(shapes) > 1)}; "
            f"got {zero.size}"
        )
    if is_traced(zero):
        return 0, zero
    known, limits = np.asarray(zero), np.iinfo(matrix.dtype)
    near = np.clip(known, limits.min, limits.max)
    static = tuple(near.tolist()) if near.ndim else int(near)
    return static, None if np.array_equal(near, known) else known - near
