"""The primitive that holds equations for the region compiler, which runs when it is lowered.

It means exactly what its jaxpr means. Each transformation is applied to the jaxpr, which keeps
custom derivatives, and the outcome is enclosed again. Only lowering looks at the equations.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from acl_jax import compat
from acl_jax.compat import open_jaxpr
from acl_jax.core.backend import backends, cannot_run, has_regions, why_wrong_platform
from acl_jax.core.inspection import UNDER_JET, Series, jet_of, register_jet_rule
from acl_jax.core.invocation import overlay
from acl_jax.core.job import JobBackend
from acl_jax.core.lowering import is_partitioned, lower_bare, only_platform
from acl_jax.core.naming import layer_in, name_calls
from acl_jax.ir.jaxprs import dependent_results, rebind
from acl_jax.regions.compiler import compile_regions
from acl_jax.regions.fallbacks import NO_JIT, warn_of_splits, warn_of_transfers
from acl_jax.regions.reading import REGION, equation_of, read_jaxpr
from acl_jax.regions.steps import Request, Step, Variable


def enclose(request: Request, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as one equation. The function may close over anything but tracers."""
    leaves, structure = jax.tree.flatten(args)
    is_operand = (lambda x: True) if request.operator else lambda x: isinstance(x, jax.core.Tracer)
    places = [index for index, leaf in enumerate(leaves) if is_operand(leaf)]
    operands = [leaves[index] for index in places]

    def of_operands(*arrays: Any) -> Any:
        return function(*jax.tree.unflatten(structure, overlay(leaves, places, arrays)))

    jaxpr, result = trace_flat(of_operands, *operands)
    results = region_p.bind(*operands, jaxpr=jaxpr, request=request)
    # A residual is often just an operand or a weight, and had better be known for one.
    inner, consts = open_jaxpr(jaxpr)
    given = dict(zip([*inner.invars, *inner.constvars], [*operands, *consts], strict=True))
    return result.unflatten(
        value if isinstance(atom, Literal) else given.get(atom, value)
        for atom, value in zip(inner.outvars, results, strict=True)
    )


def trace_flat(function: Callable[..., Any], *args: Any) -> tuple[ClosedJaxpr, Any]:
    """The function's jaxpr, and the structure of its result."""
    structures = []

    def flat(*arrays: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*arrays))
        structures.append(structure)
        return leaves

    return jax.make_jaxpr(flat)(*args), structures[0]


def _for_derivatives(request: Request) -> Request:
    """The request without float16 storage, in which gradients underflow."""
    return Request(request.backend.lenient(), operator=request.operator)


def _function_of(
    jaxpr: ClosedJaxpr, args: Sequence[Any], free: Sequence[int]
) -> Callable[..., Any]:
    return lambda *values: jaxpr_as_fun(jaxpr)(*overlay(args, free, values))


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, request: Request
) -> tuple[list[Any], list[Any]]:
    """Makes two regions, the second of them linear, so that JAX can transpose it.

    Without glue kernels there is no region: a derivative has `lax` between all of its operators.
    """
    free = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    given, request = [tangents[index] for index in free], _for_derivatives(request)

    if not has_regions(request.backend):
        primals_given = [primals[index] for index in free]
        results, every = jax.jvp(_function_of(jaxpr, primals, free), primals_given, given)
        return results, _with_zeros(results, {i: every[i] for i in dependent_results(jaxpr, free)})

    def linearize(*args: Any) -> Any:
        return jax.linearize(_function_of(jaxpr, args, free), *[args[index] for index in free])

    def changes(linear: Any, values: Sequence[Any]) -> dict[int, Any]:
        closed = jax.make_jaxpr(linear)(*values)
        every = jaxpr_as_fun(closed)(*values)
        return {index: every[index] for index in dependent_results(closed, range(len(values)))}

    results, linear = enclose(request, linearize, *primals)
    return results, _with_zeros(results, enclose(request, changes, linear, given))


def _with_zeros(results: Sequence[Any], tangents: dict[int, Any]) -> list[Any]:
    """A tangent for each result, which is a symbolic zero where `tangents` has none."""
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return overlay(zeros, list(tangents), list(tangents.values()))


