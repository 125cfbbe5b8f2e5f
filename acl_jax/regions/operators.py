"""Plans the operators: puts in place of each its jobs, and the `lax` steps around those."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import ClosedJaxpr, Primitive

from acl_jax.core.backend import Implementation, Selection, select
from acl_jax.core.call import Call, Shaped
from acl_jax.core.invocation import Invocation
from acl_jax.core.job import Job, JobBackend
from acl_jax.core.lowering import abstract_call, emit_operator, trace_bare
from acl_jax.core.naming import planning
from acl_jax.ir.dead_code import remove_dead_code
from acl_jax.regions.halves import run_in_float16
from acl_jax.regions.reading import append_steps
from acl_jax.regions.steps import Computation, Step, Variable

# Stands for a job while an operator is traced. JAX caches parameters, so the job is not one.
_job = Primitive("acl_job")
_job.multiple_results = True
_job.def_abstract_eval(lambda *arrays, index, results: results)


def plan_operators(backend: JobBackend, device: str, computation: Computation) -> Computation:
    """Replaces each operator that runs on `device` by steps, of which some have a `job`."""
    steps, replaced = list[Step](), dict[Variable, Variable]()
    for step in computation.steps:
        step = dataclasses.replace(step, inputs=tuple(replaced.get(x, x) for x in step.inputs))
        invocation = step.invocation
        selection = _select(backend, invocation, step.inputs) if invocation else None
        if invocation and selection and (selection.backend, selection.device) == (backend, device):
            with planning(step.scope):
                jaxpr, jobs = trace_jobs(selection, invocation, step.inputs, step.request.storage)
            own: list[Step] = []
            results = append_steps(own, jaxpr, step.inputs, step.request, step.scope, step.origin)
            steps += [_with_job(each, jobs) for each in own]
            replaced.update(zip(step.outputs, results, strict=True))
        else:
            steps.append(step)
    outputs = [replaced.get(x, x) for x in computation.outputs]
    return Computation(computation.inputs, remove_dead_code(steps, outputs), outputs)


def _select(
    backend: JobBackend, invocation: Invocation, args: Sequence[Shaped]
) -> Selection | None:
    if invocation.vmap_axes:  # which makes a loop of it
        return None
    return select(invocation.backend, abstract_call(invocation, args), backend.platform)


def _with_job(step: Step, jobs: Sequence[Job]) -> Step:
    is_job = step.name == _job.name
    return dataclasses.replace(step, job=jobs[step.params["index"]]) if is_job else step


def trace_jobs(
    selection: Selection, invocation: Invocation, types: Sequence[Shaped], storage: str = "float32"
) -> tuple[ClosedJaxpr, list[Job]]:
    """Plans one operator. Returns a jaxpr with an `acl_job` equation for each job, and the jobs."""
    backend, jobs = selection.backend, list[Job]()
    assert isinstance(backend, JobBackend)

    def record(implementation: Implementation, call: Call) -> list[jax.Array]:
        job, arrays = backend.job(call)
        jobs.append(job)
        results = tuple(jax.core.ShapedArray(r.shape, r.dtype) for r in job.output_types(call))
        return list(_job.bind(*arrays, index=len(jobs) - 1, results=results))

    def run(invocation: Invocation, args: Sequence[jax.Array]) -> list[jax.Array]:
        return emit_operator(selection._replace(run=record), invocation, args)

    def operator(*args: jax.Array) -> list[jax.Array]:
        if storage == "float16":
            return run_in_float16(selection.implementation, run, invocation, args)
        return run(invocation, args)

    return trace_bare(operator, types), jobs
