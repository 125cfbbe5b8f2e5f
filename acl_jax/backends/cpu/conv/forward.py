"""Plans convolution, and its gradient in the input, which is another convolution."""

from __future__ import annotations

from typing import Any

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, isa_of, launch, threads
from acl_jax.backends.cpu.conv import weights as conv_weights
from acl_jax.backends.cpu.conv.problem import Problem, block_columns, pieces_for_threads
from acl_jax.backends.cpu.conv.weights import DIRECT
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call

# Sizes in float32 values. Together they fit a second-level cache of 512 KB.
_CHUNK = 32 << 10  # of a panel, while all of an item's pixels pass over it
_INPUT = 64 << 10  # of an item's input, which every block reads again
_TILES = 96 << 10  # of an item's transformed tiles, in and out
_STREAMED = 16 << 10  # of an item's input and output, if the next item's are fetched meanwhile
_POINTERS = 32 << 10
_THIN_BLOCK = 4  # kMostFilters in thin_conv.cc


@CPU.implements(
    "conv2d", why_unsupported=unless_dtype(*FLOATS), widen=True, pack=conv_weights.pack_ahead
)
@CPU.implements("conv2d_input_adjoint", why_unsupported=unless_dtype(*FLOATS), widen=True)
def plan_conv(call: Call) -> Any:
    problem = Problem.of(call)
    x, w, bias, residual, _ = call.operands
    weights, phases, lanes = w.array, problem.phase_table(), isa_of(call).lanes
    if problem.filter.is_depthwise:
        kernel, fields = "depthwise", depthwise_fields(problem)
    elif vectors := conv_weights.group_vectors(problem.filter, lanes):
        weights, filter = conv_weights.filters_adjacent(w, problem.filter)
        problem = problem._replace(filter=filter)
        kernel, fields = "narrow_conv", _narrow(problem, vectors)
    elif conv_weights.is_thin(problem, lanes, call.options["winograd"]):
        weights, filter = conv_weights.channels_adjacent(w, problem.filter)
        problem = problem._replace(filter=filter)
        kernel, fields = "thin_conv", _thin(problem)
    else:
        tile_size, panels = _method(call, problem)
        weights = weights if panels is None else panels
        if tile_size == DIRECT:
            kernel, fields = "conv", direct_fields(call, problem, panels is not None)
        else:
            kernel, fields = "winograd", _winograd(call, problem, tile_size)
    lead_rows = fields.get("tile_size", 1) - 1
    plan = {"layer": problem.layer_fields(call.options["activation"], lead_rows), **fields}
    inputs = [x.array, weights, bias and bias.array, residual and residual.array, phases]
    return launch(call, kernel, plan, inputs)


def _method(call: Call, problem: Problem) -> tuple[int, Any]:
    """The cheapest tile size, and its panels. The direct kernel packs traced weights itself."""
    w, prepared, packing = call.operands[1], call.operands[4], call.options["packing"]
    ready = packing.tile_size if packing and packing.isa == call.device else None
    tile_size = min(
        conv_weights.tile_sizes(problem.filter, problem.geometry, call.options["winograd"]),
        key=lambda size: conv_weights.cost(
            problem, size, isa_of(call).lanes, is_packed=size == ready or w.value is not None
        ),
    )
    if tile_size == ready:
        return tile_size, prepared.array
    if tile_size == DIRECT and w.value is None:
        return tile_size, None
    return tile_size, conv_weights.packed(call, w, problem.filter, tile_size)


def depthwise_fields(problem: Problem) -> dict[str, Any]:
    rows, columns = problem.phases()
    work = problem.pixels * problem.output.c * (problem.filter.depth + 8)  # loads and stores count
    pieces = pieces_for_threads(4 * work, problem.threads)
    return {
        "row_phases": len(rows),
        "column_phases": len(columns),
        "rows_per_item": ceil_div(problem.output.n * problem.output.h, pieces),
    }


