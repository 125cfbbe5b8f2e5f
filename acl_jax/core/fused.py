"""A call with two forms: a fused one that runs, and a plain one that transformations see.

It is `jax.custom_jvp`, except that transposition, `checkify` and `jet` use the plain form too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from acl_jax import compat
from acl_jax.core.derivatives import jvp_where_given
from acl_jax.core.inspection import Series, jet_of, register_jet_rule
from acl_jax.core.invocation import overlay
from acl_jax.ir.primitives import FUSED_CALL

Form = Callable[..., jax.Array]


def call_fused(fused: Form, plain: Form, *arrays: Any) -> jax.Array:
    """`fused(*arrays)`, which must equal `plain(*arrays)`. Neither may close over tracers."""
    return _call.bind(*arrays, call_jaxpr=jax.make_jaxpr(fused)(*arrays), plain=plain)[0]


def _run(*arrays: jax.Array, call_jaxpr: ClosedJaxpr, plain: Form) -> list[jax.Array]:
    return jaxpr_as_fun(call_jaxpr)(*arrays)


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call_jaxpr: ClosedJaxpr, plain: Form
) -> tuple[list[jax.Array], list[int]]:
    fused = jax.vmap(lambda *each: jaxpr_as_fun(call_jaxpr)(*each)[0], tuple(axes))
    return [call_fused(fused, jax.vmap(plain, tuple(axes)), *arrays)], [0]


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, call_jaxpr: ClosedJaxpr, plain: Form
) -> tuple[list[jax.Array], list[jax.Array]]:
    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    return jvp_where_given(lambda *arrays: [plain(*arrays)], primals, given)


def _transpose(
    cotangents: Sequence[Any], *args: Any, call_jaxpr: ClosedJaxpr, plain: Form
) -> list[Any]:
    free = [index for index, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    if isinstance(cotangents[0], ad.Zero):
        return [None] * len(args)
    transposed = jax.linear_transpose(
        lambda *values: plain(*overlay(args, free, values)), *[args[index].aval for index in free]
    )
    return overlay([None] * len(args), free, transposed(cotangents[0]))


def _checkify(
    checker: compat.Checker, *arrays: jax.Array, call_jaxpr: ClosedJaxpr, plain: Form
) -> list[jax.Array]:
    if not checker.is_automatic:
        return _call.bind(*arrays, call_jaxpr=call_jaxpr, plain=plain)
    return checker.run(jax.make_jaxpr(plain)(*arrays), arrays)


def _jet(
    primals: Sequence[jax.Array], series: Series, *, call_jaxpr: ClosedJaxpr, plain: Form
) -> tuple[list[jax.Array], Series]:
    return jet_of(lambda *arrays: [plain(*arrays)], primals, series)


_call = Primitive(FUSED_CALL)
_call.multiple_results = True
_call.def_impl(_run)
_call.def_abstract_eval(lambda *avals, call_jaxpr, plain: call_jaxpr.out_avals)
mlir.register_lowering(_call, mlir.lower_fun(_run))
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
compat.register_checkify_rule(_call, _checkify)
register_jet_rule(_call, _jet)
