"""Plans the 8-bit convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, launch, threads
from acl_jax.backends.cpu.conv.forward import split_product
from acl_jax.backends.cpu.conv.problem import Problem, pieces_for_threads
from acl_jax.backends.cpu.conv.weights import DIRECT
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.quantized import weights as int8_weights
from acl_jax.backends.cpu.quantized.weights import (
    Method,
    Weights,
    block_columns,
    channel_table,
    sign_flip,
)
from acl_jax.backends.shapes.conv import STAGES
from acl_jax.core.call import Call
from acl_jax.tensor.output_stage import OutputStage

# Sizes in bytes, for a first-level cache of 32 KB and a second of 512 KB.
_ROWS = 24 << 10  # of an item's patches, which every block reads again
_NEAR = 256 << 10  # of weights that stay in cache from one item to the next
_TILES = 256 << 10  # of an item's transformed tiles, in and out


@CPU.implements("quantized_conv2d", pack=int8_weights.pack_ahead)
def plan_conv(call: Call) -> Any:
    x, _, bias, residual, prepared = call.operands
    weights, stage = Weights(call), call.options["stage"]
    isa, filter = weights.isa, weights.filter
    problem = Problem.of(call)
    zero_points = None
    if filter.is_depthwise:
        kernel, fields = "int8_depthwise", _depthwise(problem, weights)
        dot, panels = weights.depthwise_dot(), weights.operand.array
        zero_points = weights.origins(dot)
    else:
        method = _method(problem, weights, call.options["packing"])
        is_ready = method == call.options["packing"]
        dot, panels = method.dot, prepared.array if is_ready else weights.packed(method)
        if method.tile_size == DIRECT:
            kernel, fields = "int8_conv", _direct(problem, weights, method, x.dtype)
        else:
            kernel, fields = "int8_winograd", _winograd(problem, isa, method.tile_size)
        if dot.size == 4 and np.any(weights.quad_zero_points):
            zero_points = channel_table(weights.quad_zero_points, filter, isa)

    factors = np.stack([channel_table(row, filter, isa) for row in _factors(stage)])
    plan = {
        "shapes": problem.layer_fields(None, 0)[:4],
        "encoding": _encoding(x.dtype, call.options["zero_points"][0], dot.input_dtype),
        "kind": STAGES.index(stage.kind),
        "result": _encoding(stage.dtype, stage.zero_point),
        "residual": _encoding((residual or x).dtype, stage.residual_zero_point),
        "reals": [float(value) for value in (stage.residual_scale, stage.low, stage.high)],
        "factors_stride": factors.shape[1],
        "dot": dot,
        **fields,
    }
    inputs = [x.array, panels, bias and bias.array, residual and residual.array]
    return launch(call, kernel, plan, [*inputs, problem.phase_table(), factors, zero_points])


def _encoding(dtype: np.dtype, zero_point: int, seen_as: Any = np.uint8) -> tuple[int, int]:
    gain = sign_flip(dtype) - sign_flip(seen_as)
    return abs(gain), zero_point + gain


def _factors(stage: OutputStage) -> tuple[np.ndarray, np.ndarray]:
    if stage.kind == "fixed_point":
        return stage.multipliers_and_shifts()
    return np.asarray(stage.scales, np.float32).view(np.int32), np.zeros(1, np.int32)


def _method(problem: Problem, weights: Weights, ready: Method | None) -> Method:
    methods = sorted(weights.methods(), key=lambda m: int8_weights.cost(problem, m, weights.isa))
    if weights.operand.value is None and ready in methods:
        return ready
    return next(filter(weights.is_exact, methods))


def _depthwise(problem: Problem, weights: Weights) -> dict[str, Any]:
    (rows, columns), source = problem.phases(), problem.input
    work = problem.pixels * source.c * (problem.filter.depth + 16)  # staging and stores count
    share = ceil_div(source.n * rows[0].outputs, pieces_for_threads(2 * work, threads()))
    cached = ceil_div(_NEAR // 2, source.w * source.c * rows[0].stride)
    return {
        "row_phases": len(rows),
        "column_phases": len(columns),
        "rows_per_item": min(share, cached),
        "weight_flip": weights.flip,
    }


def _direct(problem: Problem, weights: Weights, method: Method, dtype: np.dtype) -> dict[str, Any]:
    filter, isa, (rows, columns) = problem.filter, weights.isa, problem.phases()
    layout, geometry = weights.layout(method), problem.geometry
    row_bytes = 4 * layout[2]
    is_in_place = (
        method.dot.size == 4
        and dtype == method.dot.input_dtype
        and filter.h * filter.w == 1
        and filter.channels % 4 == 0
        and geometry.input_dilation == (1, 1)
        and max(map(max, geometry.padding)) <= 0
    )
    pixels = problem.output.n * rows[0].outputs * columns[0].outputs
    size = row_bytes * filter.filters * filter.groups
    # Every piece reads all of the weights, so large ones call for large pieces.
    fewest = 24 if size <= _NEAR else 96
    most = min(max(2 * fewest, _ROWS // row_bytes), 192, max(6, 4 * _NEAR // row_bytes))
    blocks = filter.groups * ceil_div(filter.filters, block_columns(isa))
    return {
        "row_phases": len(rows),
        "column_phases": len(columns),
        "panels": layout,
        "patch_stride": 0 if is_in_place else round_up(row_bytes, 64) + 64,
        **split_product(pixels, most, fewest, blocks, pixels * size // 4),
    }


def _winograd(problem: Problem, isa: Isa, tile_size: int) -> dict[str, Any]:
    filter = problem.filter
    width, positions = block_columns(isa), (tile_size + 2) ** 2
    tiles = problem.tiles(tile_size)
    size = 2 * positions * filter.channels * filter.filters
    fewest = 6 if size <= 2 * _NEAR else 12 if size <= 8 * _NEAR else 24
    most = max(2 * fewest, min(48, _TILES // (positions * (2 * filter.channels + 4 * width))))
    (top, _), (left, _) = problem.geometry.padding
    return {
        "top": top,
        "left": left,
        "tile_size": tile_size,
        **split_product(tiles, most, fewest, ceil_div(filter.filters, width), tiles * size // 4),
    }
