"""Warns when the steps that were to be one call to a device become several."""

from __future__ import annotations

from acl_jax.core.backend import has_regions
from acl_jax.core.job import JobBackend
from acl_jax.ir.dead_code import remove_dead_code
from acl_jax.ir.primitives import LOOPS_AND_BRANCHES
from acl_jax.regions.compiler import Schedule, why_cannot_join
from acl_jax.regions.joining import Region
from acl_jax.regions.steps import Request, Step, Variable

NO_JIT = "its arguments are not traced by jax.jit; put jax.jit around the outermost transformation"


def warn_of_transfers(request: Request, reason: str) -> None:
    """Warns that each operator is a call of its own. On the CPU that costs no transfer."""
    choice = request.backend
    if has_regions(choice) and not request.operator:
        message = f"each operator is a transfer of its own to {choice.name} and back: {reason}"
        choice.fallbacks.warn(reason, message)


def warn_of_splits(backend: JobBackend, request: Request, schedule: Schedule) -> None:
    """Warns of operators that could not join a region, and of XLA's steps between two regions."""
    if not has_regions(request.backend):
        return
    read = [x for part in schedule.parts if isinstance(part, Region) for x in part.inputs]
    upstream, downstream = set(remove_dead_code(schedule.parts, read)), set[Variable]()
    for part in schedule.parts:
        follows_region = not downstream.isdisjoint(part.inputs)
        if follows_region or isinstance(part, Region):
            downstream.update(part.outputs)
        if not isinstance(part, Step) or part.name in LOOPS_AND_BRANCHES:
            continue
        if part.invocation:
            if part.invocation.vmap_axes and part.invocation.backend.name == backend.name:
                warn_of_transfers(request, "vmap over weights or statistics makes a loop of it")
        elif follows_region and part in upstream and (reason := why_cannot_join(backend, part)):
            work = f"{part.name}, which splits a region,"
            request.backend.warn_of_fallback(work, "xla", reason)
