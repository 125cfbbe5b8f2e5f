"""Shrinks the tensors that pass between a job's launches, where the launches say that they may."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

from acl_jax.backends.cpu.launch import Launch
from acl_jax.core.call import Call
from acl_jax.core.job import Buffer, Job


def spare_casts(call: Call, job: Job, arrays: list[Any]) -> tuple[Job, list[Any]]:
    """Lets a widened call's job read and write bfloat16 arrays as they are, where it can."""
    sources = {id(wide): source for wide, source in call.widened}
    edges = [each for each, x in zip(job.inputs, arrays, strict=True) if id(x) in sources]
    if not edges:
        return job, arrays
    narrowed = narrow(job, [*edges, *job.outputs[: call.is_rounded]])
    changes = zip(job.inputs, narrowed.inputs, arrays, strict=True)
    return narrowed, [x if before is after else sources[id(x)] for before, after, x in changes]


def narrow(job: Job, edges: Iterable[Buffer] = ()) -> Job:
    """Stores in bfloat16 each temporary, or one of `edges`, that all its launches can take so."""
    willing = [each for each in job.launches if isinstance(each, Launch) and each.halves]
    if not willing:
        return job
    uses = count_uses(job)
    uses.subtract(map(id, edges))
    uses.subtract(id(launch.buffers[slot]) for launch in willing for slot in launch.halves)
    used = (launch.buffers[slot] for launch in willing for slot in launch.halves)
    halves = {
        id(x): Buffer(x.nbytes // 2) for x in used if isinstance(x, Buffer) and not uses[id(x)]
    }
    alike = [{id(each.buffers[s]) for s in each.halves} for each in willing if each.keeps_type]
    while mixed := [
        key for keys in alike if not keys <= halves.keys() for key in keys & halves.keys()
    ]:
        del halves[mixed[0]]

    def swapped(buffers: Iterable[Any]) -> list[Any]:
        return [halves.get(id(item), item) for item in buffers]

    def narrowed(launch: Any) -> Any:
        if not isinstance(launch, Launch) or not launch.halves:
            return launch
        left = {
            slot: x for slot, x in launch.halves.items() if id(launch.buffers[slot]) not in halves
        }
        types = {field: "bfloat16" for slot, field in launch.halves.items() if slot not in left}
        plan = dict(launch.plan, **types)
        return launch.replace(plan=plan, buffers=swapped(launch.buffers), halves=left)

    launches = list(map(narrowed, job.launches))
    return Job(launches, swapped(job.inputs), swapped(job.outputs), job.operators)


def overwrite_residuals(job: Job) -> Job:
    """Writes a result over a residual that nothing reads later, so half as much is fetched."""
    everywhere, left = count_uses(job), count_uses(job)
    launches, taken = [], dict[int, Buffer]()
    for launch in job.launches:
        if isinstance(launch, Launch) and launch.may_overwrite:
            residual, result = (launch.buffers[slot] for slot in launch.may_overwrite)
            if (
                isinstance(residual, Buffer)
                and isinstance(result, Buffer)
                and residual.nbytes == result.nbytes
                and left[id(residual)] == 1
                and left[id(result)] == everywhere[id(result)]
                and result not in (*job.inputs, *job.outputs)
            ):
                taken[id(result)] = taken.get(id(residual), residual)
        left.subtract(map(id, launch.buffers))
        launches.append(launch.replace(buffers=[taken.get(id(x), x) for x in launch.buffers]))
    return dataclasses.replace(job, launches=launches)


def count_uses(job: Job) -> collections.Counter[int]:
    """By `id`. Being an input or an output counts too."""
    used = (item for launch in job.launches for item in launch.buffers)
    return collections.Counter(map(id, (*job.inputs, *job.outputs, *used)))
