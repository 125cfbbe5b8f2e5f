"""Runs operators, and the glue between them, as one job with one upload and one download.

`operators` plans each operator, `division` decides which steps go together, and `assembly` joins
their launches. Glue stays a `formula` for as long as it can, then becomes a kernel of `glue.cl`.
"""

from __future__ import annotations

from typing import Any

from acl_jax.backends.gpu.backend import GpuBackend
from acl_jax.backends.gpu.glue.translation import objection
from acl_jax.regions.assembly import assembled
from acl_jax.regions.constants import Constants
from acl_jax.regions.operators import with_jobs
from acl_jax.regions.partition import divided
from acl_jax.regions.steps import Program, needed

__all__ = ["merged", "objection"]


def merged(backend: GpuBackend, device: str, program: Program) -> Program:
    """See `Backend.merged`."""
    program = with_jobs(backend, device, program)
    constants = Constants(program.steps)
    stages = divided([step for step in program.steps if step not in constants.steps])
    wanted, parts = set(program.outputs), list[Any]()
    for number, steps in reversed(list(enumerate(stages))):
        if number % 2 == 0:
            parts[:0] = steps
        elif steps:
            parts.insert(0, assembled(backend, device, steps, wanted, constants))
        wanted.update(x for step in steps for x in step.inputs)
    return program._replace(steps=needed([*constants.steps, *parts], program.outputs))
