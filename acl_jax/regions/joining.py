"""Joins the jobs of a region's operators into one job. This knows buffers, and nothing of glue."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from acl_jax.core.job import Buffer, Job, JobBackend, Keep, Launch
from acl_jax.regions.steps import Step, Variable


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Steps that run as one custom call. `inputs` and `outputs` are in the order of the job's."""

    backend: JobBackend
    device: str
    steps: Sequence[Step]
    job: Job
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]

    def emit(self, keep: Keep, *arrays: jax.Array) -> list[jax.Array]:
        """Emits the custom call, under a JAX trace."""
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.outputs]
        operands = list(arrays)
        for source, target in self.job.aliases.items():  # XLA wants one shape for the two
            operands[source] = arrays[source].reshape(results[target].shape)
        return self.backend.emit(self.device, self.job, operands, results, keep)


class Joiner:
    """Collects one region's launches, inputs and tables. `values` are its constants."""

    def __init__(self, values: Mapping[Variable, np.ndarray]) -> None:
        self.values = values
        self.launches: list[Launch] = []
        self._operators = 0
        self._inputs: dict[Buffer, Variable] = {}
        self._tables: dict[Buffer, np.ndarray] = {}

    def add_input(self, x: Variable) -> Buffer:
        """A new buffer, in which XLA passes `x` on each call."""
        buffer = Buffer(x.nbytes)
        self._inputs[buffer] = x
        return buffer

    def add_given(self, x: Variable) -> Buffer:
        """A new buffer for a variable from outside the region: a table if it is a constant."""
        if x not in self.values:
            return self.add_input(x)
        buffer = Buffer(x.nbytes)
        self._tables[buffer] = self.values[x]
        return buffer

    def input_in(self, buffer: Buffer | None) -> Variable | None:
        return self._inputs.get(buffer) if buffer else None

    def is_given(self, buffer: Buffer | None) -> bool:
        return buffer in self._inputs or buffer in self._tables

    def append(self, job: Job, operands: Sequence[Buffer]) -> list[Buffer]:
        """Appends a job's launches with `operands` for its inputs, and returns its outputs."""
        own = dict(zip(job.inputs, operands, strict=True))
        self._operators += job.operators
        self.launches += _substitute(job.launches, own)
        return [own.get(buffer, buffer) for buffer in job.outputs]

    def finish(self, outputs: Sequence[Buffer]) -> tuple[Job, list[Variable]]:
        """The whole job, and the variables for its inputs."""
        launches = _substitute(self.launches, self._tables)
        used = {id(item) for launch in launches for item in launch.buffers} | set(map(id, outputs))
        inputs = [buffer for buffer in self._inputs if id(buffer) in used]
        return Job(launches, inputs, outputs, self._operators), [
            self._inputs[buffer] for buffer in inputs
        ]


def _substitute(
    launches: Sequence[Launch], replacements: Mapping[Buffer, Buffer | np.ndarray]
) -> list[Launch]:
    by_id = {id(buffer): new for buffer, new in replacements.items()}  # a table does not hash
    return [
        launch.replace(buffers=[by_id.get(id(item), item) for item in launch.buffers])
        for launch in launches
    ]