def _transpose(
    cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr, request: Request
) -> list[Any]:
    free = [index for index, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    given = {i: value for i, value in enumerate(cotangents) if not isinstance(value, ad.Zero)}
    types, known = [args[index].aval for index in free], overlay(args, free, [None] * len(free))

    def transpose(known: Sequence[Any], given: dict[int, Any]) -> Any:
        def given_results(*values: Any) -> dict[int, Any]:
            results = _function_of(jaxpr, known, free)(*values)
            return {index: results[index] for index in given}

        return jax.linear_transpose(given_results, *types)(given)

    found = list(map(ad.Zero, types))
    if given:
        found = enclose(_for_derivatives(request), transpose, known, given)
    return overlay([None] * len(args), free, found)


def _batch(
    args: Sequence[Any], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr, request: Request
) -> tuple[list[Any], list[int | None]]:
    mapped = dependent_results(
        jaxpr, [index for index, axis in enumerate(axes) if axis is not None]
    )
    found = [0 if index in mapped else None for index in range(len(jaxpr.out_avals))]
    function = jax.vmap(lambda *arrays: tuple(jaxpr_as_fun(jaxpr)(*arrays)), axes, tuple(found))
    return list(enclose(request, function, *args)), found


def _split_off_known(trace: Any, *tracers: Any, jaxpr: ClosedJaxpr, request: Request) -> list[Any]:
    """Partial evaluation. A result that only known operands reach, such as a factor, stays known.

    Otherwise a function that is linear in the others would no longer look it.
    """
    unknown = [index for index, tracer in enumerate(tracers) if not tracer.is_known()]
    dependent, count = dependent_results(jaxpr, unknown), len(jaxpr.out_avals)
    if len(dependent) in (0, count):
        return trace.default_process_primitive(
            region_p, tracers, {"jaxpr": jaxpr, "request": request}
        )
    results: list[Any] = [None] * count
    for places in [index for index in range(count) if index not in dependent], dependent:
        part, read = _keep_results(jaxpr, [index in places for index in range(count)])
        operands, params = list(itertools.compress(tracers, read)), {"request": request}
        found = trace.default_process_primitive(region_p, operands, params | {"jaxpr": part})
        results = overlay(results, places, found)
    return results


def _checkify(
    checker: compat.Checker, *args: jax.Array, jaxpr: ClosedJaxpr, request: Request
) -> list[jax.Array]:
    if not checker.is_automatic:  # the user's own checks are effects, which no region holds
        return list(region_p.bind(*args, jaxpr=jaxpr, request=request))
    warn_of_transfers(request, "checkify looks at every result")
    return checker.run(jaxpr, args)


def _jet(
    primals: Sequence[jax.Array], series: Series, *, jaxpr: ClosedJaxpr, request: Request
) -> tuple[list[jax.Array], Series]:
    warn_of_transfers(request, UNDER_JET)
    return jet_of(jaxpr_as_fun(jaxpr), primals, series)


def _keep_results(closed: ClosedJaxpr, used: Sequence[bool]) -> tuple[ClosedJaxpr, list[bool]]:
    """The jaxpr with only the `used` results, and which operands it still reads."""
    jaxpr, consts = open_jaxpr(closed)
    smaller, read = partial_eval.dce_jaxpr(jaxpr, used)
    return ClosedJaxpr(smaller, consts), read


def _without_dead_code(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used):
        return [False] * len(eqn.invars), None
    smaller, read = _keep_results(eqn.params["jaxpr"], used)
    return read, eqn.replace(
        invars=list(itertools.compress(eqn.invars, read)),
        outvars=list(itertools.compress(eqn.outvars, used)),
        params=eqn.params | {"jaxpr": smaller},
    )


def _lower(
    ctx: mlir.LoweringRuleContext, *values: Any, jaxpr: ClosedJaxpr, request: Request
) -> Any:
    backend, platform = backends()[request.backend.name], only_platform(ctx)
    if platform and request.backend.strict and (reason := why_wrong_platform(backend, platform)):
        raise cannot_run(backend, request.operator, reason)
    if platform != backend.platform or is_partitioned(ctx):
        if platform == backend.platform:  # elsewhere, each operator warns
            warn_of_transfers(request, "jit partitions the program; use shard_map instead")
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(ctx, *values)

    assert isinstance(backend, JobBackend)
    schedule = compile_regions(backend, request.backend.device, read_jaxpr(jaxpr, request))
    warn_of_splits(backend, request, schedule)
    lowered = dict(zip(schedule.inputs, values, strict=True))

    def read(x: Variable) -> Any:
        return lowered[x] if x.value is None else lower_bare(lambda: [x.value], ctx, [], [])[0]

    for part in schedule.parts:
        if isinstance(part, Step):
            results = _lower_step(ctx, part, lowered)
        else:
            emit = functools.partial(part.emit, ctx.module_context.add_keepalive)
            results = lower_bare(emit, ctx, part.inputs, operands := list(map(read, part.inputs)))
            layers = [name for step in part.steps if step.job and (name := layer_in(step.scope))]
            name_calls(results, operands, "", layers or [request.operator or "region"])
        lowered.update(zip(part.outputs, results, strict=True))
    return list(map(read, schedule.outputs))


def _lower_step(ctx: mlir.LoweringRuleContext, step: Step, lowered: dict[Variable, Any]) -> Any:
    """Lowers a step for XLA with its equation's types, which in a `shard_map` say how it varies."""
    eqn, constants = equation_of(step), [x.value for x in step.inputs]
    places = [index for index, value in enumerate(constants) if value is None]
    own = ctx.replace(
        avals_in=[eqn.invars[index].aval for index in places],
        avals_out=[var.aval for var in eqn.outvars],
    )
    scope = source_info_util.new_name_stack(step.scope)

    def run(*arrays: jax.Array) -> list[jax.Array]:
        origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=scope)
        with origin, eqn.ctx.manager:
            return rebind(eqn, overlay(constants, places, arrays), eqn.params)

    with eqn.ctx.manager:
        return mlir.lower_fun(run)(own, *[lowered[step.inputs[index]] for index in places])


