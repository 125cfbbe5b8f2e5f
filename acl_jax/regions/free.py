"""Regions on a back end without glue kernels, where only free steps lie between the jobs.

A free step needs no launch: its result is its operand's buffer under another shape, or is
`lax.empty`. Nothing can be copied inside such a region, so XLA makes whatever copy is needed.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from acl_jax.core.job import Buffer, Job
from acl_jax.ir.primitives import IDENTITIES, PLACEMENTS
from acl_jax.regions.joining import Joiner
from acl_jax.regions.steps import Step, Variable


def why_not_free(step: Step) -> str | None:
    """Why a step that is not an operator needs a kernel, if it does."""
    if step.name in ("empty", *IDENTITIES, *PLACEMENTS) or _only_reshapes(step):
        return None
    return f"it has no kernel for {step.name}"


def _only_reshapes(step: Step) -> bool:
    if step.name not in ("reshape", "squeeze", "broadcast_in_dim", "transpose"):
        return False
    x = step.inputs[0]
    order = step.params.get("dimensions" if step.name == "reshape" else "permutation") or ()
    moved = [axis for axis in order if x.shape[axis] != 1]
    return x.size == step.outputs[0].size and moved == sorted(moved)


def _sources(steps: Sequence[Step]) -> dict[Variable, Variable]:
    """For each result of a free step, the operand whose buffer it is."""
    free = (step for step in steps if step.job is None and why_not_free(step) is None)
    return {y: x for step in free for y, x in zip(step.outputs, step.inputs, strict=False)}


def operands_to_copy(
    steps: Sequence[Step], outputs: Sequence[Variable]
) -> set[tuple[Step, Variable]]:
    """Each job and operand where the job overwrites a buffer that something may read afterwards."""
    sources = _sources(steps)
    bits = {step: 1 << number for number, step in enumerate(steps)}
    needs: dict[Variable, int] = collections.defaultdict(int)  # the steps that lead to each
    readers: dict[Variable, int] = collections.defaultdict(int)  # the steps that read each buffer
    for step in steps:
        earlier = functools.reduce(operator.or_, (needs[x] for x in step.inputs), bits[step])
        needs.update(dict.fromkeys(step.outputs, earlier))
        for x in () if sources.keys() & step.outputs else step.inputs:
            readers[_root(x, sources)] |= bits[step]
    returned = {_root(x, sources) for x in outputs}

    def is_read_later(step: Step, x: Variable) -> bool:
        buffer = _root(x, sources)
        is_read_twice = [_root(each, sources) for each in step.inputs].count(buffer) > 1
        return (
            buffer in returned or is_read_twice or bool(readers[buffer] & ~needs[step.outputs[0]])
        )

    overwritten = ((s, s.inputs[index]) for s in steps if s.job for index in s.job.aliases)
    return {(step, x) for step, x in overwritten if is_read_later(step, x)}


def _root(x: Variable, sources: Mapping[Variable, Variable]) -> Variable:
    """The variable whose buffer `x` has."""
    return _root(sources[x], sources) if x in sources else x


def join_without_glue(
    steps: Sequence[Step], values: Mapping[Variable, np.ndarray], wanted: Collection[Variable]
) -> tuple[Job, list[Variable], list[Variable]]:
    """One job for the steps, with its inputs and outputs. `wanted` is what is read afterwards.

    Only the results of jobs are outputs. XLA has to repeat the free steps that lead from those to
    what is wanted.
    """
    joiner, sources = Joiner(values), _sources(steps)
    undefined = {step.outputs[0] for step in steps if step.name == "empty"}
    made: dict[Variable, Buffer] = {}
    given: dict[Variable, Buffer] = {}

    root = functools.partial(_root, sources=sources)

    def buffer_of(x: Variable, is_overwritten: bool) -> Buffer:
        if x in made:
            return made[x]
        if x in undefined:
            return Buffer(x.nbytes)
        if is_overwritten:  # an input of its own, which XLA copies if anything else reads it
            return joiner.add_input(x)
        if x not in given:
            given[x] = joiner.add_given(x)
        return given[x]

    for step in steps:
        if job := step.job:
            operands = [buffer_of(root(x), i in job.aliases) for i, x in enumerate(step.inputs)]
            made.update(zip(step.outputs, joiner.append(job, operands), strict=True))

    read, contents = set(map(root, wanted)), {buffer: x for x, buffer in made.items()}
    # XLA learns that an input is overwritten only from its being an output too.
    outputs = {buffer: x for buffer, x in contents.items() if x in read or joiner.is_given(buffer)}
    return *joiner.finish(list(outputs)), list(outputs.values())
