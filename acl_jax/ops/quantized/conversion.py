"""What lies between floats and an int8 layer, on channels-last images. `accelerate` emits it.

Only the CPU has kernels, which keep its layers in one call. A GPU's region takes the definitions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.axes import Batch
from acl_jax.core.backend import is_for_cpu
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct, materialize
from acl_jax.core.operator import Operator
from acl_jax.ops.activation import Activation, apply_activation

MIDDLE = 128  # the zero point with which a layer reads the bytes of `rows_to_bytes`


def _row(values: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.expand_dims(values, range(like.ndim - 1))


def _store(steps: jax.Array, zero_point: int) -> jax.Array:
    whole = jnp.where(jnp.isnan(steps), 0, jnp.round(steps))
    return jnp.clip(whole + zero_point, 0, 255).astype(np.uint8)


def to_bytes_in_lax(
    x: jax.Array, gate: jax.Array | None, factors: jax.Array, *, zero_point: int
) -> jax.Array:
    """`x` times its image's gate and its channel's factor, rounded to uint8."""
    return _store((x if gate is None else x * gate) * _row(factors, x), zero_point)


def _rows_to_bytes(x: jax.Array, factors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bytes of `x * factors`, and each row's range as its lowest value and its step."""
    x = x * _row(factors, x)
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    step = jnp.maximum(high / 255 - low / 255, np.finfo(np.float32).tiny)
    return _store((x - low) * (1 / step), 0), jnp.concatenate([low, step], -1)


def _finish_rows(
    sums: jax.Array,
    ranges: jax.Array,
    totals: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    activation: Activation | None,
    middle: int,
) -> jax.Array:
    """A layer's result, from its sums over those bytes. `totals` sum each filter's weights."""
    low, step = ranges[..., :1], ranges[..., 1:]
    y = sums * step + (low + middle * step) * _row(totals, sums)
    y = y if bias is None else y + _row(bias, y)
    return apply_activation(y if residual is None else y + residual, activation)


def _on_cpu(
    name: str, shape_rule: Callable[..., Any], definition: Callable[..., Any], batch: str
) -> Callable[..., Any]:
    operator = Operator(name, shape_rule, definition, Batch(batch))

    def run(*operands: Any, backend: Choice, **options: Any) -> Any:
        if is_for_cpu(backend):
            return operator.bind(*operands, backend=backend, **options)
        return definition(*map(materialize, operands), **options)

    return run


to_bytes = _on_cpu(
    "to_bytes", lambda x, *_, **__: Struct(x.shape, np.uint8), to_bytes_in_lax, "*,*,->*"
)
rows_to_bytes = _on_cpu(
    "rows_to_bytes",
    lambda x, _: (Struct(x.shape, np.uint8), Struct((*x.shape[:-1], 2), np.float32)),
    _rows_to_bytes,
    "*,->*,*",
)
finish_rows = _on_cpu(
    "finish_rows", lambda x, *_, **__: Struct(x.shape, x.dtype), _finish_rows, "*,*,,,*->*"
)
