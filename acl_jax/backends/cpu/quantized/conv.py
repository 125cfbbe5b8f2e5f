"""Plans the 8-bit convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, threads
from acl_jax.backends.cpu.conv.forward import (
    FEW_ROWS,
    MOST_TILES,
    REGISTER_ROWS,
    fewest_tiles,
    split_product,
)
from acl_jax.backends.cpu.conv.problem import Problem, pieces_for_threads
from acl_jax.backends.cpu.conv.staging import Depth, Sharing, Staging, plan_staging
from acl_jax.backends.cpu.conv.weights import DIRECT, Arranged
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.matrix_units import VECTORS, granule
from acl_jax.backends.cpu.quantized import weights as int8_weights
from acl_jax.backends.cpu.quantized.conversion import RESIDUAL, RESULT, row_ending
from acl_jax.backends.cpu.quantized.weights import (
    Method,
    Weights,
    block_columns,
    channel_table,
    sign_flip,
)
from acl_jax.core.call import Call
from acl_jax.tensor.output_stage import OutputStage

# Sizes in bytes, for a first-level cache of 32 KB and a second of 512 KB.
_ROWS = 24 << 10  # of an item's patches, which every block reads again
_NEAR = 256 << 10  # of weights that stay in cache from one item to the next
_TILES = 256 << 10  # of an item's transformed tiles, in and out

_MOST_ROWS = 192  # pixels in one item
_DEPTHWISE_TRAFFIC = 16  # staging and storing an output cost as much as this many taps


@CPU.implements("quantized_conv2d", pack=int8_weights.pack_ahead)
def plan_conv(call: Call) -> Launches:
    x, _, bias, residual, prepared = call.operands
    weights, stage = Weights(call), call.options["stage"]
    isa, bank = weights.isa, weights.bank
    problem = Problem.each(call)[0]
    zero_points = None
    if bank.is_depthwise:
        kernel, fields = "int8_depthwise", _depthwise_fields(problem, weights)
        dot, panels = weights.depthwise_dot(), Arranged(weights.operand)
        zero_points = weights.origins(dot)
    else:
        method = _choose_method(problem, weights, call.options["packing"])
        is_ready = method == call.options["packing"]
        dot, panels = method.dot, Arranged(prepared) if is_ready else weights.pack(method)
        if method.tile_size == DIRECT:
            kernel, fields = "int8_conv", _direct_fields(problem, weights, method, x.dtype)
        else:
            kernel, fields = "int8_winograd", _winograd_fields(problem, isa, method.tile_size)
        if dot.size == 4 and np.any(weights.quad_zero_points):
            zero_points = channel_table(weights.quad_zero_points, bank, isa)

    factors = np.stack([channel_table(row, bank, isa) for row in _factors(stage)])
    layer = problem.tensor_fields() | {
        "encoding": _encoding(x.dtype, call.options["zero_points"][0], dot.input_dtype),
        "stage": {
            "kind": stage.kind,
            "result": _encoding(stage.dtype, stage.zero_point),
            "residual": _encoding((residual or x).dtype, stage.residual_zero_point),
            "residual_scale": stage.residual_scale,
            "low": stage.low,
            "high": stage.high,
            "factors_stride": factors.shape[1],
            "by_row": row_ending(None, 0, 0),
        },
        "dot": dot.name,
    }
    tables = [problem.phase_table(), factors, zero_points]
    buffers = [x, panels.buffer, bias, residual, *tables, call.result, None]
    overwritten = (RESIDUAL, RESULT) if call.result.is_whole and kernel == "int8_conv" else None
    launch = Launch(kernel, {"layer": layer, **fields}, buffers, may_overwrite=overwritten)
    return [*panels.launches, launch]


def _encoding(dtype: np.dtype, zero_point: int, seen_as: Any = np.uint8) -> dict[str, int]:
    gain = sign_flip(dtype) - sign_flip(seen_as)
    return {"flip": abs(gain), "zero_point": zero_point + gain}


def _factors(stage: OutputStage) -> tuple[np.ndarray, np.ndarray]:
    if stage.kind == "fixed_point":
        return stage.multipliers_and_shifts()
    return np.asarray(stage.scales, np.float32).view(np.int32), np.zeros(1, np.int32)


def _choose_method(problem: Problem, weights: Weights, ready: Method | None) -> Method:
    methods = sorted(weights.methods(), key=lambda m: int8_weights.cost(problem, m, weights.isa))
    if weights.operand.value is None and ready in methods:
        return ready
    return next(filter(weights.is_exact, methods))


def _depthwise_fields(problem: Problem, weights: Weights) -> dict[str, Any]:
    rows, source = problem.phases()[0], problem.input
    work = problem.pixels * source.c * (problem.bank.depth + _DEPTHWISE_TRAFFIC)
    share = ceil_div(source.n * rows[0].outputs, pieces_for_threads(2 * work, threads()))
    cached = ceil_div(_NEAR // 2, source.w * source.c * rows[0].stride)
    return {
        "phases": problem.phase_grid(),
        "rows_per_item": min(share, cached),
        "weight_flip": weights.flip,
    }


def _direct_fields(
    problem: Problem, weights: Weights, method: Method, dtype: np.dtype
) -> dict[str, Any]:
    bank, layout, geometry = problem.bank, weights.layout(method), problem.geometry
    row_bytes = 4 * layout.max_steps
    if method.unit == VECTORS:
        staging = _cut_for_vectors(problem, weights.isa, row_bytes)
    else:
        is_whole = bank.channels % (4 * granule(method.unit, weights.isa)) == 0
        may_share = is_whole and not np.any(weights.quad_zero_points)
        depth = Depth(method.unit, layout.max_steps, layout.max_steps, 4, (may_share, may_share))
        staging = plan_staging(problem, weights.isa, depth)
        row_bytes = row_bytes * staging.rows.period * staging.columns.period // (bank.h * bank.w)
    is_in_place = (
        method.dot.size == 4
        and method.unit == VECTORS
        and dtype == method.dot.input_dtype
        and bank.h * bank.w == 1
        and bank.channels % 4 == 0
        and geometry.input_dilation == (1, 1)
        and max(map(max, geometry.padding)) <= 0
    )
    return {
        "phases": problem.phase_grid(),
        "panels": layout,
        "staging": staging,
        # An odd number of cache lines, one of them spare, keeps the rows from sharing a set.
        "patch_stride": 0 if is_in_place else round_up(row_bytes, 64) + 64 | 64,
    }


def _cut_for_vectors(problem: Problem, isa: Isa, row_bytes: int) -> Staging:
    bank, (rows, columns) = problem.bank, problem.phases()
    pixels = problem.output.n * rows[0].outputs * columns[0].outputs
    size = row_bytes * bank.filters * bank.groups
    # Every piece reads all of the weights, so large ones call for large pieces.
    fewest = FEW_ROWS if size <= _NEAR else 4 * FEW_ROWS
    most = min(
        max(2 * fewest, _ROWS // row_bytes), _MOST_ROWS, max(REGISTER_ROWS, 4 * _NEAR // row_bytes)
    )
    blocks = bank.groups * ceil_div(bank.filters, block_columns(isa))
    cut = split_product("pixel", pixels, most, fewest, blocks, pixels * size // 4)
    pieces = cut["pixel_pieces"], cut["block_pieces"], cut["max_pixels"]
    return Staging(VECTORS, Sharing(bank.h), Sharing(bank.w), False, block_columns(isa), 1, *pieces)


def _winograd_fields(problem: Problem, isa: Isa, tile_size: int) -> dict[str, Any]:
    bank = problem.bank
    width, positions = block_columns(isa), (tile_size + 2) ** 2
    tiles = problem.tiles(tile_size)
    size = 2 * positions * bank.channels * bank.filters
    fewest = fewest_tiles(size / _NEAR)
    most = max(2 * fewest, min(MOST_TILES, _TILES // (positions * (2 * bank.channels + 4 * width))))
    (top, _), (left, _) = problem.geometry.padding
    return {
        "top": top,
        "left": left,
        "tile_size": tile_size,
        **split_product(
            "tile", tiles, most, fewest, ceil_div(bank.filters, width), tiles * size // 4
        ),
    }
