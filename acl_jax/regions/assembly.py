"""Regions on a back end with glue kernels. Glue stays a formula until something needs it stored."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from acl_jax.core.job import Buffer, Job
from acl_jax.regions.formula import Formula
from acl_jax.regions.glue import OVERWRITING, GlueBackend, GlueKernels
from acl_jax.regions.joining import Joiner
from acl_jax.regions.steps import Step, Variable

_CHEAP_READS = 2  # whole tensors that a formula may read, and still be computed by each user


def join_with_glue(
    backend: GlueBackend,
    device: str,
    steps: Sequence[Step],
    values: Mapping[Variable, np.ndarray],
    outputs: Collection[Variable],
) -> tuple[Job, list[Variable]]:
    """One job that computes `outputs`, and the variables for its inputs."""
    joiner = Joiner(values)
    kernels = backend.glue_kernels(device, joiner.launches, steps[-1].request)
    assembly = _Assembly(joiner, kernels, steps, outputs)
    for step in steps:
        assembly.add(step)
    kernels.finish(buffers := assembly.output_buffers())
    return joiner.finish(buffers)


class _Assembly:
    """Follows a region's steps in order, with a formula for each variable that is still needed."""

    def __init__(
        self,
        joiner: Joiner,
        kernels: GlueKernels,
        steps: Sequence[Step],
        outputs: Collection[Variable],
    ) -> None:
        self.joiner, self.kernels, self.outputs = joiner, kernels, dict.fromkeys(outputs)
        self.uses = collections.Counter([*(x for step in steps for x in step.inputs), *outputs])
        self.live: dict[Variable, Formula] = {}
        self.overwritten: set[Buffer | None] = set()  # the inputs that become outputs

    def add(self, step: Step) -> None:
        operands = [self._store(x) if step.job else self._formula(x) for x in step.inputs]
        for x in step.inputs:
            self.uses[x] -= 1
            if not self.uses[x]:
                del self.live[x]
        if step.name in OVERWRITING:
            operands = self._with_own_first(operands, step.outputs[0])
        if step.job:
            results = self._add_job(step.job, operands, step.outputs)
        else:
            results = self.kernels.translate(step, operands)
        for x, formula in zip(step.outputs, results, strict=True):
            if x in self.outputs or (self.uses[x] > 1 and _large_reads(formula) > _CHEAP_READS):
                formula = self.kernels.store(formula)
            if self.uses[x]:
                self.live[x] = formula

    def output_buffers(self) -> list[Buffer]:
        """A buffer of its own for each output. One that is an input or a repeat is copied."""
        buffers: dict[Buffer, None] = {}
        for formula in map(self.live.__getitem__, self.outputs):
            is_given = (
                self.joiner.is_given(formula.buffer) and formula.buffer not in self.overwritten
            )
            is_taken = is_given or formula.buffer in buffers
            buffers[_buffer(self.kernels.copy(formula) if is_taken else formula)] = None
        return list(buffers)

    def _formula(self, x: Variable) -> Formula:
        if x not in self.live:
            value = self.joiner.values.get(x)
            if value is not None and value.size == 1:
                self.live[x] = Formula.number(value.reshape(()), x.dtype, x.shape)
            else:
                self.live[x] = Formula.dense(self.joiner.add_given(x), x.shape, x.dtype)
        return self.live[x]

    def _store(self, x: Variable) -> Formula:
        formula = self._formula(x)
        if formula.is_undefined:
            return Formula.fresh(x.shape, x.dtype)
        self.live[x] = self.kernels.store(formula)
        return self.live[x]

    def _with_own_first(self, operands: list[Formula], result: Variable) -> list[Formula]:
        """The operands, the first of them in a buffer that may become `result`."""
        first, *others = operands
        buffer, given = first.buffer, self.joiner.input_in(first.buffer)
        can_return = given and given.dtype == result.dtype and result in self.outputs
        is_kept = self.joiner.is_given(buffer) and not can_return
        if buffer is None or is_kept or any(buffer in x.reads for x in self.live.values()):
            return [self.kernels.copy(first), *others]
        self.overwritten.add(buffer)
        return [first, *(self.kernels.copy(x) if buffer in x.reads else x for x in others)]

    def _add_job(
        self, job: Job, operands: list[Formula], outputs: Sequence[Variable]
    ) -> list[Formula]:
        for index in job.aliases:
            others = [*self.live.values(), *operands[:index], *operands[index + 1 :]]
            buffer = operands[index].buffer
            is_read = any(buffer in other.reads for other in others)
            if is_read or self.joiner.is_given(buffer):
                operands[index] = self.kernels.copy(operands[index])
        buffers = self.joiner.append(job, list(map(_buffer, operands)))
        return [Formula.dense(b, x.shape, x.dtype) for b, x in zip(buffers, outputs, strict=True)]


def _buffer(stored: Formula) -> Buffer:
    assert stored.buffer is not None
    return stored.buffer


def _large_reads(formula: Formula) -> int:
    """How many tensors of about its own size a formula reads."""
    return sum(a.buffer is not None and a.buffer.nbytes >= formula.size for a in formula.accesses)
