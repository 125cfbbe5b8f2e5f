"""Cuts a convolution on a matrix unit into items; `kernels/cpu/conv/staging.h` has the method."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.conv.problem import Problem
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.matrix_units import Arithmetic, granule, has_tiles, storing_steps
from acl_jax.backends.cpu.sources import declared_in
from acl_jax.backends.shapes.conv import Phase, Planes

# Sizes in bytes, for a second-level cache of 1 MB. Processors with tiles have twice as much.
_STAGED = 660 << 10  # of an item's rows, beside weights that pass through
_RESIDENT = 640 << 10  # of weights that stay from one item to the next
_CHUNK = 128 << 10  # of weights, over which all groups of rows pass
_WIDE_PANEL = 200 << 10  # of weights; tiles take a larger one in halves
_MOST_ROWS = 2048

# Times in nanoseconds, measured on Emerald Rapids.
_STEP = 0.4  # of one row and one vector, in float32
_FAR_BYTE, _COPIED_BYTE = 0.07, 0.04  # fetched from beyond the core, and written to its cache
_SLOW_ROWS = 1 << 20  # bytes; staging so many takes twice as long for each, as they leave the cache
_ITEM = 600
_EXPOSED = 0.3  # of the shorter of fetching and multiplying, which the longer does not hide
_LATENESS = 0.3  # of an item, by which the last thread ends after the others


class Sharing(NamedTuple):
    period: int
    shift: int = 0
    spare: int = 0


class Staging(NamedTuple):
    unit: str
    rows: Sharing
    columns: Sharing
    has_plain_rows: bool
    block_columns: int
    chunk_blocks: int
    pixel_pieces: int = 1
    block_pieces: int = 1
    max_rows: int = 1
    fetches_input: bool = False


class Depth(NamedTuple):
    """What a pixel's window is to the unit."""

    unit: str
    steps: int  # over all parts
    multiplied: int  # steps, over all pairs of parts
    step_values: int
    may_share: tuple[bool, bool]  # along the rows, and along the columns


def plan_staging(problem: Problem, isa: Isa, depth: Depth) -> Staging:
    """The fastest way to share copies and to cut the work."""
    return min(_ways(problem, isa, depth))[1]


def _ways(problem: Problem, isa: Isa, depth: Depth) -> Iterator[tuple[float, Staging]]:
    """Each with its time."""
    (rows, *other_rows), (columns, *other_columns) = problem.phases()
    has_one_phase = not other_rows and not other_columns and rows.tap_step == columns.tap_step == 1
    axes = (
        (rows, problem.input.h, problem.planes.window_rows),
        (columns, problem.input.w, problem.bank.w),
    )
    choices = [
        _sharings(*axis, has_one_phase and may)
        for axis, may in zip(axes, depth.may_share, strict=True)
    ]
    for down, across in itertools.product(*choices):
        yield from _Cutter(problem, isa, depth, down, across).ways()


def _sharings(phase: Phase, length: int, window: int, is_allowed: bool) -> list[Sharing]:
    """First none. Padding after one row can also be that before the next."""
    period = phase.stride // math.gcd(phase.stride, phase.dilation)
    if not is_allowed or period >= window:
        return [Sharing(window)]
    shift = period * phase.dilation // phase.stride
    reach = (window - 1) // period * shift
    before = ceil_div(-phase.first_input - (period - 1) * phase.dilation, phase.stride)
    after = phase.outputs + reach - ceil_div(length - phase.first_input, phase.stride)
    return [Sharing(window), Sharing(period, shift, reach - max(0, min(before, after, reach)))]


