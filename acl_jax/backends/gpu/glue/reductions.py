"""Decides how the items of `glue.cl`'s kernel `reduce` share out a reduction."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.glue.programs import LANES, LARGE, fits, is_packed
from acl_jax.backends.gpu.target import SECTOR, Target
from acl_jax.regions.formula import Formula, merge_axes

LARGEST_GROUP = 128
_LONGEST_RUN = 128  # elements that one item adds up, which bounds both its time and its error
_SHORTEST_RUN = 4  # elements that make one more item worth its share of the merging
_RUN_WORTH_SPLITTING = 32  # on a GPU that it leaves idle, although that takes another launch
_MOST_PARTS = 256  # that are made only to fill a GPU; the next launch adds them up in one go


class Reduction(NamedTuple):
    """Each of `outputs` combines `steps` in `parts`, and a `team` of items shares a part.

    A step has `lanes` adjacent elements. They belong to as many results if it `is_across`.
    """

    name: str
    dtype: np.dtype
    identity: float
    outputs: int
    steps: int
    lanes: int
    is_across: bool
    team: int
    parts: int


def share_out(
    formula: Formula, kept: int, name: str, dtype: np.dtype, identity: float, target: Target
) -> tuple[Formula, Reduction]:
    """For a formula whose first `kept` axes stay. It is returned in the order of the steps."""
    sizes = [a.buffer.nbytes if a.buffer else 0 for a in formula.accesses]
    largest = sizes.index(max(sizes)) if sizes else None
    strides = () if largest is None else formula.accesses[largest].strides
    moving = [(abs(stride), axis) for axis, stride in enumerate(strides) if stride]
    is_across = bool(moving) and min(moving)[1] < kept
    outputs = math.prod(formula.shape[:kept])
    count, lanes = formula.size // outputs, 1
    wide = _with_lanes_last(formula, kept) if is_across else formula if count % LANES == 0 else None
    if wide and largest is not None and formula.size >= LARGE and fits(wide):
        axes = merge_axes(wide.shape, [access.strides for access in wide.accesses])
        if is_packed(wide.accesses[largest], largest, axes):
            formula, lanes = wide, LANES
            outputs, count = (outputs // lanes, count) if is_across else (outputs, count // lanes)
    team = _team(outputs, count, is_across, target)
    parts = ceil_div(count, team * _LONGEST_RUN // (1 if is_across else lanes))
    if not target.is_cpu and count > team * _RUN_WORTH_SPLITTING:
        filling = target.resident_items // (outputs * team)
        parts = max(parts, min(filling, count // (2 * team * _SHORTEST_RUN), _MOST_PARTS))
    return formula, Reduction(name, dtype, identity, outputs, count, lanes, is_across, team, parts)


def _with_lanes_last(formula: Formula, kept: int) -> Formula | None:
    *others, last = formula.shape[:kept]
    if last % LANES:
        return None
    split = formula.reshape((*others, last // LANES, LANES, *formula.shape[kept:]))
    return split and split.arrange([*range(kept), *range(kept + 1, len(split.shape)), kept])


def _team(outputs: int, count: int, is_across: bool, target: Target) -> int:
    team, enough = 1, target.resident_items
    while team < LARGEST_GROUP and _SHORTEST_RUN * team < count:
        if is_across and outputs * team >= enough and count <= team * _LONGEST_RUN:
            break
        if is_across and LARGEST_GROUP // team <= min(SECTOR, outputs):
            break  # fewer neighbours would waste most of each memory transaction
        team *= 2
    return team
