"""Lowers every operator: to a back end's custom call, or to its definition in `lax`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import mlir

from acl_jax.core.backend import Selection, select, warn_if_elsewhere
from acl_jax.core.call import Call, Operand, Shaped
from acl_jax.core.invocation import Constant, Invocation, Options, as_list, into_slots, materialize
from acl_jax.core.naming import name_calls, planning
from acl_jax.core.sharding import run_partitioned
from acl_jax.ir.jaxprs import no_mesh

_HALVES = (jnp.float16, jnp.bfloat16)


def lowering_rule(ctx: Any, *values: Any, invocation: Invocation) -> Any:
    platform, selection = only_platform(ctx), None
    choice, call = invocation.backend, abstract_call(invocation, ctx.avals_in)
    if platform:
        selection = select(choice, call, platform)
        if choice.is_named:
            warn_if_elsewhere(choice, call, platform)
    else:
        choice.warn_of_fallback(call.name, "xla", "an exported function has to be portable")
    run = functools.partial(emit_operator, selection)

    # XLA splits a definition's plain batch axes well enough without help.
    needs_partitioning = selection is not None or not invocation.batch.is_plain
    if platform and needs_partitioning and is_partitioned(ctx):
        run = functools.partial(run_partitioned, run)
    elif selection is not None:  # shards are planned while compiling, which a cache hit skips
        run = functools.partial(
            emit_operator, selection._replace(keep=ctx.module_context.add_keepalive)
        )
    with planning(ctx.name_stack) as layer:
        results = lower_bare(lambda *args: run(invocation, args), ctx, ctx.avals_in, values)
    name_calls(results, values, ctx.name_stack, [layer or call.name])
    return results


def lower_bare(
    function: Callable[..., Any],
    ctx: mlir.LoweringRuleContext,
    types: Sequence[Shaped],
    values: Sequence[Any],
) -> Any:
    """Lowers `function` on `values`, traced without the sharding that shape rules have settled."""
    bare = [jax.core.ShapedArray(each.shape, each.dtype) for each in types]
    with no_mesh():
        return mlir.lower_fun(function)(ctx.replace(avals_in=bare), *values)


def only_platform(ctx: mlir.LoweringRuleContext) -> str | None:
    """The one platform that is being lowered for, or None if the result has to be portable."""
    module = ctx.module_context
    platforms = ctx.platforms or module.platforms
    return None if module.lowering_parameters.for_export or len(platforms) != 1 else platforms[0]


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    context = ctx.module_context.axis_context
    return (
        isinstance(context, mlir.ShardingContext)
        and context.num_devices > 1
        and context.abstract_mesh is not None
    )


def abstract_call(invocation: Invocation, args: Sequence[Shaped]) -> Call:
    """The call with shapes and dtypes only: enough to choose a kernel."""
    operands = [
        None if operand is None else Operand.fresh(operand.shape, operand.dtype)
        for operand in invocation.operand_types(args)
    ]
    results = [Operand.fresh(r.shape, r.dtype) for r in invocation.dense_result_types(args)]
    return Call(invocation.operator.name, tuple(operands), tuple(results), invocation.options, "")


def trace_bare(function: Callable[..., Any], args: Sequence[Shaped]) -> ClosedJaxpr:
    """The function's jaxpr for arguments of these shapes and dtypes, without sharding."""
    with no_mesh():
        return jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args])


def emit_operator(
    selection: Selection | None, invocation: Invocation, args: Sequence[jax.Array]
) -> list[jax.Array]:
    """Emits the selected back end's calls with the `lax` around them, or else the definition."""
    run = functools.partial(emit_operator, selection)
    if invocation.vmap_axes:
        return _emit_vmap_loop(selection, invocation, args)
    results = invocation.dense_result_types(args)
    if all(0 in result.shape for result in results):
        empty = [jnp.zeros(result.shape, result.dtype) for result in results]
        return empty if invocation.parent is None else [args[invocation.parent]]
    if any(0 in x.shape for x in (*invocation.operand_types(args), *results) if x is not None):
        selection = None  # no kernel is ever launched on an empty buffer
    if invocation.has_cutouts and not _handles_cutouts(selection, invocation, args):
        return invocation.without_cutouts(run, args)
    if selection is None:
        operands = map(materialize, invocation.operands(args))
        return as_list(invocation.operator.definition(*operands, **invocation.keywords))
    describe = _describe_widened if _must_widen(selection, invocation, args) else _describe
    call = describe(invocation, args, results, selection)
    computed = as_list((selection.run or selection.backend.run)(selection.implementation, call))
    if describe is _describe:
        return computed
    return [value.astype(r.dtype) for value, r in zip(computed, results, strict=True)]


