"""Plans convolutions in bfloat16."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import isa_of, run_now
from acl_jax.backends.cpu.conv import weights as conv_weights
from acl_jax.backends.cpu.conv.problem import Problem
from acl_jax.backends.cpu.conv.staging import Depth, plan_staging
from acl_jax.backends.cpu.conv.weights import DIRECT, Arranged, Packing
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.launch import Launch, Memory
from acl_jax.backends.cpu.matrix_units import Arithmetic, fastest_arithmetic, granule, storing_steps
from acl_jax.backends.cpu.sources import declared_for
from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.core.call import Call, Operand

KERNEL = "conv_bfloat16"

_MOST_DEPTH = 1 << 15  # of a filter; a few rows of so many values are all that scratch should hold

# Costs in vector multiply-adds, for one vector.
_ROUND_INPUT, _ROUND_WEIGHTS, _FINISH = 1.5, 4, 3
_FETCH = 20  # of weights from main memory


class Panels(NamedTuple):
    """The layout of `kernels/cpu/conv/bfloat16.h`."""

    arithmetic: Arithmetic
    segments: int
    segment_depth: int

    def steps(self, isa: Isa) -> int:
        """Of one filter, or one pixel's window, over all parts."""
        arithmetic = self.arithmetic
        return arithmetic.parts * self.segments * arithmetic.steps(self.segment_depth, isa)


def block_columns(isa: Isa) -> int:
    return declared_for(KERNEL).constant("kSumVectors") * isa.lanes


def choose_panels(call: Call, problem: Problem) -> Panels | None:
    """The weights' layout in bfloat16, if that is permitted and is faster."""
    isa, bank = isa_of(call), problem.bank
    arithmetic = fastest_arithmetic(isa, call.precision)
    if not arithmetic.parts:
        return None
    merges_row = problem.merges_row and bank.w_stride == bank.channels * bank.channel_stride
    depth = bank.channels * (bank.w if merges_row and bank.filter_stride == 1 else 1)
    panels = Panels(arithmetic, bank.depth // depth, depth)
    padded = 2 * panels.steps(isa) // arithmetic.parts
    if padded > _MOST_DEPTH:
        return None

    is_known, vectors = call.operands[1].value is not None, ceil_div(bank.filters, isa.lanes)
    rows = problem.pixels / math.prod(problem.geometry.input_dilation)  # that meet each tap
    products = round_up(math.ceil(rows), granule(arithmetic.unit, isa)) * arithmetic.time
    own = padded * vectors * max(products, _FETCH * arithmetic.parts / 2)
    own += 2 * storing_steps(arithmetic.unit) * vectors * products
    own += rows * (_ROUND_INPUT * arithmetic.parts * padded / isa.lanes + _FINISH * vectors)
    if not is_known and not is_prepared(call, panels):
        own += _ROUND_WEIGHTS * arithmetic.parts * padded * vectors
    sizes = conv_weights.tile_sizes(
        bank, problem.geometry, call.options["winograd"], problem.planes
    )
    tiled = [conv_weights.cost(problem, size, isa.lanes, is_known) for size in sizes[1:]]
    return panels if own < min([bank.depth * vectors * max(rows, _FETCH), *tiled]) else None


def is_prepared(call: Call, panels: Panels) -> bool:
    wanted = Packing(call.device, DIRECT, panels.arithmetic)
    return call.options["packing"] == wanted and panels.segment_depth == call.operands[1].shape[-2]


def pack(call: Call, weights: Operand, bank: FilterBank, panels: Panels) -> Arranged:
    """The panels: a table if the weights are known, and otherwise a kernel's result."""
    isa, plan = isa_of(call), {"bank": bank, "panels": panels}
    size = bank.groups * round_up(bank.filters, isa.lanes) * panels.steps(isa)
    if weights.value is None:
        result = Operand.fresh((size,), np.float32)
        return Arranged(result, [Launch("pack_bfloat16", plan, [weights, result])])
    words = np.empty(size, np.float32)
    run_now(call, "pack_bfloat16", plan, [np.ascontiguousarray(weights.value, np.float32), words])
    return Arranged(words)


def pack_ahead(call: Call) -> tuple[Packing, Any] | None:
    """Packs for `prepare`: in bfloat16 where that is permitted, and seldom slower."""
    weights, geometry, isa = call.operands[1], call.options["geometry"], isa_of(call)
    bank = FilterBank.of(weights.shape, geometry.groups)
    arithmetic, plain = fastest_arithmetic(isa, call.precision), conv_weights.pack_ahead(call)
    has_rival = plain is None or (plain[0].tile_size != DIRECT and arithmetic.time > 1 / 3)
    if not arithmetic.parts or has_rival or bank.channels < 2 * isa.lanes:
        return plain
    panels = Panels(arithmetic, bank.h * bank.w, bank.channels)
    return Packing(call.device, DIRECT, arithmetic), pack(call, weights, bank, panels).buffer


def launch(
    call: Call, problem: Problem, panels: Panels, layer: Fields, buffers: Sequence[Memory]
) -> Launch:
    """Its input may be stored as it would be rounded, and its residual if the call permits that."""
    isa, arithmetic = isa_of(call), panels.arithmetic
    merges_row, steps = panels.segment_depth > problem.bank.channels, panels.steps(isa)
    multiplied = steps // arithmetic.parts * (2 * arithmetic.parts - 1)
    depth = Depth(arithmetic.unit, steps, multiplied, 2, (True, not merges_row))
    source, residual, result = map(
        declared_for(KERNEL).constant, ("kInput", "kResidual", "kOutput")
    )
    halves = {source: "input_type", residual: "residual_type", result: "result_type"}
    plan = {
        "layer": layer,
        "phases": problem.phase_grid(),
        "staging": plan_staging(problem, isa, depth),
        "panels": panels,
        "merges_row": merges_row,
        **dict.fromkeys(halves.values(), "float32"),
    }
    if arithmetic.parts > 1:
        del halves[source]
    if call.precision != "bfloat16":
        del halves[residual]
    overwritten = (residual, result) if call.result.is_whole else None
    return Launch(KERNEL, plan, buffers, arithmetic, halves=halves, may_overwrite=overwritten)
