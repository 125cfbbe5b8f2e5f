"""The primitive behind `softmax`, on real values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.joint import JointDerivative
from acl_jax.core.operator import Operator
from acl_jax.ops.operands import accumulator_dtype
from acl_jax.tensor.arrays import Shaped


def softmax_along(
    x: jax.Array, axis: int, *, beta: float = 1.0, log: bool, backend: str | Choice | None
) -> jax.Array:
    """The softmax of `beta * x` along `axis`, or its logarithm."""
    from_end = axis % x.ndim - x.ndim
    result: jax.Array = _softmax.bind(x, backend=backend, axis=from_end, beta=beta, log=log)
    return result


def _shape(x: Shaped, **_: object) -> Struct:
    return Struct(x.shape, x.dtype)


def softmax_in_lax(x: jax.Array, *, axis: int, beta: float, log: bool) -> jax.Array:
    function = jax.nn.log_softmax if log else jax.nn.softmax
    return function(beta * x.astype(accumulator_dtype(x.dtype)), axis).astype(x.dtype)


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], backend: Choice, **options: Any
) -> tuple[jax.Array, jax.Array | None]:
    result = _softmax.bind(*operands, backend=backend, **options)
    return result, _derivative.tangent(operands, [result], tangents, backend, **options)


def _rank(options: Mapping[str, Any]) -> int:
    return -int(options["axis"])


_BATCH = Batch("*->*", _rank)
_softmax = Operator("softmax", _shape, softmax_in_lax, _BATCH, jvp=_jvp)
_derivative = JointDerivative("softmax", _shape, softmax_in_lax, _BATCH, saved="*")