@dataclasses.dataclass(frozen=True)
class _CacheKey:
    """Wraps a jaxpr so that it equals any other with the same steps, types and constants."""

    signature: Hashable
    request: Request
    jaxpr: ClosedJaxpr = dataclasses.field(compare=False)

    @classmethod
    def of(cls, jaxpr: ClosedJaxpr, request: Request) -> _CacheKey:
        inputs, steps, outputs = read_jaxpr(jaxpr, request)
        made = [*inputs, *(x for step in steps for x in step.outputs)]
        numbers = {x: number for number, x in enumerate(made)}

        def identify(x: Variable) -> Hashable:
            if x in numbers:
                return numbers[x]
            return x.shape, x.dtype, np.asarray(x.value, x.dtype).tobytes()

        work = [(s.name, *equation_of(s).params.items(), *map(identify, s.inputs)) for s in steps]
        signature = tuple(jaxpr.in_avals), tuple(work), tuple(map(identify, outputs))
        return cls((signature, tuple(jaxpr.out_avals)), request, jaxpr)


@functools.lru_cache(maxsize=256)
def _compile(known: _CacheKey) -> Callable[..., Any]:
    return jax.jit(functools.partial(region_p.bind, jaxpr=known.jaxpr, request=known.request))


def _run_eagerly(*args: Any, jaxpr: ClosedJaxpr, request: Request) -> Any:
    if not request.operator:  # a model would be compiled again for each call
        warn_of_transfers(request, NO_JIT)
        return jaxpr_as_fun(jaxpr)(*args)
    with jax.disable_jit(False):
        return _compile(_CacheKey.of(jaxpr, request))(*args)


region_p = Primitive(REGION)
region_p.multiple_results = True
region_p.def_impl(_run_eagerly)
region_p.def_abstract_eval(lambda *avals, jaxpr, request: jaxpr.out_avals)
mlir.register_lowering(region_p, _lower, cacheable=False)  # which would lose its calls' names
batching.primitive_batchers[region_p] = _batch
ad.primitive_jvps[region_p] = _jvp
ad.primitive_transposes[region_p] = _transpose
partial_eval.custom_partial_eval_rules[region_p] = _split_off_known
register_jet_rule(region_p, _jet)
compat.register_checkify_rule(region_p, _checkify)
compat.register_expansion(region_p)
compat.register_dead_code_rule(region_p, _without_dead_code)
