"""Cuts a convolution on a matrix unit into items; `kernels/cpu/conv/staging.h` has the method."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.conv.problem import Problem
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.matrix_units import Arithmetic, granule
from acl_jax.backends.cpu.sources import declared_in
from acl_jax.backends.shapes.conv import Phase, Planes

# Sizes in bytes, for a second-level cache of 1 MB or more.
_STAGED = 640 << 10  # of an item's rows, beside weights that pass through
_RESIDENT = 640 << 10  # of weights that stay from one item to the next
_CHUNK = 128 << 10  # of weights, over which all groups of rows pass
_MOST_ROWS = 1024

# Times in nanoseconds, measured on Emerald Rapids.
_STEP = 0.4  # of one row and one vector, in float32
_FAR_BYTE, _COPIED_BYTE = 0.07, 0.025  # fetched from beyond the core, and written to its cache
_ITEM = 600
_ENDING_STEPS = 32  # storing and finishing a row's sums take as long as so many steps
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
    fetches_input: bool
    pixel_pieces: int
    block_pieces: int
    max_rows: int
    chunk_blocks: int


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
        yield from _cuts(problem, isa, depth, down, across)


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


def _cuts(
    problem: Problem, isa: Isa, depth: Depth, down: Sharing, across: Sharing
) -> Iterator[tuple[float, Staging]]:
    bank, threads, whole = problem.bank, problem.threads, granule(depth.unit, isa)
    (rows, *_), (columns, *_) = problem.phases()
    window, width = problem.planes.window_rows, columns.outputs + across.spare
    places = (
        (problem.output.n - 1) * (rows.outputs + down.spare) + rows.outputs
    ) * width - across.spare
    reach = (window - 1) // down.period * down.shift * width
    reach += (bank.w - 1) // across.period * across.shift
    row_bytes = 4 * depth.steps * down.period * across.period // (window * bank.w)
    most = min(_MOST_ROWS, _STAGED // row_bytes - reach) // whole
    if reach and most < 1:
        return

    declared, granules = declared_in("conv/staging.h"), ceil_div(places, whole)
    vectors, fewest = declared.constant("kSumVectors"), ceil_div(granules, max(1, most))
    blocks = bank.groups * ceil_div(bank.filters, vectors * isa.lanes)
    vectors = min(vectors, ceil_div(bank.filters, isa.lanes))
    panel_bytes = depth.steps * vectors * isa.vector_bytes
    step = _STEP * Arithmetic(depth.unit, 1).time
    row_time = (depth.multiplied + _ENDING_STEPS) * vectors * step
    read_bytes = min(
        row_bytes, 4 * bank.channels * rows.stride * columns.stride // depth.step_values
    )
    staging_time = _FAR_BYTE * read_bytes + _COPIED_BYTE * row_bytes

    def time(pixel_pieces: int, block_pieces: int) -> float:
        count, own = ceil_div(granules, pixel_pieces) * whole, ceil_div(blocks, block_pieces)
        items = ceil_div(pixel_pieces * block_pieces, threads)
        pieces = ceil_div(items, block_pieces) + bool(items % block_pieces and block_pieces % items)
        fetched = own * (min(items, block_pieces) if blocks * panel_bytes <= _RESIDENT else items)
        work = sorted([items * own * count * row_time, fetched * panel_bytes * _FAR_BYTE])
        staging = (count + reach) * staging_time * (1 + (pieces - 1) / 2)
        return (work[1] + _EXPOSED * work[0]) * (1 + _LATENESS / items) + staging + items * _ITEM

    for block_pieces in {ceil_div(blocks, own) for own in range(1, blocks + 1)}:
        even = threads // math.gcd(threads, block_pieces)
        wanted = {round_up(fewest * more, each) for more in (1, 2, 3, 4) for each in (1, even)}
        for pixel_pieces in {min(granules, n) for n in wanted | {2 * even, 3 * even, 4 * even}}:
            if pixel_pieces >= fewest:
                yield (
                    time(pixel_pieces, block_pieces),
                    Staging(
                        depth.unit,
                        down,
                        across,
                        _has_plain_rows(problem, whole * depth.step_values),
                        pixel_pieces > threads and _reads_all_in_order(problem),
                        pixel_pieces,
                        block_pieces,
                        ceil_div(granules, pixel_pieces) * whole + reach,
                        min(declared.constant("kMostChunkBlocks"), ceil_div(_CHUNK, panel_bytes)),
                    ),
                )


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
