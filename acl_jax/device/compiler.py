"""Compiles a whole jaxpr for the device: regions, loops, branches and the host's steps."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from acl_jax import compat
from acl_jax.backends.opencl.backend import OPENCL
from acl_jax.core.choice import Choice
from acl_jax.device.code import Code, Op, Place
from acl_jax.device.host import CALLBACK, HostWork
from acl_jax.graph.layers import has_layers
from acl_jax.graph.passes.declining import Mapped
from acl_jax.graph.pipeline import place, rewrite_in_floats
from acl_jax.graph.reading import read
from acl_jax.ir.jaxprs import all_equations
from acl_jax.regions.assembly import join_with_glue
from acl_jax.regions.compiler import Schedule, compile_regions
from acl_jax.regions.joining import Region
from acl_jax.regions.reading import equation_of, read_jaxpr
from acl_jax.regions.steps import Request, Step, Variable

# By the number that the runtime asks for. Each lasts as long as its program's `Code.host_work`.
HOST_WORK: weakref.WeakValueDictionary[int, HostWork] = weakref.WeakValueDictionary()
_MOST_INTERPRETED = 200  # equations: those of an eager operation, but not of a model
_Part = Region | HostWork | Step  # the step is a loop or a branch


def compile_program(jaxpr: ClosedJaxpr, choice: Choice) -> tuple[Code, list[Place]]:
    """The code, and the slots of its results."""
    is_small = next(itertools.islice(all_equations(jaxpr), _MOST_INTERPRETED, None), None) is None
    request = Request(choice, operator="a program of the OpenCL device", interprets=is_small)
    graph = rewrite_in_floats(read(jaxpr), choice, Mapped())
    if has_layers(graph):
        placed = place(graph, request)
        jaxpr = jax.make_jaxpr(lambda *arrays: placed.run(arrays, choice))(*jaxpr.in_avals)
    code = Code(len(jaxpr.in_avals))
    return code, _Writer(code, request).call(jaxpr, code.arguments)


class _Writer:
    """Each method is given slots of its own for the operands, and returns new ones."""

    def __init__(self, code: Code, request: Request) -> None:
        self.code, self.request, self.device = code, request, request.backend.device

    def call(self, jaxpr: compat.AnyJaxpr, operands: Sequence[Place]) -> list[Place]:
        schedule = compile_regions(OPENCL, self.device, read_jaxpr(jaxpr, self.request))
        parts, slots = self._parts(schedule), dict(zip(schedule.inputs, operands, strict=True))
        last: dict[Variable, _Part | None] = {x: part for part in parts for x in part.inputs}
        last |= dict.fromkeys(schedule.outputs)

        def take(variables: Sequence[Variable], user: _Part | None) -> list[Place]:
            """Empties the slots that are not needed again, so their arrays can be overwritten."""
            held = [
                slots.get(x) or self.code.table(np.asarray(x.value, x.dtype)) for x in variables
            ]
            taken = self.code.share(held)
            self.code.free([slots.pop(x) for x in list(slots) if last.get(x, user) is user])
            return taken

        for part in parts:
            slots.update(zip(part.outputs, self._run(part, take(part.inputs, part)), strict=True))
        return take(schedule.outputs, None)

    def _parts(self, schedule: Schedule) -> list[_Part]:
        """Joins the steps that the region compiler left: constants, and those for the host."""
        parts, wanted = list[_Part](), set(schedule.outputs)
        for kind, group in itertools.groupby(reversed(schedule.parts), _kind):
            members = list(group)[::-1]
            steps = [step for step in members if isinstance(step, Step)]
            outputs = [x for step in steps for x in step.outputs if x in wanted]
            if kind == "glue":
                parts[:0] = [self._join(steps, outputs)]
            elif kind == "host":
                parts[:0] = [self._leave_to_host(steps, outputs)]
            else:
                parts[:0] = map(HostWork.of_callback, steps) if kind == CALLBACK else members
            wanted.update(x for member in members for x in member.inputs)
        return parts

    def _join(self, steps: Sequence[Step], outputs: Sequence[Variable]) -> Region:
        read = (x for step in steps for x in step.inputs)
        values = {x: np.asarray(x.value, x.dtype) for x in read if x.value is not None}
        job, inputs = join_with_glue(OPENCL, self.device, steps, values, outputs)
        return Region(OPENCL, self.device, steps, job, inputs, outputs)

    def _leave_to_host(self, steps: Sequence[Step], outputs: Sequence[Variable]) -> HostWork:
        for step in steps:
            self.request.backend.warn_of_fallback(
                step.name, "the host", OPENCL.why_not_glue(step) or ""
            )
        made: Collection[Variable] = {x for step in steps for x in step.outputs}
        read = dict.fromkeys(x for step in steps for x in step.inputs)
        return HostWork.of_steps(
            steps, [x for x in read if x not in made and x.value is None], outputs
        )

    def _run(self, part: _Part, operands: list[Place]) -> list[Place]:
        if isinstance(part, Region):
            return self.code.run_job(part.job, operands)
        if isinstance(part, HostWork):
            HOST_WORK[id(part)] = part
            return self.code.run_on_host(part, id(part), operands)
        if part.name == "cond":
            return self._branch(equation_of(part).params["branches"], len(part.outputs), *operands)
        return self._loop(part, operands)

    def _branch(
        self, branches: Sequence[compat.AnyJaxpr], count: int, index: Place, *operands: Place
    ) -> list[Place]:
        code, labels, end = self.code, [Place() for _ in branches], Place()
        results = [Place() for _ in range(count)]
        code.add(Op.BRANCH, [index, np.dtype(np.int32).itemsize], labels)
        for label, branch in zip(labels, branches, strict=True):
            code.mark(label)
            code.move(results, self.call(branch, operands))
            code.add(Op.JUMP, [end])
        code.mark(end)
        return results

    def _loop(self, step: Step, operands: list[Place]) -> list[Place]:
        code, params, (top, body, end) = (
            self.code,
            equation_of(step).params,
            [Place() for _ in range(3)],
        )
        split = len(operands) - len(step.outputs)
        fixed, carried, tested = operands[:split], operands[split:], params.get("cond_nconsts", 0)
        counter = code.counter(params["length"]) if step.name == "scan" else None
        code.mark(top)
        if counter is None:
            (verdict,) = self.call(params["cond_jaxpr"], code.share([*fixed[:tested], *carried]))
            code.add(Op.BRANCH, [verdict, 1], [end, body])
        else:
            code.add(Op.REPEAT, [counter, end])
        code.mark(body)
        given = code.share([*fixed[tested:], *carried])
        code.free(carried)
        code.move(carried, self.call(params["body_jaxpr" if counter is None else "jaxpr"], given))
        code.add(Op.JUMP, [top])
        code.mark(end)
        code.free(fixed)
        return carried


def _kind(part: Region | Step) -> str:
    if isinstance(part, Region) or part.name in ("while", "cond"):
        return "ready"
    if part.name == "scan":  # the reader's have no rows
        fixed, carried = compat.scan_counts(equation_of(part).params)
        return "ready" if len(part.inputs) - fixed == carried == len(part.outputs) else "host"
    if part.name == CALLBACK:
        return CALLBACK
    return "host" if OPENCL.why_not_glue(part) else "glue"
