"""Plans convolution, and its gradient in the input, which is another convolution."""

from __future__ import annotations

from typing import Any, Literal

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, isa_of, threads
from acl_jax.backends.cpu.conv import bfloat16
from acl_jax.backends.cpu.conv import weights as conv_weights
from acl_jax.backends.cpu.conv.problem import Problem, block_columns, pieces_for_threads
from acl_jax.backends.cpu.conv.weights import DIRECT, Arranged
from acl_jax.backends.cpu.epilogue import rescaling_fields
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.matrix_units import FLOAT32
from acl_jax.backends.cpu.sources import declared_for
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call

# Sizes in float32 values. Together they fit a second-level cache of 512 KB.
_CHUNK = 32 << 10  # of a panel, while all of an item's pixels pass over it
_INPUT = 64 << 10  # of an item's input, which every block reads again
_TILES = 96 << 10  # of an item's transformed tiles, in and out
_STREAMED = 16 << 10  # of an item's input and output, if the next item's are fetched meanwhile
_POINTERS = 32 << 10  # in an item's table of where each pixel finds each tap

# The rows of a product, pixels or Winograd's tiles, that one item has.
REGISTER_ROWS = 6  # one register tile
FEW_ROWS = 4 * REGISTER_ROWS  # enough to repay fetching weights that are in cache
_MANY_ROWS = 32 * REGISTER_ROWS  # enough to repay packing them, or fetching them from memory
_MOST_ROWS = 512  # of the direct kernel; more only make items uneven
_MOST_UNPACKED_ROWS = 256  # the same, for the kernels that read small weights where they lie
MOST_TILES = 48
_MOST_DEPTH = 1024  # of a chunk, so that a register tile's inputs stay in L1

# A layer with so few pixels reads traced weights where they lie, since packing costs more.
MOST_STREAMED_ROWS = 8
_SHORTEST_STREAMED_RUN = 64  # of adjacent weights; with fewer, the packed product is faster
_STREAMED_SUMS = 4 << 10  # of an item, which stay in L1

_STRETCH = 2 << 10  # outputs of an item of one channel, which stay in L1 with their inputs

_DEPTHWISE_TRAFFIC = 8  # an output's loads and stores cost as much as this many taps


@CPU.implements(
    "conv2d", why_unsupported=unless_dtype(*FLOATS), widen=True, pack=bfloat16.pack_ahead
)
@CPU.implements(
    "conv2d_input_adjoint",
    "conv3d",
    "conv3d_input_adjoint",
    why_unsupported=unless_dtype(*FLOATS),
    widen=True,
)
def plan_conv(call: Call) -> Launches:
    problems = Problem.each(call)
    problem = problems[0]
    x, w, bias, residual, prepared = call.operands
    weights, lanes = Arranged(w), isa_of(call).lanes
    winograd, layout = call.options["winograd"], None
    streams_weights = w.value is None and not call.options["packing"] and _has_few_rows(problem)
    if problem.is_one_channel:
        kernel, fields = "conv_one_channel", _one_channel_fields(problem, lanes)
    elif problem.bank.is_depthwise:
        kernel, fields = "depthwise", depthwise_fields(problem)
    elif vectors := conv_weights.group_vectors(problem.bank, lanes):
        weights, bank = conv_weights.make_filters_adjacent(call, w, problem.bank)
        problem = problem._replace(bank=bank)
        kernel, fields = "conv_small_groups", _small_groups_fields(problem, vectors)
    elif streams_weights and problem.bank.filter_stride == 1:
        kernel, fields = "conv_few_rows", _few_rows_fields(problem, lanes)
    elif streams_weights or conv_weights.has_few_filters(problem, lanes, winograd):
        weights, bank = conv_weights.make_channels_adjacent(call, w, problem.bank)
        problem = problem._replace(bank=bank)
        kernel, fields = "conv_few_filters", _few_filters_fields(problem)
    elif layout := bfloat16.choose_panels(call, problem):
        is_ready = bfloat16.is_prepared(call, layout)
        weights = Arranged(prepared) if is_ready else bfloat16.pack(call, w, problem.bank, layout)
        kernel, fields = bfloat16.KERNEL, {}
    else:
        tile_size, panels = _choose_method(call, problem, winograd)
        weights = panels or weights
        if tile_size == DIRECT:
            kernel, fields = "conv", direct_fields(call, problem, panels is not None)
        else:
            kernel, fields = "winograd", _winograd_fields(call, problem, tile_size)
    lead_rows = fields.get("tile_size", 1) - 1
    layers = (
        each._replace(bank=problem.bank).layer_fields(call.options["activation"], lead_rows)
        for each in problems
    )
    buffers = [x, weights.buffer, bias, residual, problem.phase_table(), call.result]
    launches = (
        bfloat16.launch(call, problem, layout, layer, buffers)
        if layout
        else Launch(kernel, {"layer": layer, **fields}, buffers)
        for layer in layers
    )
    return [*weights.launches, *launches]


