"""Turns formulas into launches of `glue.cl`."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import GpuBackend
from acl_jax.backends.gpu.glue.interpreter import interpret
from acl_jax.backends.gpu.glue.merging import Task, merge
from acl_jax.backends.gpu.glue.programs import (
    LANES,
    LARGE,
    bits_of,
    generate,
    is_packed,
    roots_of,
    together,
)
from acl_jax.backends.gpu.glue.reductions import LARGEST_GROUP, Reduction, share_out
from acl_jax.backends.gpu.glue.spellings import FLOATS, computed_as, spell
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import Program, divisor, element
from acl_jax.core import job
from acl_jax.regions.formula import Formula, merge_axes
from acl_jax.regions.glue import GlueKernels

_LONGEST_TURN = 256  # updates that one item scatters in order, where it has another way
_MERGED_RUNS = 8  # of a sort, in each launch


class Kernels(GlueKernels):
    """Makes launches of `glue.cl`'s kernels."""

    def __init__(
        self, backend: GpuBackend, device: str, launches: list[job.Launch], interprets: bool
    ) -> None:
        super().__init__(launches)
        self.interprets = interprets
        self.backend, self.device, self.target = backend, device, backend.target(device)

    def copy(self, formula: Formula) -> Formula:
        if self.interprets:
            return super().copy(formula)
        return self._put_off(formula, Formula.fresh(formula.shape, formula.dtype))

    def _put_off(self, formula: Formula, result: Formula, how: Reduction | None = None) -> Formula:
        """Leaves a task among the launches, for `finish`."""
        self.launches.append(Task(dict.fromkeys(result.reads, formula), how))
        return result

    def finish(self, outputs: Collection[job.Buffer]) -> None:
        merged = merge(self.launches, outputs)
        self.launches[:] = [self._launch(x) if isinstance(x, Task) else x for x in merged]

    def _launch(self, task: Task) -> Launch:
        if task.reduction:
            return self._reduce(task, task.reduction)
        (first, formula), *_ = task.formulas.items()
        view = Formula.dense(first, formula.shape, formula.dtype)
        return self._map(task.formula, view, list(task.formulas))

    def write(self, formula: Formula, view: Formula) -> None:
        self.launches.append(self._map(formula, view, view.reads))

    def _map(self, formula: Formula, view: Formula, results: Sequence[job.Buffer]) -> Launch:
        """Each result is written where `view` is in its own buffer."""
        accesses = [*formula.accesses, *view.accesses]
        axes = merge_axes(formula.shape, [access.strides for access in accesses])
        if self.interprets and (launch := interpret(formula, accesses, axes, self.target)):
            return self._with_group(launch)
        packed = [is_packed(access, index, axes) for index, access in enumerate(accesses)]
        lanes = LANES if packed[-1] and formula.size >= LARGE else 1
        source, plan = generate(formula, accesses, axes, packed if lanes > 1 else None)
        items, buffers = formula.size // lanes, [*formula.reads, *results]
        return self._with_group(Launch(source, "map", items, buffers, {"items": items, **plan}))

    def scatter(
        self, updates: Formula, view: Formula, offsets: Formula, name: str, apart: Sequence[int]
    ) -> None:
        """Combines each update, by the operation `name`, with the element `offsets` on in `view`.

        An empty name replaces it, and a negative offset drops the update. Updates that differ in
        one of the axes `apart` never meet.
        """
        order = [*apart, *(axis for axis in range(len(view.shape)) if axis not in apart)]
        pair = together([updates, offsets]).arrange(order)
        accesses, dtype = [*pair.accesses, *view.arrange(order).accesses], updates.dtype
        items = math.prod(view.shape[axis] for axis in apart)
        is_slow = view.size // items > _LONGEST_TURN and items < self.target.resident_items
        is_racing = is_slow and not self.target.is_cpu and (dtype.itemsize == 4 or not name)
        items = view.size if is_racing else items
        macros: dict[str, int | str] = {
            "ATOMIC": is_racing and bool(name),
            "RESULT": element(dtype),
        }
        macros["VALUE"], macros["PLACE"] = (f"t{root}" for root in roots_of(pair))
        macros["UPDATE(a, b)"] = f"({spell(name, ['(a)', '(b)'], dtype, dtype) if name else 'b'})"
        axes = merge_axes(pair.shape, [access.strides for access in accesses])
        source, plan = generate(pair, accesses, axes, None, **macros)
        plan |= {"items": items, "count": view.size // items}
        self._add(Launch(source, "scatter", items, [*pair.reads, *view.reads], plan))

    def sort(self, keys: Formula) -> Formula:
        """The positions that sort the last axis, stably. The first axis counts keys of uint64."""
        (count, *shape), length = keys.shape, keys.shape[-1]
        order, stored, run = Formula.fresh(tuple(shape), np.int32), self.store(keys), 1
        while run == 1 or run < length:
            earlier, order = order, Formula.fresh(order.shape, order.dtype)
            plan = {"items": order.size, "keys": count, "length": divisor(length)}
            plan |= {"run": divisor(run), "runs": _MERGED_RUNS}
            buffers = [*stored.reads, *earlier.reads, *order.reads]
            self._add(
                Launch(Program.of("sort", keys.size), "merge_runs", order.size, buffers, plan)
            )
            run *= _MERGED_RUNS
        return order

    def _with_group(self, launch: Launch) -> Launch:
        return self.backend.assign_groups(self.device, [launch], self.target.replace())[0]

    def _add(self, launch: Launch) -> None:
        self.launches.append(self._with_group(launch))

    def reduce(self, formula: Formula, axes: Sequence[int], name: str, identity: float) -> Formula:
        """Combines the elements along `axes` by the operation `name`, always in the same order."""
        kept = [axis for axis in range(len(formula.shape)) if axis not in axes]
        shape, dtype = tuple(formula.shape[axis] for axis in kept), formula.dtype
        formula = formula.arrange([*kept, *sorted(axes)])
        if formula.size == math.prod(shape):
            return formula.arrange(range(len(kept)))
        wide = np.dtype(np.float32) if dtype in FLOATS else dtype
        formula, reduction = share_out(formula, len(kept), name, wide, identity, self.target)
        result = self._put_off(formula, Formula.fresh((reduction.parts, *shape), wide), reduction)
        return self.reduce(result, [0], name, identity).convert(dtype)

    def _reduce(self, task: Task, how: Reduction) -> Launch:
        formula, wide = task.formula, how.dtype
        accesses = formula.accesses
        walk = merge_axes(formula.shape, [access.strides for access in accesses])
        packed = [is_packed(access, index, walk) for index, access in enumerate(accesses)]
        source, plan = generate(
            formula,
            accesses,
            walk,
            packed if how.lanes > 1 else None,
            RESULT=element(wide),
            TOTAL=computed_as(wide),
            RESULT_COUNT=len(task.formulas),
            WIDTH=how.lanes if how.is_across else 1,
            LARGEST_GROUP=LARGEST_GROUP,
            **{"COMBINE(a, b)": f"({spell(how.name, ['(a)', '(b)'], wide, wide)})"},
        )
        launch = Launch(source, "reduce", 1, [*formula.reads, *task.formulas], {})
        limit = min(LARGEST_GROUP, self.backend.largest_group(self.device, launch))
        group = 1 << (limit.bit_length() - 1)
        team = min(how.team, group)
        plan |= {
            "items": how.parts * how.outputs,
            "outputs": divisor(how.outputs),
            "count": how.steps,
            "run": ceil_div(how.steps, how.parts),
            "team": team,
            "apart": group // team if how.is_across else 1,
            "identity": bits_of(Formula.number(how.identity, wide).terms[0]),
        }
        items = ceil_div(how.parts * how.outputs, group // team) * group
        return launch.replace(items=items, plan=plan, group=group)