def _emit_vmap_loop(
    selection: Selection | None, invocation: Invocation, args: Sequence[jax.Array]
) -> list[jax.Array]:
    def one(*inner: Any) -> list[jax.Array]:
        return emit_operator(selection, invocation.inner(), inner)

    if selection is None:
        return list(jax.vmap(one, invocation.in_axes())(*args))
    if _can_run_mapped(selection, invocation, args):
        return _emit_mapped(selection, invocation, args)

    def step(mapped: list[Any]) -> list[jax.Array]:
        return one(*[arg if m is None else m for arg, m in zip(args, mapped, strict=True)])

    has_axis = invocation.vmap_axes[0]
    return list(lax.map(step, [arg if m else None for arg, m in zip(args, has_axis, strict=True)]))


def _can_run_mapped(
    selection: Selection, invocation: Invocation, args: Sequence[jax.Array]
) -> bool:
    """Whether the back end can run the loop itself, which saves copying each member in and out."""
    types = [*args, *invocation.operand_types(args), *invocation.result_types(args)]
    return (
        invocation.operator.name in selection.backend.runs_mapped
        and len(invocation.vmap_axes) == 1
        and not (invocation.has_cutouts or _must_widen(selection, invocation, args))
        and not any(0 in x.shape for x in types if x is not None)
    )


def _emit_mapped(
    selection: Selection, invocation: Invocation, args: Sequence[jax.Array]
) -> list[jax.Array]:
    has_axis = invocation.vmap_axes[0]
    call = _describe(invocation, args, invocation.dense_result_types(args), selection)
    operands, mapped = list(call.operands), list[Operand]()
    for index, slot in enumerate(invocation.slots):
        if isinstance(slot, int) and has_axis[slot]:
            stack = operands[index]
            operands[index] = Operand(
                stack.shape[1:], stack.dtype, stack.strides[1:], 0, args[slot]
            )
            mapped.append(operands[index])
    member = dataclasses.replace(call, operands=tuple(operands))
    return selection.backend.run_mapped(member, mapped, len(args[has_axis.index(True)]))


def _handles_cutouts(
    selection: Selection | None, invocation: Invocation, args: Sequence[jax.Array]
) -> bool:
    if selection is None or _must_widen(selection, invocation, args):
        return False
    if selection.implementation.views != "image":
        return selection.implementation.views == "any"
    rank = min(3, invocation.batch.rank(invocation.options))  # planes of volumes are images
    cutouts = [cutout for cutout in (invocation.view, invocation.out) if cutout]
    return args[0].ndim <= rank + 1 or all(cutout.rank <= rank for cutout in cutouts)


def _must_widen(selection: Selection, invocation: Invocation, args: Sequence[jax.Array]) -> bool:
    operands = [operand for operand in invocation.operands(args) if operand is not None]
    return selection.implementation.widen and any(operand.dtype in _HALVES for operand in operands)


def _describe_widened(
    invocation: Invocation,
    args: Sequence[jax.Array],
    results: Sequence[Shaped],
    selection: Selection,
) -> Call:
    pairs = [(_widen(operand), operand) for operand in invocation.operands(args)]
    slots, wide = into_slots([each for each, _ in pairs])
    invocation = _for_widened(invocation, results[0].dtype).replace(slots=slots)
    return dataclasses.replace(
        _describe(invocation, wide, invocation.dense_result_types(wide), selection),
        widened=[pair for pair in pairs if pair[1] is not None and pair[1].dtype == jnp.bfloat16],
        is_rounded=results[0].dtype == jnp.bfloat16,
    )


def _for_widened(invocation: Invocation, dtype: np.dtype) -> Invocation:
    """Operands that came as bfloat16 may be multiplied as such, and a `fill` is widened too."""
    choice, options = invocation.backend, dict(invocation.options)
    if dtype == jnp.bfloat16 and choice.precision != "float32":
        choice = choice._replace(precision="bfloat16")
    if dtype in _HALVES and options.get("fill"):
        options["fill"] = np.frombuffer(options["fill"], dtype).astype(np.float32).tobytes()
    return invocation.replace(backend=choice, options=Options(options))


def _widen(operand: Any) -> Any:
    if operand is None or operand.dtype not in _HALVES:
        return operand
    if isinstance(operand, Constant):
        return Constant(operand.shape, np.float32, lambda: np.asarray(operand.load(), np.float32))
    return operand.astype(jnp.float32)


def _describe(
    invocation: Invocation,
    args: Sequence[jax.Array],
    results: Sequence[Shaped],
    selection: Selection,
) -> Call:
    def describe_operand(operand: Any, slot: int) -> Operand | None:
        if isinstance(operand, Constant):
            value = np.asarray(operand.load())
            return dataclasses.replace(Operand.of(value), value=value)
        cutout = invocation.view if slot == 0 else None
        return None if operand is None else Operand.of(operand, cutout)

    operands = tuple(describe_operand(a, slot) for slot, a in enumerate(invocation.operands(args)))
    outputs = tuple(Operand.fresh(result.shape, result.dtype) for result in results)
    if invocation.parent is not None:
        outputs = (Operand.of(args[invocation.parent], invocation.out),)
    elif invocation.options.get("in_place"):
        outputs = (Operand.of(args[0]),)
    return Call(
        invocation.operator.name,
        operands,
        outputs,
        invocation.options,
        selection.device,
        selection.keep,
        invocation.backend.precision,
    )
