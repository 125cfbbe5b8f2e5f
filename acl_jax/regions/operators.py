"""Replaces each operator that the device can run by its job, and the `lax` around that."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from acl_jax.backends.gpu.backend import GpuBackend
from acl_jax.core.backend import Implementation, Selection, select
from acl_jax.core.call import Call, buffer_types
from acl_jax.core.job import Job
from acl_jax.core.lowering import bare_jaxpr, expand, outline
from acl_jax.regions.halves import in_float16
from acl_jax.regions.steps import Program, Step, Variable, inline, needed

# Stands for a job while an operator is traced. JAX caches parameters, so the job is not one.
_job = Primitive("acl_job")
_job.multiple_results = True
_job.def_abstract_eval(lambda *arrays, index, results: results)


def with_jobs(backend: GpuBackend, device: str, program: Program) -> Program:
    steps, replaced = list[Step](), dict[Variable, Variable]()
    for step in program.steps:
        step = dataclasses.replace(step, inputs=tuple(replaced.get(x, x) for x in step.inputs))
        selection = _selection(backend, step)
        if selection and selection.backend is backend and selection.device == device:
            results = _expanded(backend, selection, step, steps)
            replaced.update(zip(step.outputs, results, strict=True))
        else:
            steps.append(step)
    outputs = [replaced.get(x, x) for x in program.outputs]
    return Program(program.inputs, needed(steps, outputs), outputs)


def _selection(backend: GpuBackend, step: Step) -> Selection | None:
    invocation = step.params.get("invocation")
    if invocation is None or invocation.lanes:
        return None
    return select(invocation.backend, outline(invocation, step.inputs), backend.platform)


def _expanded(
    backend: GpuBackend, selection: Selection, step: Step, steps: list[Step]
) -> list[Variable]:
    jobs: list[Job] = []

    def record(implementation: Implementation, call: Call) -> Any:
        job, arrays = backend.job(call)
        jobs.append(job)
        results = tuple(jax.core.ShapedArray(r.shape, r.dtype) for r in buffer_types(call.results))
        return _job.bind(*arrays, index=len(jobs) - 1, results=results)

    def run(invocation: Any, args: Sequence[Any]) -> list[Any]:
        return expand(selection._replace(run=record), invocation, args)

    def operator(*args: Any) -> list[Any]:
        if step.request.storage == "float16":
            return in_float16(selection.implementation, run, step.params["invocation"], args)
        return run(step.params["invocation"], args)

    own: list[Step] = []
    results = inline(bare_jaxpr(operator, step.inputs), step.inputs, step.request, step.scope, own)
    for each in own:
        is_job = each.name == _job.name
        steps.append(dataclasses.replace(each, job=jobs[each.params["index"]]) if is_job else each)
    return results
