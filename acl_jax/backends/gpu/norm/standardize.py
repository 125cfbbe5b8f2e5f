"""Plans layer, RMS, group and instance norm, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.activation import describe_activation
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Argument, Launch
from acl_jax.backends.gpu.program import Program, declarations, divisor, divisors, program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.teams import Teams
from acl_jax.backends.gpu.walk import LANES, enough_items
from acl_jax.backends.shapes.norm import wanted_gradients
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.core.job import Buffer
from acl_jax.tensor.statistics import Extents

_FEWEST_SUMMED = 16  # pixels or rows for an item that writes sums
_LONGEST_SLAB = 128  # pixels; its sums are about its first pixel, which may be an outlier


class _Planner:
    """Plans a norm or its adjoint, whose last operand is the residual or the cotangent."""

    def __init__(self, call: Call, target: Target) -> None:
        self.call, self.target, self.is_adjoint = call, target, call.name.endswith("adjoint")
        self.x, gamma, beta, last = call.operands
        self.gamma, self.beta, self.last = (each or self.x for each in (gamma, beta, last))
        statistics = call.options["statistics"]
        self.extents: Extents = statistics.extents(self.x.shape)
        self.function, numbers = describe_activation(call)
        self.fields: dict[str, Any] = {
            "centres": statistics.centres,
            "epsilon": statistics.epsilon,
            "has_gamma": gamma is not None,
            "has_beta": beta is not None,
            "has_residual": last is not None and not self.is_adjoint,
            **numbers,
        }
        self.results = wanted_gradients(call, 3) if self.is_adjoint else [call.result]

    def _program(self, file: str, lanes: int, teams: Teams, **macros: int) -> Program:
        packing = {"LANES": lanes, "PACKED": lanes > 1}
        return program(
            self.call, file, ACTIVATION=self.function, **packing, **teams.macros, **macros
        )

    def over_rows(self) -> list[Launch]:
        samples, _, groups, members = self.extents
        lanes, rows = 1 if members % LANES else LANES, samples * groups
        length = members // lanes
        teams = Teams.for_reductions(self.target, rows, length)
        source = self._program("row_norm", lanes, teams)
        wanted = ceil_div(enough_items(self.target), groups * length)
        runs = min(wanted, ceil_div(samples, _FEWEST_SUMMED))
        plan = self.fields | {"rows": rows, "length": length, "groups": divisor(groups)}
        plan["runs"] = runs
        buffers: list[Argument] = [self.x, self.gamma, self.beta, self.last, self.call.result]
        if not self.is_adjoint:
            return [teams.spread(Launch(source, "row_norm", rows, buffers, plan))]

        kept = Buffer(rows * declarations("row_norm").size("Moments"))
        buffers = [self.x, self.gamma, self.last, self.results[0] or Buffer(self.x.nbytes), kept]
        launches = [teams.spread(Launch(source, "row_norm_adjoint", rows, buffers, plan))]
        if any(self.results[1:]):
            sums = Buffer(4 * runs * 2 * self.extents.channels)
            buffers = [self.x, self.last, kept, sums]
            launches.append(Launch(source, "sum_columns", runs * groups * length, buffers, plan))
            launches.append(self._add_up(sums, runs, first_row=0, rows=2))
        return launches

    def over_pixels(self) -> list[Launch]:
        (samples, pixels, _, members), channels = self.extents, self.extents.channels
        lanes = 1 if channels % LANES else LANES
        packs, vectors = channels // lanes, samples * channels
        affordable = samples * pixels * packs // enough_items(self.target)
        slab_pixels = min(max(affordable, _FEWEST_SUMMED), _LONGEST_SLAB)
        slabs = ceil_div(pixels, slab_pixels)
        teams = Teams.for_reductions(self.target, vectors, slabs)
        source = self._program("group_norm", lanes, teams, ADJOINT=self.is_adjoint)
        plan = self.fields | divisors(packs=packs, pixels=pixels, slabs=slabs)
        plan |= {"samples": samples, "channels": channels, "members": members}
        plan["slab_pixels"] = slab_pixels

        def launch(kernel: str, items: int, *buffers: Argument) -> Launch:
            return Launch(source, kernel, items, buffers, plan)

        declared = declarations("group_norm")
        size, rows = declared.size("Sums"), declared.constant("SAMPLE_ROWS")
        sums, merged, own = (Buffer(vectors * n) for n in (size * slabs, size, 4 * rows))
        launches = [
            launch("sum_group_slabs", samples * slabs * packs, self.x, self.last, sums),
            teams.spread(launch("merge_group_slabs", vectors, sums, merged)),
            launch("merge_groups", vectors, merged, self.gamma, self.beta, own),
        ]
        if result := self.results[0]:
            items = samples * pixels * packs
            launches.append(launch("apply_groups", items, self.x, self.last, own, result))
        if any(self.results[1:]):
            launches.append(self._add_up(own, samples, declared.constant("OF_GAMMA"), rows))
        return launches

    def _add_up(self, sums: Buffer, count: int, first_row: int, rows: int) -> Launch:
        """The gradients of gamma and beta, from two adjacent rows of `[count, rows, channels]`."""
        channels = self.extents.channels
        teams = Teams.for_reductions(self.target, channels, count, "totals")
        plan = {
            "offset": first_row * channels,
            "count": count,
            "pitch": rows * channels,
            "channels": channels,
        }
        totals: Sequence[Operand | Buffer] = [x or Buffer(4 * channels) for x in self.results[1:]]
        source = program(self.call, "norm_totals", **teams.macros)
        return teams.spread(Launch(source, "norm_totals", channels, [sums, *totals], plan))


@implements(
    "standardize",
    "standardize_adjoint",
    why_unsupported=unless_dtype(*FLOATS),
    views="none",
    widen=True,
)
def plan_standardize(call: Call, target: Target) -> list[Launch]:
    planner = _Planner(call, target)
    return planner.over_rows() if planner.extents.pixels == 1 else planner.over_pixels()
