"""A smooth activation of float32 images, for training. `accelerate` emits it on the CPU.

Its derivative saves only the input, where JAX's saves several tensors of that size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.derivatives import jvp_of_definition
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.ops.activation import Activation

SMOOTH_ACTIVATIONS = ("gelu", "gelu_tanh", "logistic", "swish")


def activate(x: jax.Array, activation: Activation, backend: str | Choice | None) -> jax.Array:
    result: jax.Array = _activate.bind(x, backend=backend, activation=activation)
    return result


def _like_first(x: Any, *_: object, **__: object) -> Struct:
    return Struct(x.shape, x.dtype)


def _activate_jvp(
    operands: Sequence[Any], tangents: Sequence[Any], backend: Choice, *, activation: Activation
) -> tuple[jax.Array, jax.Array]:
    change = _times_slope.bind(
        *operands, *tangents, backend=backend.lenient(), activation=activation
    )
    return activate(operands[0], activation, backend), change


def _times_slope_in_lax(x: jax.Array, change: jax.Array, *, activation: Activation) -> jax.Array:
    result: jax.Array = jax.jvp(activation, (x,), (change,))[1]
    return result


class _OwnAdjoint(Operator):
    def _make_adjoints(self) -> dict[int, Operator]:
        return dict.fromkeys(self.linear, self)


_activate = Operator(
    "activate", _like_first, lambda x, activation: activation(x), Batch("*->*"), jvp=_activate_jvp
)
_times_slope = _OwnAdjoint(
    "times_slope",
    _like_first,
    _times_slope_in_lax,
    Batch("*,*->*"),
    linear={1: "times_slope"},
    jvp=jvp_of_definition(_times_slope_in_lax),
)
