"""What JAX lowers for the device as one custom call, so that it reaches the compiler whole.

That is our operators, callbacks, and the primitives that have a kernel of their own, that a pass
looks for, or that run on the host. The call holds a number, under which the rest is found here.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun, primitives
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from acl_jax import compat
from acl_jax.core.backend import select, warn_if_elsewhere
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Invocation
from acl_jax.core.lowering import abstract_call, emit_operator, lower_bare, only_platform
from acl_jax.core.operator import PRIMITIVES
from acl_jax.errors import BackendError
from acl_jax.regions.primitive import region_p
from acl_jax.regions.steps import Request

PLATFORM, TARGET, CALLBACK_TARGET = "opencl", "acl_kept", "acl_kept_callback"
_NAMES = (
    *("logistic", "erf", "erfc", "integer_pow", "square", "argmax", "argmin", "threefry2x32"),
    *("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "exp2"),
    *("cumsum", "cumprod", "cummax", "cummin", "sort", "top_k", "select_and_scatter_add"),
    *("fft", "approx_top_k", "rng_bit_generator", "rng_uniform"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    primitive: Primitive
    params: Mapping[str, Any]

    def bind(self, choice: Choice, operands: Sequence[jax.Array]) -> Any:
        params = dict(self.params)
        if "invocation" in params:
            params["invocation"] = params["invocation"].replace(backend=choice)
        return self.primitive.bind(*operands, **params)


@dataclasses.dataclass(frozen=True, eq=False)
class Callback:
    function: Callable[..., Sequence[Any]]  # of NumPy arrays


# Each lasts as long as the lowered module that names it.
_kept: weakref.WeakValueDictionary[str, Equation | Callback] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def find(number: str) -> Equation | Callback:
    if (found := _kept.get(number)) is None:
        raise BackendError("a module for the OpenCL device must be compiled where it was lowered")
    return found


def _emit(ctx: Any, entry: Equation | Callback, values: Sequence[ir.Value], avals: Any) -> Any:
    number = str(next(_numbers))
    _kept[number] = entry
    ctx.module_context.add_keepalive(entry)
    types = [ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in avals]
    call = stablehlo.CustomCallOp(
        types,
        list(values),
        call_target_name=ir.StringAttr.get(
            CALLBACK_TARGET if isinstance(entry, Callback) else TARGET
        ),
        backend_config=ir.StringAttr.get(number),
        has_side_effect=ir.BoolAttr.get(isinstance(entry, Callback)),
    )
    return list(call.results)


def _lower_primitive(primitive: Primitive, ctx: Any, *values: ir.Value, **params: Any) -> Any:
    is_empty = all(0 in aval.shape for aval in ctx.avals_out)
    if is_empty:
        zeros = [functools.partial(jnp.zeros, a.shape, a.dtype) for a in ctx.avals_out]
        return lower_bare(lambda: [make() for make in zeros], ctx, [], [])
    if only_platform(ctx) is None:  # an exported function has to be portable
        return compat.portable_lowering(primitive)(ctx, *values, **params)
    return _emit(ctx, Equation(primitive, params), values, ctx.avals_out)


def _lower_operator(
    primitive: Primitive, ctx: Any, *values: ir.Value, invocation: Invocation
) -> Any:
    choice, call = invocation.backend, abstract_call(invocation, ctx.avals_in)
    platform = None if choice.name == PLATFORM else PLATFORM  # None is the back end's own
    selection = select(choice, call, platform)
    if choice.is_named:
        warn_if_elsewhere(choice, call, platform)
    is_empty = any(0 in aval.shape for aval in (*ctx.avals_in, *ctx.avals_out))
    if selection and not invocation.vmap_axes and not is_empty:
        return _emit(ctx, Equation(primitive, {"invocation": invocation}), values, ctx.avals_out)
    return lower_bare(lambda *x: emit_operator(None, invocation, x), ctx, ctx.avals_in, values)


def _lower_region(ctx: Any, *values: ir.Value, jaxpr: ClosedJaxpr, request: Request) -> Any:
    """The device makes its own regions."""
    return mlir.lower_fun(jaxpr_as_fun(jaxpr))(ctx, *values)


def _lower_callback(ctx: Any, function: Any, values: Sequence[ir.Value], avals: Any) -> Any:
    return _emit(ctx, Callback(function), values, avals)


def _running_logsumexp(x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    result: jax.Array = lax.associative_scan(jnp.logaddexp, x, reverse, axis)
    return result


def _extend_rule(primitive: Primitive, own: Callable[..., Any]) -> None:
    """JAX cannot export for several platforms a primitive that has two rules and is not cached."""
    usual = compat.portable_lowering(primitive)

    def rule(ctx: Any, *values: ir.Value, **params: Any) -> Any:
        return (own if only_platform(ctx) == PLATFORM else usual)(ctx, *values, **params)

    mlir.register_lowering(primitive, rule, cacheable=False)


def register_lowerings() -> None:
    register = functools.partial(mlir.register_lowering, platform=PLATFORM)
    whole = [getattr(primitives, f"{name}_p") for name in _NAMES]
    for primitive in (*whole, *compat.linear_algebra_primitives()):
        register(primitive, functools.partial(_lower_primitive, primitive))
    for primitive in PRIMITIVES:
        _extend_rule(primitive, functools.partial(_lower_operator, primitive))
    _extend_rule(region_p, _lower_region)
    register(primitives.cumlogsumexp_p, mlir.lower_fun(_running_logsumexp, multiple_results=False))
    compat.lower_callbacks_with(PLATFORM, _lower_callback)