def split_product(
    rows: int, most_rows: int, fewest_rows: int, blocks: int, work: int, is_band: bool = False
) -> dict[str, int]:
    """Cuts a product into items: by rows while each keeps enough of them, and then by blocks."""
    workers = 1 if is_band else threads()
    wanted = pieces_for_threads(work, workers)
    pieces = max(ceil_div(rows, most_rows), min(wanted, rows // fewest_rows))
    if pieces * blocks < wanted:
        pieces = max(pieces, min(ceil_div(min(wanted, workers), blocks), rows // 6))
    if pieces > workers:
        pieces = min(round_up(pieces, workers), rows)
    block_pieces = min(blocks, ceil_div(wanted, pieces))
    while pieces * block_pieces % workers and 1 < block_pieces < blocks:
        block_pieces += 1
    return {"pieces": pieces, "max_rows": ceil_div(rows, pieces), "block_pieces": block_pieces}


def direct_fields(call: Call, problem: Problem, is_packed: bool) -> dict[str, Any]:
    filter, (rows, columns) = problem.filter, problem.phases()
    width = block_columns(filter.filters, isa_of(call))
    depth = filter.channels * (filter.w if problem.merges_row else 1)
    segments = filter.depth // depth
    chunk = max(min(1024, _CHUNK // width), depth if problem.merges_row else 0)

    pixels = problem.output.n * rows[0].outputs * columns[0].outputs
    weights = filter.depth * filter.filters * filter.groups
    # Every piece reads all of the weights, so large or unpacked ones call for large pieces.
    fewest = 24 if is_packed and weights <= _INPUT else 192
    stride = rows[0].stride * columns[0].stride
    most = max(fewest, min(512, _INPUT // (problem.input.c * min(stride, filter.h * filter.w))))
    most = max(
        1,
        min(
            most, _POINTERS // segments, 8 * _INPUT // filter.depth if problem.merges_row else most
        ),
    )
    if problem.is_streamed and fewest < 192:
        most = min(
            most, max(fewest, _STREAMED // (problem.input.c * stride + 2 * problem.output.c))
        )
    blocks = filter.groups * ceil_div(filter.filters, width)
    return {
        "row_phases": len(rows),
        "column_phases": len(columns),
        "is_packed": is_packed,
        "fetches_weights": is_packed and weights > _INPUT // 2,
        "merges_row": problem.merges_row,
        "block_columns": width,
        "chunk_segments": ceil_div(segments, ceil_div(segments, max(1, chunk // depth))),
        "chunk_depth": ceil_div(depth, ceil_div(depth, chunk)),
        **split_product(pixels, most, fewest, blocks, pixels * weights, problem.is_band),
    }


def _thin(problem: Problem) -> dict[str, Any]:
    per_group = ceil_div(problem.filter.filters, _THIN_BLOCK)
    return {
        **_unpacked(problem, problem.filter.groups * per_group, 256),
        "block_filters": ceil_div(problem.filter.filters, per_group),
    }


def _narrow(problem: Problem, vectors: int) -> dict[str, Any]:
    # Each vector is one pass over an item's pixels, so those have to stay in cache.
    pixels = _STREAMED // (problem.input.c + problem.output.c)
    return _unpacked(problem, vectors, min(256, max(24, pixels)))


def _unpacked(problem: Problem, blocks: int, most_pixels: int) -> dict[str, Any]:
    """The items of the kernels whose weights are small, and are read where they lie."""
    filter, (rows, columns) = problem.filter, problem.phases()
    pixels = problem.output.n * rows[0].outputs * columns[0].outputs
    most = max(1, min(most_pixels, _POINTERS // (filter.h * filter.w)))
    work = 4 * pixels * filter.depth * filter.filters * filter.groups  # loads count
    return {
        "row_phases": len(rows),
        "column_phases": len(columns),
        **split_product(pixels, most, 24, blocks, work),
    }


def _winograd(call: Call, problem: Problem, tile_size: int) -> dict[str, Any]:
    filter = problem.filter
    width, positions = block_columns(filter.filters, isa_of(call)), (tile_size + 2) ** 2
    tiles = problem.tiles(tile_size)
    weights = positions * filter.channels * filter.filters
    # Every piece reads all of the weights; the further away they are, the more tiles it needs.
    fewest = 6 if weights <= 2 * _TILES else 12 if weights <= 8 * _TILES else 24
    most = max(2 * fewest, min(48, _TILES // (positions * (filter.channels + width))))
    (top, _), (left, _) = problem.geometry.padding
    return {
        "top": top,
        "left": left,
        "tile_size": tile_size,
        "fetches_weights": weights > _TILES // 2,
        "block_columns": width,
        **split_product(tiles, most, fewest, ceil_div(filter.filters, width), tiles * weights),
    }