def _one_channel_fields(problem: Problem, lanes: int) -> dict[str, Any]:
    rows, columns = problem.output.n * problem.output.h, problem.output.w
    work = 4 * problem.pixels * (problem.bank.depth + _DEPTHWISE_TRAFFIC)
    pieces = pieces_for_threads(work, problem.threads)
    per_row = max(ceil_div(pieces, rows), ceil_div(columns, _STRETCH))
    return {
        "item_columns": round_up(ceil_div(columns, per_row), lanes),
        "items_per_piece": ceil_div(rows * per_row, pieces),
    }


def _has_few_rows(problem: Problem) -> bool:
    bank = problem.bank
    adjacent = bank.filters if bank.filter_stride == 1 else bank.channels
    return (
        bank.groups == 1
        and problem.pixels <= MOST_STREAMED_ROWS
        and bank.h * bank.w * problem.pixels <= _POINTERS
        and adjacent >= _SHORTEST_STREAMED_RUN
    )


def _few_rows_fields(problem: Problem, lanes: int) -> dict[str, Any]:
    """One item for each thread if the sums fit, since longer runs of weights are read faster."""
    bank = problem.bank
    work = MOST_STREAMED_ROWS * bank.depth * bank.filters  # loads count
    workers = min(problem.threads, pieces_for_threads(work, problem.threads))
    pieces = round_up(ceil_div(problem.pixels * bank.filters, _STREAMED_SUMS), workers)
    width = round_up(ceil_div(bank.filters, pieces), lanes)
    return {
        "phases": problem.phase_grid(),
        "pixel_pieces": 1,
        "max_pixels": problem.pixels,
        "block_pieces": ceil_div(bank.filters, width),
        "block_columns": width,
    }


def _choose_method(call: Call, problem: Problem, winograd: bool) -> tuple[int, Arranged | None]:
    """The cheapest tile size, and its panels. The direct kernel packs traced weights itself."""
    w, prepared, packing = call.operands[1], call.operands[4], call.options["packing"]
    ready = packing.tile_size if packing and packing[::2] == (call.device, FLOAT32) else None
    tile_size = min(
        conv_weights.tile_sizes(problem.bank, problem.geometry, winograd, problem.planes),
        key=lambda size: conv_weights.cost(
            problem, size, isa_of(call).lanes, is_packed=size == ready or w.value is not None
        ),
    )
    if tile_size == ready:
        return tile_size, Arranged(prepared)
    if tile_size == DIRECT and w.value is None:
        return tile_size, None
    return tile_size, conv_weights.pack(call, w, problem.bank, tile_size)


def depthwise_fields(problem: Problem) -> dict[str, Any]:
    work = problem.pixels * problem.output.c * (problem.bank.depth + _DEPTHWISE_TRAFFIC)
    pieces = pieces_for_threads(4 * work, problem.threads)
    return {
        "phases": problem.phase_grid(),
        "rows_per_item": ceil_div(problem.output.n * problem.output.h, pieces),
    }


