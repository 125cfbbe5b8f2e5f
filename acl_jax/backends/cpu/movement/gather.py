"""Plans the gather kernel, which runs every operator that only moves data.

Such an operator is *separable*: along each axis it pairs source offsets with destination offsets,
and an element's offsets are the sums over the axes. An axis is given as a few `Run`s.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import fill_pattern
from acl_jax.backends.cpu.backend import isa_of, launch
from acl_jax.backends.cpu.movement.shuffle import Shuffle, compile_shuffle
from acl_jax.core.call import Call

_ITEM_BYTES = 64 << 10  # one piece of work; less than this is not worth waking a thread for
_SHORT_ROW_BYTES = 256  # below this, a row's ends cost more than its middle
_BLOCK_BYTES = 4 << 10  # what a shuffle aims to cover at once; its tables are about as large


class Run(NamedTuple):
    """`count` evenly spaced pairs of offsets. A run that `fills` has no source."""

    length: int
    dst: int
    dst_step: int
    src: int = 0
    src_step: int = 0
    fills: bool = False

    def scaled(self, dst: int, src: int) -> Run:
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


def gather(call: Call, axes: Sequence[Axis]) -> Any:
    """Moves the call's first operand into its result. Offsets in `axes` count elements."""
    source, result = call.operands[0], call.result
    size = source.dtype.itemsize
    loops, unit = _simplified([[run.scaled(size, size) for run in axis] for axis in axes], size)
    shuffle = None
    if not call.options.get("in_place"):
        loops, shuffle = _with_shuffle(call, loops, unit)
    block_bytes = shuffle.nbytes if shuffle else unit * _length(loops[-1])
    loops = [whole_axis(1, 0, 0)] * ((1 if shuffle else 2) - len(loops)) + loops
    if call.options.get("in_place"):
        block_bytes = min(block_bytes, 4 * unit + 128)  # most rows only have their ends touched

    runs = np.array([run for axis in loops for run in axis], np.int64)
    firsts = np.cumsum([0, *map(len, loops)])[:-1]
    table = np.array(
        [(i, len(a), _length(a)) for i, a in zip(firsts, loops, strict=True)], np.int64
    )
    plan = {
        "dst_offset": result.offset * size,
        "src_offset": source.offset * size,
        "axes": len(loops),
        "unit": unit,
        "rows_per_item": max(1, _ITEM_BYTES // block_bytes),
        "rows_per_tile": max(1, (8 << 10) // block_bytes),
        "fill": fill_pattern(call.options.get("fill", b"")),
        "shuffle": (shuffle or Shuffle()).fields(),
    }
    # As bytes, because JAX would narrow int64 constants to int32.
    tables: list[Any] = [np.concatenate([table.ravel(), runs.ravel()]).view(np.uint8)]
    tables += [shuffle.offsets.view(np.uint8), shuffle.masks] if shuffle else [None, None]
    return launch(call, "gather", plan, [source.array, *tables])


def _length(axis: Axis) -> int:
    return sum(run.length for run in axis)


def _is_plain(axis: Axis) -> bool:
    return len(axis) == 1 and axis[0].dst == axis[0].src == 0 and not axis[0].fills


def _simplified(axes: Sequence[Axis], unit: int) -> tuple[list[Axis], int]:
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


def _with_shuffle(call: Call, loops: list[Axis], unit: int) -> tuple[list[Axis], Shuffle | None]:
    """Replaces the innermost loops by a shuffle, where they move only a few bytes at once."""
    row_bytes = unit * _length(loops[-1])
    longest = max(loops[-1], key=lambda run: run.length)
    strided = not longest.dst_step == longest.src_step == unit
    if row_bytes >= _SHORT_ROW_BYTES and not (strided and unit < 32):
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
    if math.prod(map(_length, outer)) < 4:
        return loops, None
    element = call.operands[0].dtype.itemsize
    shuffle = compile_shuffle(*_byte_pairs([*block, whole_axis(unit, 1, 1)]), element, isa_of(call))
    return (outer, shuffle) if shuffle else (loops, None)


def _rows_in_block(rows: Axis, size: int, is_outermost: bool) -> int:
    """How many rows of `size` bytes one shuffle should cover: all, or a divisor of them."""
    length, count = _length(rows), 1
    if _is_plain(rows):
        most = _BLOCK_BYTES // size if not is_outermost else min(_BLOCK_BYTES // size, length // 4)
        count = next(n for n in range(max(most, 1), 0, -1) if length % n == 0)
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