class _Cutter:
    """Cuts the raster that one way of sharing makes, by its places and by blocks of filters."""

    def __init__(
        self, problem: Problem, isa: Isa, depth: Depth, down: Sharing, across: Sharing
    ) -> None:
        bank, ((rows, *_), (columns, *_)) = problem.bank, problem.phases()
        window, width = problem.planes.window_rows, columns.outputs + across.spare
        height = problem.output.n * (rows.outputs + down.spare) - down.spare
        self._threads, self._granule = problem.threads, granule(depth.unit, isa)
        self._granules = ceil_div(height * width - across.spare, self._granule)
        self._reach = (window - 1) // down.period * down.shift * width
        self._reach += (bank.w - 1) // across.period * across.shift
        self._row_bytes = 4 * depth.steps * down.period * across.period // (window * bank.w)
        read = 4 * bank.channels * rows.stride * columns.stride // depth.step_values
        self._staging_time = _FAR_BYTE * min(read, self._row_bytes) + _COPIED_BYTE * self._row_bytes
        self._fetches = _reads_all_in_order(problem)

        declared = declared_in("conv/staging.h")
        vectors = declared.constant("kSumVectors")
        if has_tiles(depth.unit) and depth.steps * vectors * isa.vector_bytes > _WIDE_PANEL:
            vectors //= 2
        block_columns, vectors = (
            vectors * isa.lanes,
            min(vectors, ceil_div(bank.filters, isa.lanes)),
        )
        self._blocks = bank.groups * ceil_div(bank.filters, block_columns)
        self._panel_bytes = depth.steps * vectors * isa.vector_bytes
        self._row_time = (
            (depth.multiplied + storing_steps(depth.unit))
            * vectors
            * _STEP
            * Arithmetic(depth.unit, 1).time
        )
        chunk = min(declared.constant("kMostChunkBlocks"), ceil_div(_CHUNK, self._panel_bytes))
        is_plain = _has_plain_rows(problem, self._granule * depth.step_values)
        self._uncut = Staging(depth.unit, down, across, is_plain, block_columns, chunk)

    def ways(self) -> Iterator[tuple[float, Staging]]:
        room = _STAGED * (1 + has_tiles(self._uncut.unit))
        most = min(_MOST_ROWS, room // self._row_bytes - self._reach) // self._granule
        if self._reach and most < 1:
            return
        fewest = ceil_div(self._granules, max(1, most))
        for block_pieces in {ceil_div(self._blocks, own + 1) for own in range(self._blocks)}:
            even = self._threads // math.gcd(self._threads, block_pieces)
            wanted = {round_up(fewest * n, each) for n in (1, 2, 3, 4, 6) for each in (1, even)}
            wanted |= {round_up(fewest, even) + n * even for n in (1, 2, 3)}
            for pixel_pieces in {min(self._granules, n) for n in wanted}:
                rows = ceil_div(self._granules, pixel_pieces) * self._granule
                staging = self._uncut._replace(
                    fetches_input=self._fetches and pixel_pieces > self._threads,
                    pixel_pieces=pixel_pieces,
                    block_pieces=block_pieces,
                    max_rows=rows + self._reach,
                )
                yield self._time(staging), staging

    def _time(self, cut: Staging) -> float:
        """One thread's. Its items follow one another, and those of one piece share their rows."""
        across, blocks = cut.block_pieces, ceil_div(self._blocks, cut.block_pieces)
        items = ceil_div(cut.pixel_pieces * across, self._threads)
        pieces = ceil_div(items, across) + bool(items % across and across % items)
        is_resident = self._blocks * self._panel_bytes <= _RESIDENT
        panels = blocks * (min(items, across) if is_resident else items)
        multiplying = items * blocks * (cut.max_rows - self._reach) * self._row_time
        shorter, longer = sorted([multiplying, panels * self._panel_bytes * _FAR_BYTE])
        staging = (
            cut.max_rows * self._staging_time * (1 + cut.max_rows * self._row_bytes / _SLOW_ROWS)
        )
        staging *= (1 + pieces) / 2  # all but the first are fetched ahead
        return (longer + _EXPOSED * shorter) * (1 + _LATENESS / items) + staging + items * _ITEM


def _has_plain_rows(problem: Problem, granule_values: int) -> bool:
    source, geometry = problem.input, problem.geometry
    return (
        source.n == source.h == problem.bank.h == problem.bank.w == problem.bank.groups == 1
        and geometry.stride == geometry.input_dilation == (1, 1)
        and geometry.padding == ((0, 0), (0, 0))
        and problem.planes.is_identity
        and not any(count % granule_values for count in (source.offset, source.c, source.w_stride))
    )


def _reads_all_in_order(problem: Problem) -> bool:
    source = problem.input
    return (
        problem.planes == Planes.flat(problem.bank.h)
        and problem.geometry.stride[0] <= problem.bank.h
        and source.w_stride == source.c
        and (source.h == 1 or source.h_stride == source.w * source.c)
        and (source.n == 1 or source.n_stride == source.h * source.w * source.c)
    )
