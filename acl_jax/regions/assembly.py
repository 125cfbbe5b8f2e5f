"""Joins a region's jobs and glue into one job."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from acl_jax.backends.gpu.backend import GpuBackend
from acl_jax.backends.gpu.glue.kernels import Kernels
from acl_jax.backends.gpu.glue.translation import translated
from acl_jax.core.job import Buffer, Job, Keep
from acl_jax.regions.constants import Constants
from acl_jax.regions.formula import Formula
from acl_jax.regions.steps import Step, Variable

_CHEAP_READS = 2  # whole tensors that a formula may read, and still be computed by each user


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    backend: GpuBackend
    device: str
    steps: Sequence[Step]
    job: Job
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]

    @property
    def launches(self) -> int:
        return len(self.job.launches)

    @property
    def resident_bytes(self) -> int:
        return sum(table.nbytes for table in self.job.tables)

    def run(self, keep: Keep, *arrays: Any) -> list[jax.Array]:
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.outputs]
        return self.backend.emit(self.device, self.job, arrays, results, keep)


def assembled(
    backend: GpuBackend,
    device: str,
    steps: Sequence[Step],
    wanted: Collection[Variable],
    constants: Constants,
) -> Region:
    """`wanted` holds whatever is read after the region."""
    outputs = [x for step in steps for x in step.outputs if x in wanted]
    every, values = constants.behind(steps)
    assembly = _Assembly(Kernels(backend, device), every, values, outputs)
    for step in every:
        assembly.add(step)
    job, inputs = assembly.finish()
    return Region(backend, device, steps, job, inputs, outputs)


class _Assembly:
    def __init__(
        self,
        kernels: Kernels,
        steps: Sequence[Step],
        values: dict[Variable, np.ndarray],
        outputs: Sequence[Variable],
    ) -> None:
        self.kernels, self.values, self.outputs = kernels, values, dict.fromkeys(outputs)
        self.uses = collections.Counter([*(x for step in steps for x in step.inputs), *outputs])
        self.live: dict[Variable, Formula] = {}
        self.inputs: dict[Buffer, Variable] = {}
        self.tables: dict[Buffer, np.ndarray] = {}

    def add(self, step: Step) -> None:
        operands = [self._stored(x) if step.job else self._formula(x) for x in step.inputs]
        for x in step.inputs:
            self.uses[x] -= 1
            if not self.uses[x]:
                del self.live[x]
        if step.job:
            results = self._run(step, operands)
        else:
            results = translated(self.kernels, step, operands)
        for x, formula in zip(step.outputs, results, strict=True):
            if x in self.outputs or (self.uses[x] > 1 and _reads(formula) > _CHEAP_READS):
                formula = self.kernels.stored(formula)
            if self.uses[x]:
                self.live[x] = formula

    def _formula(self, x: Variable) -> Formula:
        if x in self.live:
            return self.live[x]
        value = self.values.get(x)
        if value is not None and value.size == 1:
            self.live[x] = Formula.number(value.reshape(()), x.dtype, x.shape)
            return self.live[x]
        buffer = Buffer(x.nbytes)
        if value is None:
            self.inputs[buffer] = x
        else:
            self.tables[buffer] = value
        self.live[x] = Formula.dense(buffer, x.shape, x.dtype)
        return self.live[x]

    def _stored(self, x: Variable) -> Formula:
        formula = self._formula(x)
        if formula.is_undefined:
            return Formula.fresh(x.shape, x.dtype)
        self.live[x] = self.kernels.stored(formula)
        return self.live[x]

    def _run(self, step: Step, operands: list[Formula]) -> list[Formula]:
        job = step.job
        for index in job.aliases:
            others = [*self.live.values(), *operands[:index], *operands[index + 1 :]]
            buffer = operands[index].buffer
            is_read = any(a.buffer is buffer for other in others for a in other.accesses)
            if is_read or self._is_given(buffer):
                operands[index] = self.kernels.copied(operands[index])
        own = {id(buffer): x.buffer for buffer, x in zip(job.inputs, operands, strict=True)}
        for launch in job.launches:
            buffers = [own.get(id(item), item) for item in launch.buffers]
            self.kernels.launches.append(launch.replace(buffers=buffers))
        return [
            Formula.dense(own.get(id(buffer)) or buffer, x.shape, x.dtype)
            for buffer, x in zip(job.outputs, step.outputs, strict=True)
        ]

    def _is_given(self, buffer: Buffer | None) -> bool:
        return buffer in self.inputs or buffer in self.tables

    def finish(self) -> tuple[Job, list[Variable]]:
        """The job, and the variables for its inputs."""
        outputs: dict[Any, None] = {}
        for formula in map(self.live.__getitem__, self.outputs):
            is_taken = formula.buffer in outputs or self._is_given(formula.buffer)
            outputs[(self.kernels.copied(formula) if is_taken else formula).buffer] = None
        tables = {id(buffer): table for buffer, table in self.tables.items()}
        launches = [
            launch.replace(buffers=[tables.get(id(item), item) for item in launch.buffers])
            for launch in self.kernels.launches
        ]
        used = {id(item) for launch in launches for item in launch.buffers}
        inputs = [buffer for buffer in self.inputs if id(buffer) in used]
        return Job(launches, inputs, list(outputs)), [self.inputs[buffer] for buffer in inputs]


def _reads(formula: Formula) -> int:
    """How many tensors of about its own size it reads."""
    return sum(a.buffer is not None and a.buffer.nbytes >= formula.size for a in formula.accesses)
