"""Batch norm in training, once its statistics are known. `accelerate` emits it.

XLA keeps the centred image for the gradient, and makes one more for each sum that it takes. This
operator keeps only its input and its result, and takes both sums in one pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.derivatives import jvp_of_definition
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.ops.activation import Activation, apply_activation, zero_where_clamped


def normalize(
    x: jax.Array,
    centre: jax.Array,
    scale: jax.Array,
    shift: jax.Array,
    residual: jax.Array | None = None,
    *,
    clamp: Activation | None = None,
    backend: str | Choice | None,
) -> jax.Array:
    """`clamp((x - centre) * scale + shift + residual)` in float32, with vectors over channels."""
    result: jax.Array = _normalize.bind(
        x, centre, scale, shift, residual, backend=backend, clamp=clamp
    )
    return result


def _shape(x: Struct, *_: object, clamp: Activation | None) -> Struct:
    return Struct(x.shape, x.dtype)


def _expand_like(x: jax.Array, vector: jax.Array) -> jax.Array:
    """Gives a vector over the channels the rank of `x`."""
    return jnp.expand_dims(vector, range(x.ndim - 1))


def _definition(
    x: jax.Array,
    centre: jax.Array,
    scale: jax.Array,
    shift: jax.Array,
    residual: jax.Array | None,
    *,
    clamp: Activation | None,
) -> jax.Array:
    total = (x - _expand_like(x, centre)) * _expand_like(x, scale) + _expand_like(x, shift)
    return apply_activation(total if residual is None else total + residual, clamp)


def _tangent_definition(
    x: jax.Array,
    centre: jax.Array,
    result: jax.Array,
    changes: jax.Array,
    *,
    clamp: Activation | None,
) -> jax.Array:
    """How the result changes with `changes`, whose two rows are the scale's and the shift's."""
    change = (x - _expand_like(x, centre)) * _expand_like(x, changes[0]) + _expand_like(
        x, changes[1]
    )
    return zero_where_clamped(change, result, clamp)


def _jvp(
    operands: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    backend: Choice,
    *,
    clamp: Activation | None,
) -> tuple[jax.Array, jax.Array]:
    (x, centre, scale, *_), (dx, *vectors, dresidual) = operands, tangents
    result = _normalize.bind(*operands, backend=backend, clamp=clamp)
    # XLA merges these terms' transposes into the loop that adds the statistics' gradient.
    terms = [] if dx is None else [zero_where_clamped(dx * _expand_like(x, scale), result, clamp)]
    terms += [] if dresidual is None else [zero_where_clamped(dresidual, result, clamp)]
    if any(change is not None for change in vectors):
        dcentre, dscale, dshift = (jnp.zeros_like(scale) if d is None else d for d in vectors)
        changes = jnp.stack([dscale, dshift - scale * dcentre])
        given = x, centre, result if clamp else None, changes
        terms.append(_tangent.bind(*given, backend=backend.lenient(), clamp=clamp))
    return result, sum(terms[1:], terms[0])


def _adjoint_definition(
    x: jax.Array,
    centre: jax.Array,
    result: jax.Array,
    cotangent: jax.Array,
    *,
    clamp: Activation | None,
) -> jax.Array:
    """The cotangents of the scale and of the shift, as two rows."""
    change, pixels = zero_where_clamped(cotangent, result, clamp), tuple(range(x.ndim - 1))
    return jnp.stack([(change * (x - _expand_like(x, centre))).sum(pixels), change.sum(pixels)])


class _Linearized(Operator):
    """The tangent of `normalize`, or its adjoint. Each is the other's transpose in operand 3.

    Both also vary with `x`, so higher derivatives differentiate their definitions.
    """

    def __init__(
        self,
        name: str,
        shape_rule: Callable[..., Struct],
        definition: Callable[..., jax.Array],
        axes: str,
    ) -> None:
        super().__init__(
            name, shape_rule, definition, Batch(axes, 1), jvp=jvp_of_definition(definition)
        )
        self.linear = {3: name}

    def transpose(self, slot: int, operands: Any, cotangent: Any) -> tuple[Operator, list[Any]]:
        return _adjoint if self is _tangent else _tangent, [*operands[:3], cotangent]


_normalize = Operator("normalize", _shape, _definition, Batch("*,,,,*->*", 1), jvp=_jvp)
_tangent = _Linearized("normalize_tangent", _shape, _tangent_definition, "*,,*,->*")
_adjoint = _Linearized(
    "normalize_adjoint",
    lambda x, *_, clamp: Struct((2, x.shape[-1]), x.dtype),
    _adjoint_definition,
    "*,,*,*->",
)
