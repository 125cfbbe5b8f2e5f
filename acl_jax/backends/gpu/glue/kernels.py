"""Turns formulas into launches of `glue.cl`.

A program depends on which operations a formula has. Shapes, strides and numbers are in the plan.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import GpuBackend
from acl_jax.backends.gpu.glue.spellings import FLOATS, computed_as, spell
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import Program, divisor, element
from acl_jax.backends.gpu.target import SECTOR
from acl_jax.core import job
from acl_jax.regions.formula import Access, Formula, Number, Shape, Term, merge_axes
from acl_jax.regions.glue import GlueKernels

RANKS = (4, 8)  # the numbers of axes that a program has room for, so that few are built
_ARGUMENT_BYTES = 920  # of OpenCL's 1024, less what every plan has
_MAX_TERMS = 96  # of one kernel, which bounds the time that it takes to build
_LANES = 4  # adjacent elements that one item computes
_LARGE = 1 << 14  # elements; for fewer, a more specialized program is not worth building
_LONGEST_RUN = 128  # elements that one item adds up, which bounds both its time and its error
_SHORTEST_RUN = 4  # elements that make one more item worth its share of the merging


def _rank(axes: int) -> int:
    return next(rank for rank in RANKS if rank >= axes)


def fits(formula: Formula) -> bool:
    """Whether one kernel can compute it."""
    rank = _rank(sum(length > 1 for length in formula.shape))
    numbers = sum(isinstance(term, Number) for term in formula.terms)
    # Each axis has a divisor of three words. Each access, and the result, has a stride for each
    # axis, an offset and a pointer.
    words = 3 * rank + (rank + 2) * (len(formula.accesses) + 1) + numbers
    return 8 * words <= _ARGUMENT_BYTES and len(formula.terms) <= _MAX_TERMS


class Kernels(GlueKernels):
    """Makes launches of `glue.cl`'s two kernels, `map` and `reduce`."""

    def __init__(self, backend: GpuBackend, device: str, launches: list[job.Launch]) -> None:
        super().__init__(launches)
        self.backend, self.device, self.target = backend, device, backend.target(device)

    def write(self, formula: Formula, view: Formula) -> None:
        accesses = [*formula.accesses, *view.accesses]
        axes = merge_axes(formula.shape, [access.strides for access in accesses])
        packed = [_is_packed(access, index, axes) for index, access in enumerate(accesses)]
        lanes = _LANES if packed[-1] and formula.size >= _LARGE else 1
        source, plan = _generate(formula, accesses, axes, packed if lanes > 1 else None)
        items = formula.size // lanes
        launch = Launch(source, "map", items, _buffers(accesses), {"items": items, **plan})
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
        source, plan = _generate(formula, accesses, walk, None, wide, combine)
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
            "identity": _bits(Formula.number(identity, wide).terms[0]),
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
    if not axes or access.buffer is None or axes[-1][1][index] != 1:
        return False
    counts = [axes[-1][0], access.offset, *(steps[index] for _, steps in axes[:-1])]
    return all(count % _LANES == 0 for count in counts)


def _buffers(accesses: Sequence[Access]) -> list[job.Buffer]:
    return [access.buffer for access in accesses if access.buffer]


def _bits(number: Term) -> int:
    assert isinstance(number, Number)
    return int.from_bytes(number.bits or b"", "little")


def _generate(
    formula: Formula,
    accesses: Sequence[Access],
    axes: Sequence[tuple[int, Shape]],
    packed: Sequence[bool] | None,
    total: np.dtype | None = None,
    combine: str = "",
) -> tuple[Program, dict[str, object]]:
    """The program and the plan's common fields. With `total` and `combine`, it is a reduction."""
    sources, loads, statements, numbers, index = [], [], [], list[int](), 0
    for place, term in enumerate(formula.terms):
        name, kind = element(term.dtype), computed_as(term.dtype)
        if isinstance(term, Number):
            value = f"NUMBER({kind}, {len(numbers)})"
            numbers.append(_bits(term))
        elif isinstance(term, Access):
            value = f"WIDEN({name})(source{index}[AT({index})])" if term.buffer else f"AT({index})"
            sources += [f"SOURCE({name}, {index})"] if term.buffer else []
            if packed and packed[index]:
                loads.append(f"LOAD({name}, {index})")
                value = f"WIDEN({name})(pack{index}.lanes[lane])"
            index += 1
        else:
            first, operands = formula.terms[term.operands[0]], [f"t{i}" for i in term.operands]
            text = spell(term.name, operands, first.dtype, term.dtype)
            value = f"WIDEN({name})(NARROW({name})({text}))"
        statements.append(f"const {kind} t{place} = {value};")

    rank, walkers = _rank(len(axes)), max(len(accesses), 1)
    if packed and len(axes) <= 2:
        rank = 2
    axes = [(1, (0,) * len(accesses))] * (rank - len(axes)) + list(axes)
    sizes = [a.buffer.nbytes // a.dtype.itemsize for a in accesses if a.buffer]
    result = formula.dtype if total is None else total
    source = Program.of(
        "glue",
        max([formula.size, *sizes]),
        RANK=rank,
        LANES=_LANES if packed else 1,
        ACCESSES=walkers,
        NUMBERS=max(len(numbers), 1),
        SOURCES=" ".join(sources),
        LOADS=" ".join(loads),
        TERMS=" ".join(statements),
        VALUE=f"t{len(statements) - 1}",
        RESULT=element(result),
        **({"COMBINE(a, b)": f"({combine})", "TOTAL": computed_as(result)} if combine else {}),
    )
    walks = [
        {"offset": access.offset, "strides": [steps[i] for _, steps in axes]}
        for i, access in enumerate(accesses)
    ]
    inputs = {
        "lengths": [divisor(length) for length, _ in axes],
        "accesses": walks or [{"offset": 0, "strides": [0] * rank}],
        "numbers": numbers or [0],
    }
    return source, {"inputs": inputs}
