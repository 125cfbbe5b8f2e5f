"""Turns formulas into launches of `glue.cl`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import GpuBackend
from acl_jax.backends.gpu.glue.interpreter import interpret
from acl_jax.backends.gpu.glue.programs import LANES, bits_of, generate, rank_for
from acl_jax.backends.gpu.glue.spellings import FLOATS, computed_as, spell
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import Program, divisor, element
from acl_jax.backends.gpu.target import SECTOR
from acl_jax.core import job
from acl_jax.regions.formula import Access, Formula, Number, Shape, apply_elementwise, merge_axes
from acl_jax.regions.glue import GlueKernels

_ARGUMENT_BYTES = 920  # of OpenCL's 1024, less what every plan has
_MAX_TERMS = 96  # of one kernel, which bounds the time that it takes to build
_LARGE = 1 << 14  # elements; for fewer, a more specialized program is not worth building
_LONGEST_RUN = 128  # elements that one item adds up, which bounds both its time and its error
_SHORTEST_RUN = 4  # elements that make one more item worth its share of the merging
_LONGEST_TURN = 256  # updates that one item scatters in order, where it has another way
_MERGED_RUNS = 8  # of a sort, in each launch


def fits(formula: Formula) -> bool:
    """Whether one kernel can compute it."""
    rank = rank_for(sum(length > 1 for length in formula.shape))
    numbers = sum(isinstance(term, Number) for term in formula.terms)
    # Each axis has a divisor of three words. Each access, and the result, has a stride for each
    # axis, an offset and a pointer.
    words = 3 * rank + (rank + 2) * (len(formula.accesses) + 1) + numbers
    return 8 * words <= _ARGUMENT_BYTES and len(formula.terms) <= _MAX_TERMS


class Kernels(GlueKernels):
    """Makes launches of `glue.cl`'s kernels."""

    def __init__(
        self, backend: GpuBackend, device: str, launches: list[job.Launch], interprets: bool
    ) -> None:
        super().__init__(launches)
        self.interprets = interprets
        self.backend, self.device, self.target = backend, device, backend.target(device)

    def write(self, formula: Formula, view: Formula) -> None:
        accesses = [*formula.accesses, *view.accesses]
        axes = merge_axes(formula.shape, [access.strides for access in accesses])
        if self.interprets and (launch := interpret(formula, accesses, axes, self.target)):
            self._add(launch)
            return
        packed = [_is_packed(access, index, axes) for index, access in enumerate(accesses)]
        lanes = LANES if packed[-1] and formula.size >= _LARGE else 1
        source, plan = generate(formula, accesses, axes, packed if lanes > 1 else None)
        items = formula.size // lanes
        self._add(Launch(source, "map", items, _buffers(accesses), {"items": items, **plan}))

    def scatter(
        self, updates: Formula, view: Formula, offsets: Formula, name: str, apart: Sequence[int]
    ) -> None:
        """Combines each update, by the operation `name`, with the element `offsets` on in `view`.

        An empty name replaces it, and a negative offset drops the update. Updates that differ in
        one of the axes `apart` never meet.
        """
        order = [*apart, *(axis for axis in range(len(view.shape)) if axis not in apart)]
        pair = apply_elementwise("pair", updates.dtype, updates, offsets).arrange(order)
        accesses, dtype = [*pair.accesses, *view.arrange(order).accesses], updates.dtype
        items = math.prod(view.shape[axis] for axis in apart)
        is_slow = view.size // items > _LONGEST_TURN and items < self.target.resident_items
        is_racing = is_slow and not self.target.is_cpu and (dtype.itemsize == 4 or not name)
        items = view.size if is_racing else items
        macros: dict[str, int | str] = {"ATOMIC": is_racing and bool(name)}
        macros["UPDATE(a, b)"] = f"({spell(name, ['(a)', '(b)'], dtype, dtype) if name else 'b'})"
        axes = merge_axes(pair.shape, [access.strides for access in accesses])
        source, plan = generate(pair, accesses, axes, None, **macros)
        plan |= {"items": items, "count": view.size // items}
        self._add(Launch(source, "scatter", items, _buffers(accesses), plan))

    def sort(self, keys: Formula) -> Formula:
        """The positions that sort the last axis, stably. The first axis counts keys of uint64."""
        (count, *shape), length = keys.shape, keys.shape[-1]
        order, stored, run = Formula.fresh(tuple(shape), np.int32), self.store(keys), 1
        while run == 1 or run < length:
            earlier, order = order, Formula.fresh(order.shape, order.dtype)
            plan = {"items": order.size, "keys": count, "length": divisor(length)}
            plan |= {"run": divisor(run), "runs": _MERGED_RUNS}
            buffers = _buffers([*stored.accesses, *earlier.accesses, *order.accesses])
            self._add(
                Launch(Program.of("sort", keys.size), "merge_runs", order.size, buffers, plan)
            )
            run *= _MERGED_RUNS
        return order

    def _add(self, launch: Launch) -> None:
        self.launches += self.backend.assign_groups(self.device, [launch], self.target.replace())

    def reduce(
        self, formula: Formula, axes: Sequence[int], name: str, identity: ArrayLike
    ) -> Formula:
        """Combines the elements along `axes` by the operation `name`, always in the same order."""
        kept = [axis for axis in range(len(formula.shape)) if axis not in axes]
        shape = tuple(formula.shape[axis] for axis in kept)
        formula = formula.arrange([*kept, *sorted(axes)])
        outputs = math.prod(shape)
        count, dtype = formula.size // outputs, formula.dtype
        if count == 1:
            return formula.arrange(range(len(kept)))

        accesses = formula.accesses
        walk = merge_axes(formula.shape, [access.strides for access in accesses])
        wide = np.dtype(np.float32) if dtype in FLOATS else dtype
        combine = spell(name, ["(a)", "(b)"], wide, wide)
        macros = {"COMBINE(a, b)": f"({combine})", "TOTAL": computed_as(wide)}
        source, plan = generate(formula, accesses, walk, None, RESULT=element(wide), **macros)
        launch = Launch(source, "reduce", 1, [], {})
        room = source.declarations().constant("LARGEST_GROUP")
        limit = min(room, self.backend.largest_group(self.device, launch))
        group = 1 << (limit.bit_length() - 1)

        is_across = _is_across(formula, len(kept))
        team = self._team(outputs, count, group, is_across)
        parts = ceil_div(count, team * _LONGEST_RUN)
        result = Formula.fresh((parts, *shape), wide)
        plan = {
            "items": parts * outputs,
            **plan,
            "outputs": divisor(outputs),
            "count": count,
            "run": ceil_div(count, parts),
            "team": team,
            "apart": group // team if is_across else 1,
            "identity": bits_of(Formula.number(identity, wide).terms[0]),
        }
        items = ceil_div(parts * outputs, group // team) * group
        buffers = [*_buffers(accesses), result.buffer]
        self.launches.append(launch.replace(items=items, buffers=buffers, plan=plan, group=group))
        return self.reduce(result, [0], name, identity).convert(dtype)

    def _team(self, outputs: int, count: int, group: int, is_across: bool) -> int:
        """How many items of a work-group share one output."""
        team, enough = 1, self.target.resident_items
        while team < group and _SHORTEST_RUN * team < count:
            if is_across and outputs * team >= enough and count <= team * _LONGEST_RUN:
                break
            if is_across and group // team <= min(SECTOR, outputs):
                break  # fewer neighbours would waste most of each memory transaction
            team *= 2
        return team


def _is_across(formula: Formula, kept: int) -> bool:
    """Whether the elements that are adjacent in memory belong to different outputs."""
    largest = max(formula.accesses, key=lambda a: a.buffer.nbytes if a.buffer else 0, default=None)
    moving = [(abs(s), axis) for axis, s in enumerate(largest.strides if largest else ()) if s]
    return bool(moving) and min(moving)[1] < kept


def _is_packed(access: Access, index: int, axes: Sequence[tuple[int, Shape]]) -> bool:
    """Whether each item's lanes are adjacent and aligned."""
    if not axes or access.buffer is None or access.index is not None or axes[-1][1][index] != 1:
        return False
    counts = [axes[-1][0], access.offset, *(steps[index] for _, steps in axes[:-1])]
    return all(count % LANES == 0 for count in counts)


def _buffers(accesses: Sequence[Access]) -> list[job.Buffer]:
    return [access.buffer for access in accesses if access.buffer]
