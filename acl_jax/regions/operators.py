"""Plans the operators: puts in place of each its jobs, and the `lax` steps around those."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import Primitive

from acl_jax.core.backend import Implementation, Selection, select
from acl_jax.core.call import Call, buffer_types
from acl_jax.core.invocation import Invocation
from acl_jax.core.job import Job, JobBackend
from acl_jax.core.lowering import abstract_call, emit_operator, trace_bare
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
        selection = _select(backend, step)
        if selection and selection.backend is backend and selection.device == device:
            planned, results = plan_operator(selection, step)
            steps += planned
            replaced.update(zip(step.outputs, results, strict=True))
        else:
            steps.append(step)
    outputs = [replaced.get(x, x) for x in computation.outputs]
    return Computation(computation.inputs, remove_dead_code(steps, outputs), outputs)


def _select(backend: JobBackend, step: Step) -> Selection | None:
    invocation = step.invocation
    if invocation is None or invocation.vmap_axes:
        return None
    return select(invocation.backend, abstract_call(invocation, step.inputs), backend.platform)


def plan_operator(selection: Selection, step: Step) -> tuple[list[Step], list[Variable]]:
    """The steps that run one operator on the selected back end, and their results."""
    backend, invocation, jobs = selection.backend, step.invocation, list[Job]()
    assert isinstance(backend, JobBackend) and invocation is not None

    def record(implementation: Implementation, call: Call) -> list[jax.Array]:
        job, arrays = backend.job(call)
        jobs.append(job)
        results = tuple(jax.core.ShapedArray(r.shape, r.dtype) for r in buffer_types(call.results))
        return list(_job.bind(*arrays, index=len(jobs) - 1, results=results))

    def run(invocation: Invocation, args: Sequence[jax.Array]) -> list[jax.Array]:
        return emit_operator(selection._replace(run=record), invocation, args)

    def operator(*args: jax.Array) -> list[jax.Array]:
        if step.request.storage == "float16":
            return run_in_float16(selection.implementation, run, invocation, args)
        return run(invocation, args)

    jaxpr, steps = trace_bare(operator, step.inputs), list[Step]()
    results = append_steps(steps, jaxpr, step.inputs, step.request, step.scope, step.origin)
    return [
        dataclasses.replace(s, job=jobs[s.params["index"]]) if s.name == _job.name else s
        for s in steps
    ], results
