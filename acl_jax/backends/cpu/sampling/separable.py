"""Plans the pooling and resizing kernels, which reduce over rows and then over columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import isa_of, threads
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.launch import Launch
from acl_jax.backends.cpu.sources import declared_for
from acl_jax.backends.shapes.image import Image
from acl_jax.core.call import Call
from acl_jax.tensor.taps import Taps

_LINE_BYTES = 8 << 10  # a tile's inputs and outputs; they stay in L1 beside the rows being read
_ITEM_BYTES = 96 << 10  # read and written by one piece of work
_PIXEL_BYTES = 16  # the widest pixel that fits the kernel's `Pixel` vector
_TILE_START_BYTES = 512  # starting a tile costs as much as moving these
_BLOCK_BYTES = 256  # channels are split in multiples of this
# How many vectors of inputs a vector of outputs may draw on; see kernels/cpu/simd/look_up.h.
_SHUFFLED_VECTORS = {"neon": (1, 2, 3, 4), **dict.fromkeys(["avx2", "avx512"], (1, 2, 3, 4, 6, 9))}
_TABLE_BYTES = 256 << 10  # a shuffle's tables are read for every row, and should stay in L2


class _Tiling(NamedTuple):
    columns: int
    channels: int
    spans: np.ndarray  # the first input column of each tile, and how many it reads


def plan_separable(
    call: Call,
    kernel: str,
    taps: Sequence[Taps],
    weights: Sequence[np.ndarray] | None,
    layout: str,
) -> Launch:
    """Runs a kernel with the rows' and the columns' `taps`. Weights are summed in four bytes."""
    x, (rows, columns), isa = call.operands[0], taps, isa_of(call)
    source, result = Image.of(x, layout), Image.of(call.result, layout)
    planes, channels = (1, source.c) if layout == "NHWC" else (source.c, 1)
    size = 4 if weights else x.dtype.itemsize
    lines = result.n * planes * result.h
    is_dense = source.w_stride == result.w_stride == channels
    shuffled = _shuffled_vectors(columns, channels, size, isa)
    method = (
        _method(rows, columns, channels, size, lines, shuffled, isa) if is_dense else "channels"
    )
    depth = _transposed_rows(size, isa) if method == "transposed" else 1
    if method == "shuffled":  # rows share the tables, and short ones the cost of starting
        depth = min(
            declared_for(kernel).constant("kMostRows"),
            max(4, _LINE_BYTES // (max(columns.inputs, columns.outputs) * channels * size)),
        )
    tiling = _tiling(columns, channels, size, method, depth, lines, isa)

    inputs = int(tiling.spans[:, 1].max())
    moved = inputs * rows.width * x.dtype.itemsize + tiling.columns * size
    tile_bytes = moved * tiling.channels * depth + _TILE_START_BYTES
    plan = {
        "source": source,
        "result": result,
        "source_size": x.whole.size,
        "planes": planes,
        "channels": channels,
        "row_taps": rows.width,
        "column_taps": columns.width,
        "is_two_by_two": _is_two_by_two(rows, columns, channels * size),
        "method": method,
        "tile_rows": depth,
        "tile_columns": tiling.columns,
        "tile_channels": tiling.channels,
        "tile_inputs": inputs,
        "tiles_per_item": ceil_div(_ITEM_BYTES, tile_bytes),
        "shuffled_vectors": shuffled,
        "source_type": x.dtype.name,
        "result_type": call.result.dtype.name,
    }
    row_weights, column_weights = weights or (np.zeros(t.weights.shape, np.int32) for t in taps)
    across = _spans(columns), column_weights
    if method == "shuffled":
        across = _shuffle_tables(columns, column_weights, channels, isa.lanes)
    tables = [_spans(rows), row_weights, *across, tiling.spans]
    return Launch(kernel, plan, [x, *tables, call.result])


def _is_two_by_two(rows: Taps, columns: Taps, pixel_bytes: int) -> bool:
    """A narrower pixel's store would spill beyond the next pixel, and so past the end of a row."""
    has_two = all(each.width == 2 and (each.count == 2).all() for each in (rows, columns))
    return has_two and 2 * pixel_bytes >= _PIXEL_BYTES


def _spans(taps: Taps) -> np.ndarray:
    return np.column_stack([taps.first, taps.count]).astype(np.int32)


