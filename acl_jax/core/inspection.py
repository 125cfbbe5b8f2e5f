"""`checkify` and `jet` for every operator. Both need a rule for each primitive that they meet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import JaxprEqn, Primitive

from acl_jax.compat import AnyJaxpr, Checker
from acl_jax.core.invocation import Invocation
from acl_jax.core.lowering import emit_operator, trace_bare
from acl_jax.ir.jaxprs import all_equations, inline, rebind
from acl_jax.ir.primitives import CALLS, FUSED_CALL

UNDER_JET = "jet expands one equation of a formula at a time"
Series = Sequence[Sequence[jax.Array]]  # for each array, its Taylor coefficients


def checkify_rule(checker: Checker, *args: jax.Array, invocation: Invocation) -> list[jax.Array]:
    """Runs the kernel, and blames a NaN in its results on the first arithmetic in its definition.

    The definition's own divisions and indices are not the user's, so they are not checked.
    """
    results = invocation.operator.apply(invocation, args)
    if checker.wants_nans:
        definition = trace_bare(lambda *given: emit_operator(None, invocation, given), args)
        suspects = (
            eqn.primitive
            for eqn in all_equations(definition)
            if checker.can_make_nans(eqn.primitive)
            # Padding inside another operator only moves the NaNs that it is given.
            and (eqn.primitive.name != "pad" or invocation.operator.name == "pad")
            and jnp.issubdtype(getattr(eqn.outvars[0].aval, "dtype", bool), jnp.inexact)
        )
        if culprit := next(suspects, None):
            checker.check_nans(culprit, results)
    return results


def jet_rule(
    primals: Sequence[jax.Array], series: Series, *, invocation: Invocation
) -> tuple[list[jax.Array], Series]:
    op = invocation.operator
    is_linear = op.jvp is None and len(op.linear) == 1
    if is_linear and all(jnp.issubdtype(x.dtype, jnp.inexact) for x in primals):
        results, linear = jax.linearize(functools.partial(op.apply, invocation), list(primals))
        terms = [linear(list(order)) for order in zip(*series, strict=True)]
        return results, list(zip(*terms, strict=True))
    invocation.backend.warn_of_fallback(op.name, "xla", UNDER_JET)
    return jet_of(lambda *given: emit_operator(None, invocation, given), primals, series)


def register_jet_rule(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule` takes the operands, their series and the parameters."""
    jet.jet_rules[primitive] = rule


def jet_of(
    function: Callable[..., Sequence[jax.Array]], primals: Sequence[jax.Array], series: Series
) -> tuple[list[jax.Array], Series]:
    """What a primitive's rule for `jet` returns, if the primitive means `function`."""
    closed = jax.make_jaxpr(function)(*primals)
    return jet.jet(lambda *args: _run_inlined(closed, args), primals, series, False)


def _run_inlined(jaxpr: AnyJaxpr, args: Sequence[jax.Array]) -> list[jax.Array]:
    """`jet` means to ignore custom derivatives, but leaks a tracer where it meets one."""

    def run(eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        name = eqn.primitive.name
        if name in CALLS and name != FUSED_CALL:
            return _run_inlined(eqn.params[CALLS[name]], operands)
        with eqn.ctx.manager:
            return rebind(eqn, operands, eqn.params)

    return inline(jaxpr, args, lambda aval, array: array, run)
