"""What a back end implements in order to run glue: the steps that are not our operators."""

from __future__ import annotations

import abc
from collections.abc import Collection, Sequence
from typing import Any

from acl_jax.core.job import Buffer, JobBackend, Launch
from acl_jax.regions.formula import Formula
from acl_jax.regions.steps import Request, Step

SCATTERS = ("scatter", *(f"scatter-{name}" for name in ("add", "sub", "mul", "min", "max")))
# These are given their first operand in a buffer that nothing else reads, and write into it.
OVERWRITING = ("dynamic_update_slice", *SCATTERS)


class GlueKernels(abc.ABC):
    """Makes the glue launches of one region, and appends them to `launches`."""

    def __init__(self, launches: list[Launch]) -> None:
        self.launches: list[Any] = launches

    @abc.abstractmethod
    def translate(self, step: Step, operands: Sequence[Formula]) -> list[Formula]:
        """The step's results. Each fits in one kernel, provided that the operands do."""

    @abc.abstractmethod
    def write(self, formula: Formula, view: Formula) -> None:
        """Computes `formula` into a strided part of a buffer."""

    @abc.abstractmethod
    def finish(self, outputs: Collection[Buffer]) -> None:
        """Completes `launches`, which until now may hold work that has been put off."""

    def copy(self, formula: Formula) -> Formula:
        """Computes `formula` into a new buffer."""
        result = Formula.fresh(formula.shape, formula.dtype)
        self.write(formula, result)
        return result

    def store(self, formula: Formula) -> Formula:
        """Computes `formula` into a new buffer, unless it already is the whole of one."""
        return formula if formula.buffer else self.copy(formula)


class GlueBackend(JobBackend):
    """A back end with kernels for glue. On any other, only free steps join a region's jobs."""

    plain_lax = "region"

    @abc.abstractmethod
    def why_not_glue(self, step: Step) -> str | None:
        """Why a step that is not an operator cannot be part of a region, if it cannot."""

    @abc.abstractmethod
    def glue_kernels(
        self, device: str, launches: list[Launch], request: Request
    ) -> GlueKernels: ...