def split_product(
    unit: Literal["pixel", "tile"],
    rows: int,
    most_rows: int,
    fewest_rows: int,
    blocks: int,
    work: int,
    is_band: bool = False,
) -> dict[str, int]:
    """Cuts a product into items: by rows while each keeps enough of them, and then by blocks.

    `unit` is what a row stands for, after which the plans name their fields.
    """
    workers = 1 if is_band else threads()
    wanted = pieces_for_threads(work, workers)
    pieces = max(ceil_div(rows, most_rows), min(wanted, rows // fewest_rows))
    if pieces * blocks < wanted:
        pieces = max(pieces, min(ceil_div(min(wanted, workers), blocks), rows // REGISTER_ROWS))
    if pieces > workers:
        pieces = min(round_up(pieces, workers), rows)
    block_pieces = min(blocks, ceil_div(wanted, pieces))
    while pieces * block_pieces % workers and 1 < block_pieces < blocks:
        block_pieces += 1
    return {
        f"{unit}_pieces": pieces,
        f"max_{unit}s": ceil_div(rows, pieces),
        "block_pieces": block_pieces,
    }


def direct_fields(call: Call, problem: Problem, is_packed: bool) -> dict[str, Any]:
    bank, (rows, columns) = problem.bank, problem.phases()
    width = block_columns(bank.filters, isa_of(call))
    depth = bank.channels * (bank.w if problem.merges_row else 1)
    segments = bank.depth // depth
    chunk = max(min(_MOST_DEPTH, _CHUNK // width), depth if problem.merges_row else 0)

    pixels = problem.output.n * rows[0].outputs * columns[0].outputs
    weights = bank.depth * bank.filters * bank.groups
    # Every piece reads all of the weights, so large or unpacked ones call for large pieces.
    fewest = FEW_ROWS if is_packed and weights <= _INPUT else _MANY_ROWS
    stride = rows[0].stride * columns[0].stride
    most = max(fewest, min(_MOST_ROWS, _INPUT // (problem.input.c * min(stride, bank.h * bank.w))))
    most = max(
        1,
        min(most, _POINTERS // segments, 8 * _INPUT // bank.depth if problem.merges_row else most),
    )
    if problem.is_streamed and fewest < _MANY_ROWS:
        most = min(
            most, max(fewest, _STREAMED // (problem.input.c * stride + 2 * problem.output.c))
        )
    blocks = bank.groups * ceil_div(bank.filters, width)
    return {
        "phases": problem.phase_grid(),
        "is_packed": is_packed,
        "fetches_weights": is_packed and weights > _INPUT // 2,
        "merges_row": problem.merges_row,
        "rescales_input": False,
        "rescaling": rescaling_fields(None, pixels),
        "block_columns": width,
        "chunk_segments": ceil_div(segments, ceil_div(segments, max(1, chunk // depth))),
        "chunk_depth": ceil_div(depth, ceil_div(depth, chunk)),
        **split_product("pixel", pixels, most, fewest, blocks, pixels * weights, problem.is_band),
    }


def _few_filters_fields(problem: Problem) -> dict[str, Any]:
    per_group = ceil_div(
        problem.bank.filters, declared_for("conv_few_filters").constant("kMostFilters")
    )
    return {
        **_unpacked_fields(problem, problem.bank.groups * per_group, _MOST_UNPACKED_ROWS),
        "block_filters": ceil_div(problem.bank.filters, per_group),
    }


def _small_groups_fields(problem: Problem, vectors: int) -> dict[str, Any]:
    # Each vector is one pass over an item's pixels, so those have to stay in cache.
    pixels = _STREAMED // (problem.input.c + problem.output.c)
    return _unpacked_fields(problem, vectors, min(_MOST_UNPACKED_ROWS, max(FEW_ROWS, pixels)))


def _unpacked_fields(problem: Problem, blocks: int, most_pixels: int) -> dict[str, Any]:
    """The items of the kernels whose weights are small, and are read where they lie."""
    bank, (rows, columns) = problem.bank, problem.phases()
    pixels = problem.output.n * rows[0].outputs * columns[0].outputs
    most = max(1, min(most_pixels, _POINTERS // (bank.h * bank.w)))
    work = 4 * pixels * bank.depth * bank.filters * bank.groups  # loads count
    return {
        "phases": problem.phase_grid(),
        **split_product("pixel", pixels, most, FEW_ROWS, blocks, work),
    }


def fewest_tiles(caches: float) -> int:
    """For one item, given how many times over the weights fill their share of the cache.

    Every item reads all of the weights; the further away they are, the more tiles it needs.
    """
    return REGISTER_ROWS * (1 if caches <= 2 else 2 if caches <= 8 else 4)


def _winograd_fields(call: Call, problem: Problem, tile_size: int) -> dict[str, Any]:
    bank = problem.bank
    width, positions = block_columns(bank.filters, isa_of(call)), (tile_size + 2) ** 2
    tiles = problem.tiles(tile_size)
    depth = bank.depth // 9
    weights = positions * depth * bank.filters
    fewest = fewest_tiles(weights / _TILES)
    most = max(2 * fewest, min(MOST_TILES, _TILES // (positions * (depth + width))))
    (top, _), (left, _) = problem.geometry.padding
    return {
        "top": top,
        "left": left,
        "tile_size": tile_size,
        "fetches_weights": weights > _TILES // 2,
        "block_columns": width,
        **split_product(
            "tile", tiles, most, fewest, ceil_div(bank.filters, width), tiles * weights
        ),
    }
