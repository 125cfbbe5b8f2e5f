"""Plans the gather kernel, which runs every operator that only moves data.

Such an operator is *separable*: along each axis it pairs source offsets with destination offsets,
and an element's offsets are the sums over the axes. An axis is given as a few `Run`s.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import fill_pattern
from acl_jax.backends.cpu.backend import isa_of
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.launch import Launch
from acl_jax.backends.cpu.movement.shuffle import Shuffle, compile_shuffle, shuffle_fields
from acl_jax.backends.cpu.sources import encode_table
from acl_jax.core.call import Call, Operand, dense_strides

_ITEM_BYTES = 64 << 10  # one piece of work; less than this is not worth waking a thread for
_SHORT_ROW_BYTES = 256  # below this, a row's ends cost more than its middle
_BLOCK_BYTES = 4 << 10  # what a shuffle aims to cover at once; its tables are about as large
_TILE_BYTES = 8 << 10  # of the rows that each run of columns passes over, which stay in L1
_ROW_END_BYTES = 128  # the cache lines at the two ends of a row
_WIDE_UNIT_BYTES = 32  # a strided element this wide moves as fast without a shuffle
_FEWEST_BLOCKS = 4  # for a shuffle's tables to be worth reading


class Run(NamedTuple):
    """`length` evenly spaced pairs of offsets. A run that `fills` has no source."""

    length: int
    dst: int
    dst_step: int
    src: int = 0
    src_step: int = 0
    fills: bool = False

    def scale(self, dst: int, src: int) -> Run:
        return Run(
            self.length,
            self.dst * dst,
            self.dst_step * dst,
            self.src * src,
            self.src_step * src,
            self.fills,
        )


Axis = list[Run]


def whole_axis(length: int, dst_stride: int, src_stride: int) -> Axis:
    return [Run(length, 0, dst_stride, 0, src_stride)]


def plan_gather(
    call: Call, axes: Sequence[Axis], source: Operand | None = None, result: Operand | None = None
) -> Launch:
    """Moves `source` into `result`, by default the call's own. Offsets in `axes` count elements."""
    source, result = source or call.operands[0], result or call.result
    size, is_in_place = source.dtype.itemsize, call.options.get("in_place")
    loops, unit = _simplify([[run.scale(size, size) for run in axis] for axis in axes], size)
    shuffle = None
    if not is_in_place:
        loops, shuffle = _use_shuffle(loops, unit, size, isa_of(call))
    block_bytes = shuffle.nbytes if shuffle else unit * _length(loops[-1])
    loops = [whole_axis(1, 0, 0)] * ((1 if shuffle else 2) - len(loops)) + loops
    if is_in_place:  # most rows only have their ends touched
        block_bytes = min(block_bytes, 4 * unit + _ROW_END_BYTES)

    plan = {
        "dst_offset": result.offset * size,
        "src_offset": source.offset * size,
        "axes": len(loops),
        "unit": unit,
        "rows_per_item": max(1, _ITEM_BYTES // block_bytes),
        "rows_per_tile": max(1, _TILE_BYTES // block_bytes),
        "fill": fill_pattern(call.options.get("fill", b"")),
        "shuffle": shuffle_fields(shuffle),
    }
    described = [
        {"first_run": first, "runs": len(axis), "length": _length(axis)}
        for first, axis in zip(itertools.accumulate([0, *map(len, loops)]), loops, strict=False)
    ]
    tables = [
        encode_table("gather", "Axis", described),
        encode_table("gather", "Run", itertools.chain(*loops)),
        *((shuffle.offsets, shuffle.masks) if shuffle else (None, None)),
    ]
    return Launch("gather", plan, [source, *tables, result])


def plan_permutation(
    call: Call,
    source: Operand,
    result: Operand,
    shape: tuple[int, ...],
    order: Sequence[int],
    reversed_axes: Sequence[int] = (),
) -> Launch:
    """`result = flip(source.reshape(shape), reversed_axes).transpose(order)`, both dense."""
    targets = dense_strides(tuple(shape[axis] for axis in order))
    axes = []
    for axis, target in zip(order, targets, strict=True):
        length, step = shape[axis], dense_strides(shape)[axis]
        backwards = Run(length, 0, target, (length - 1) * step, -step)
        axes.append([backwards] if axis in reversed_axes else whole_axis(length, target, step))
    return plan_gather(call, axes, source, result)


def _length(axis: Axis) -> int:
    return sum(run.length for run in axis)


def _is_plain(axis: Axis) -> bool:
    return len(axis) == 1 and axis[0].dst == axis[0].src == 0 and not axis[0].fills


def _simplify(axes: Sequence[Axis], unit: int) -> tuple[list[Axis], int]:
    """Merges the axes that stay adjacent, and turns an unmoved last axis into a wider element."""
    loops: list[Axis] = []
    for axis in ([run for run in axis if run.length] for axis in axes):
        if _is_plain(axis) and axis[0].length == 1:
            continue
        if loops and _is_plain(axis) and _is_plain(loops[-1]):
            outer, inner = loops[-1][0], axis[0]
            if outer[2::2] == (inner.length * inner.dst_step, inner.length * inner.src_step):
                loops[-1] = [inner._replace(length=outer.length * inner.length)]
                continue
        loops.append(axis)
    if loops and _is_plain(loops[-1]):
        last = loops[-1][0]
        if last.dst_step == last.src_step == unit and last.length * unit <= _ITEM_BYTES:
            unit *= loops.pop()[0].length
    if not loops or _length(loops[-1]) * unit > 4 * _ITEM_BYTES:
        loops.append(whole_axis(1, unit, unit))  # threads split rows, so a long one becomes many
    return loops, unit


def _use_shuffle(
    loops: list[Axis], unit: int, element_bytes: int, isa: Isa
) -> tuple[list[Axis], Shuffle | None]:
    """Replaces the innermost loops by a shuffle, where they move only a few bytes at once."""
    row_bytes = unit * _length(loops[-1])
    longest = max(loops[-1], key=lambda run: run.length)
    strided = not longest.dst_step == longest.src_step == unit
    if row_bytes >= _SHORT_ROW_BYTES and not (strided and unit < _WIDE_UNIT_BYTES):
        return loops, None
    outer, block = loops[:-1], loops[-1:]
    while outer and (size := unit * math.prod(map(_length, block))) <= _BLOCK_BYTES // 4:
        rows = outer[-1]
        count = _rows_in_block(rows, size, is_outermost=len(outer) == 1)
        if count == _length(rows):
            outer, block = outer[:-1], [rows, *block]
            continue
        if count > 1:
            run = rows[0]
            groups = whole_axis(run.length // count, run.dst_step * count, run.src_step * count)
            outer, block = [*outer[:-1], groups], [[run._replace(length=count)], *block]
        break
    if math.prod(map(_length, outer)) < _FEWEST_BLOCKS:
        return loops, None
    shuffle = compile_shuffle(*_byte_pairs([*block, whole_axis(unit, 1, 1)]), element_bytes, isa)
    return (outer, shuffle) if shuffle else (loops, None)


def _rows_in_block(rows: Axis, size: int, is_outermost: bool) -> int:
    """How many rows of `size` bytes one shuffle should cover: all, or a divisor of them."""
    length, count = _length(rows), 1
    if _is_plain(rows):
        most = (
            _BLOCK_BYTES // size
            if not is_outermost
            else min(_BLOCK_BYTES // size, length // _FEWEST_BLOCKS)
        )
        count = next(n for n in range(max(most, 1), 0, -1) if length % n == 0)
    # A divisor that covers less than a cache line, or a few, justifies tables for all the rows.
    limit = 4 * _ITEM_BYTES if count * size < 64 else 4 * _BLOCK_BYTES * (count * size < 512)
    return length if length * size <= limit and not is_outermost else count


def _byte_pairs(axes: Sequence[Axis]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For every byte that the axes write: its offset, its source's, and whether it is filled."""
    dst, src, fills = np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(1, bool)
    for axis in axes:
        steps = [(run, np.arange(run.length)) for run in axis]
        dst = np.add.outer(dst, np.concatenate([r.dst + i * r.dst_step for r, i in steps])).ravel()
        src = np.add.outer(src, np.concatenate([r.src + i * r.src_step for r, i in steps])).ravel()
        filled = np.concatenate([np.full(run.length, run.fills) for run in axis])
        fills = np.logical_or.outer(fills, filled).ravel()
    return dst, src, fills