def _by_lane(columns: Taps, channels: int, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each lane of each vector of a row's outputs: its column, and its first input element."""
    length = columns.outputs * channels
    elements = np.minimum(np.arange(round_up(length, lanes)), length - 1).reshape(-1, lanes)
    column, channel = np.divmod(elements, channels)
    return column, columns.first[column] * channels + channel


def _element_spans(columns: Taps, channels: int, lanes: int) -> np.ndarray:
    """The first input element that each vector of outputs reads, and how many it spans."""
    column, first = _by_lane(columns, channels, lanes)
    begin, last = first.min(1), (first + (columns.count[column] - 1) * channels).max(1)
    return np.column_stack([begin, last + 1 - begin]).astype(np.int32)


def _shuffled_vectors(columns: Taps, channels: int, size: int, isa: Isa) -> int:
    """How many vectors of inputs hold the taps of a vector of outputs; zero rules shuffles out."""
    fits = 8 * columns.outputs * channels * columns.width <= _TABLE_BYTES
    fits = fits and columns.inputs * channels < 2**31
    if not (fits and columns.count.all() and size == 4 and isa.name in _SHUFFLED_VECTORS):
        return 0
    vectors = ceil_div(int(_element_spans(columns, channels, isa.lanes)[:, 1].max()), isa.lanes)
    return next((size for size in _SHUFFLED_VECTORS[isa.name] if size >= vectors), 0)


def _shuffle_tables(
    columns: Taps, weights: np.ndarray, channels: int, lanes: int
) -> tuple[np.ndarray, np.ndarray]:
    column, first = _by_lane(columns, channels, lanes)
    spans, tap = _element_spans(columns, channels, lanes), np.arange(columns.width)[:, None]
    places = (first - spans[:, :1])[:, None] + tap * channels
    places = np.where(tap < columns.count[column][:, None], places, -1).astype(np.int32)
    return spans, np.stack([places, weights[column].view(np.int32).swapaxes(1, 2)], axis=2)


def _transposed_rows(size: int, isa: Isa) -> int:
    """The side of a `BlockRow`'s square."""
    return min(16, isa.vector_bytes // size)


def _method(
    rows: Taps, columns: Taps, channels: int, size: int, lines: int, shuffled: int, isa: Isa
) -> str:
    """The kernel's `Method` with the fewest cycles per output pixel.

    The numbers in each estimate are cycles for a loop's start, a load, a tap or a store, fitted to
    measurements on Zen 4.
    """
    shrink, taps = columns.inputs / columns.outputs, float(columns.count.mean())
    vectors = channels * size / isa.vector_bytes
    along_rows = shrink * vectors * (1 + rows.width / 2)
    depth = _transposed_rows(size, isa)
    transposed = (channels * (5 * shrink + 8 + taps) + 3) / min(depth, lines)
    costs = {
        "channels": along_rows + 4 + math.ceil(vectors) * (1 + taps) + 4 * (vectors % 1 > 0),
        "transposed": along_rows + transposed if vectors < 1 else math.inf,
    }
    if shuffled:
        permutes = shuffled if isa.name == "avx2" else ceil_div(shuffled, 2)
        each = 1 + shuffled + columns.width * (1 + permutes)
        per_row = math.ceil(columns.outputs * vectors) * each
        costs["shuffled"] = along_rows + per_row / columns.outputs
    if channels * size <= _PIXEL_BYTES:
        costs["pixels"] = along_rows + 1.5 + taps + vectors
        if rows.width <= 2 and rows.count.all():
            is_plain = _is_two_by_two(rows, columns, channels * size)
            costs["sparse"] = 1.5 * taps if is_plain else 1.5 + 2 * taps + vectors
    return min(costs, key=costs.__getitem__)


def _tiling(
    columns: Taps, channels: int, size: int, method: str, depth: int, lines: int, isa: Isa
) -> _Tiling:
    # The sparse method holds no line of inputs, and the transposed one needs whole square blocks.
    budget = _LINE_BYTES * {"sparse": 16, "transposed": 4}.get(method, 1) // (size * depth)
    if method == "channels":
        # Split the channels if a few outputs would overflow L1, or if there are few other tiles.
        pixels = min(columns.inputs, 4 * columns.width)
        blocks = ceil_div(pixels * channels, 2 * budget)
        if lines * columns.outputs < threads():
            blocks = max(blocks, ceil_div(threads(), lines))
        channels = min(channels, round_up(ceil_div(channels, blocks), _BLOCK_BYTES // size))
    shrink = columns.inputs / columns.outputs
    per_column = channels * (shrink if method == "channels" else max(shrink, 1))
    most = max(
        int(budget / max(per_column, 1)), min(8, ceil_div(4 * columns.width, int(shrink + 1)))
    )
    count = ceil_div(columns.outputs, ceil_div(columns.outputs, most))
    if method == "transposed" and shrink * columns.width < 64:
        count = round_up(count, depth)
    if method == "shuffled":
        count = round_up(count, isa.lanes)  # tiles start at whole vectors of the tables
    count = min(count, columns.outputs)

    starts = np.arange(0, columns.outputs, count)
    end = np.maximum.reduceat(columns.first + columns.count, starts)
    first = np.minimum.reduceat(np.where(columns.count > 0, columns.first, columns.inputs), starts)
    first = np.minimum(first, end)
    return _Tiling(count, channels, np.column_stack([first, end - first]).astype(np.int32))
