"""The region compiler: turns steps into as few of a back end's custom calls as it can.

`operators` plans each operator, `constants` folds what depends on no argument, and `partition`
decides which steps go together. `joining` then makes one job of each group, directed by `assembly`
on a back end that has glue kernels and by `free` on one that has none.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from acl_jax.core.job import JobBackend
from acl_jax.ir.dead_code import remove_dead_code
from acl_jax.regions.assembly import join_with_glue
from acl_jax.regions.constants import Constants
from acl_jax.regions.free import join_without_glue, operands_to_copy, why_not_free
from acl_jax.regions.glue import GlueBackend
from acl_jax.regions.joining import Region
from acl_jax.regions.operators import plan_operators
from acl_jax.regions.partition import partition
from acl_jax.regions.steps import Computation, Step, Variable


class Schedule(NamedTuple):
    """A compiled computation: its regions, and the steps left to XLA, in running order."""

    inputs: Sequence[Variable]
    parts: Sequence[Region | Step]
    outputs: Sequence[Variable]


def compile_regions(backend: JobBackend, device: str, computation: Computation) -> Schedule:
    """Puts a region in place of each group of steps that `device` can run in one call."""

    def can_join(step: Step) -> bool:
        return why_cannot_join(backend, step) is None

    inputs, steps, outputs = plan_operators(backend, device, computation)
    constants = Constants(steps, can_join)
    steps = [step for step in steps if step not in constants.steps]
    copied = () if isinstance(backend, GlueBackend) else operands_to_copy(steps, outputs)
    wanted, parts = set(outputs), list[Region | Step]()
    for number, group in reversed(list(enumerate(partition(steps, can_join, copied)))):
        is_region = number % 2 == 1 and group
        parts[:0] = _join(backend, device, group, wanted, constants) if is_region else group
        wanted.update(x for step in group for x in step.inputs)
    return Schedule(inputs, remove_dead_code([*constants.steps, *parts], outputs), outputs)


def why_cannot_join(backend: JobBackend, step: Step) -> str | None:
    """Why a step that is not an operator cannot be part of a region, if it cannot."""
    return backend.why_not_glue(step) if isinstance(backend, GlueBackend) else why_not_free(step)


def _join(
    backend: JobBackend,
    device: str,
    steps: Sequence[Step],
    wanted: Collection[Variable],
    constants: Constants,
) -> list[Region | Step]:
    """The steps' region, and those of them that XLA repeats. `wanted` is what is read later."""
    every, values = constants.fold_for(steps)
    outputs = [x for step in steps for x in step.outputs if x in wanted]
    if isinstance(backend, GlueBackend):
        job, inputs = join_with_glue(backend, device, every, values, outputs)
        return [Region(backend, device, steps, job, inputs, outputs)]
    region = Region(backend, device, steps, *join_without_glue(every, values, outputs))
    return [region, *(step for step in steps if step.job is None)]
