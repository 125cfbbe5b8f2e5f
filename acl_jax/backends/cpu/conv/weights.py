"""Chooses the method of a convolution, and gets the weights into the layout for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import isa_of, run_now
from acl_jax.backends.cpu.conv.problem import Problem, block_columns
from acl_jax.backends.cpu.launch import Launch, Memory
from acl_jax.backends.cpu.matrix_units import FLOAT32, Arithmetic
from acl_jax.backends.cpu.movement.gather import plan_permutation
from acl_jax.backends.cpu.movement.relayout import plan_transposition
from acl_jax.backends.shapes.conv import FilterBank, Planes
from acl_jax.core.call import Call, Operand
from acl_jax.core.geometry import Geometry

DIRECT = 1  # in place of Winograd's tile size

# Costs, in vector multiply-adds, measured on Zen 4.
_FETCH = 20  # of a vector of weights from main memory, which overlaps with the products
_TRANSFORM = 9  # of one position of one vector of a tile, on the way in or out
_TAP, _FOLD = 1, 8  # of starting on a tap, and of finishing a sum, in `conv_few_filters`
_PACK = 24  # of making one vector of Winograd weights and storing it
WINOGRAD_HANDICAP = 1.1  # its many small products are less efficient, and a tie goes to direct

# With fewer, the transforms cost more than the products; with more, a tile outgrows the cache.
_WINOGRAD_CHANNELS = range(8, 4097)
_PREPARED_WINOGRAD_CHANNELS = 16  # the fewest at which it pays whatever the image's size
WIDE_LAYER = 512 * 512  # channels times filters; such layers usually have images of 7x7


class Packing(NamedTuple):
    """Names the layout of prepared weights."""

    isa: str
    tile_size: int
    arithmetic: Arithmetic = FLOAT32


def tile_sizes(
    bank: FilterBank, geometry: Geometry, winograd: bool, planes: Planes
) -> tuple[int, ...]:
    """The methods that can run a convolution."""
    is_plain = geometry.stride == geometry.dilation == geometry.input_dilation == (1, 1)
    fits = (planes.window_rows, bank.w, bank.groups) == (3, 3, 1)
    fits &= bank.channels in _WINOGRAD_CHANNELS and bank.depth // 9 in _WINOGRAD_CHANNELS
    fits &= planes.phase.outputs == planes.outputs and 3 * planes.phase.taps == bank.h
    return (DIRECT, 2, 4) if winograd and is_plain and fits else (DIRECT,)


def cost(problem: Problem, tile_size: int, lanes: int, is_packed: bool) -> float:
    channels, vectors = problem.bank.depth // 9, ceil_div(problem.bank.filters, lanes)
    if tile_size == DIRECT:
        return 9 * channels * vectors * max(problem.pixels, _FETCH)
    tiles = problem.tiles(tile_size)
    products = channels * vectors * (max(tiles, _FETCH) + _PACK * (not is_packed))
    transforms = _TRANSFORM * tiles * (ceil_div(channels, lanes) + vectors)
    return WINOGRAD_HANDICAP * (tile_size + 2) ** 2 * (products + transforms)


def group_vectors(bank: FilterBank, lanes: int) -> int:
    """How many vectors hold the groups, if they are small enough to share them; otherwise zero."""
    together = min(bank.groups, lanes // max(bank.channels, bank.filters))
    return ceil_div(bank.groups, together) if together > 1 else 0


class Arranged(NamedTuple):
    """Weights as a kernel reads them, and the launches that make them if they are traced."""

    buffer: Memory
    launches: Sequence[Launch] = ()


def make_filters_adjacent(
    call: Call, weights: Operand, bank: FilterBank
) -> tuple[Arranged, FilterBank]:
    """The weights for `conv_small_groups`. Only a gradient's have to move."""
    if bank.filter_stride == 1:
        return Arranged(weights), bank
    strides = {"channel_stride": bank.groups * bank.filters, "group_stride": bank.filters}
    moved = bank._replace(filter_stride=1, **strides)
    split, order = (bank.h * bank.w, bank.filters, bank.groups, bank.channels), (0, 3, 2, 1)
    if weights.value is not None:
        return Arranged(weights.value.reshape(split).transpose(order)), moved
    result = Operand.fresh(weights.shape, weights.dtype)
    return Arranged(result, [plan_permutation(call, weights, result, split, order)]), moved


def has_few_filters(problem: Problem, lanes: int, winograd: bool) -> bool:
    """Whether it costs least to run vectors over the channels rather than the filters."""
    bank, geometry = problem.bank, problem.geometry
    if 2 * bank.filters > lanes:
        return False
    taps = (
        problem.planes.phase.taps
        * problem.planes.window_rows
        * bank.w
        / math.prod(geometry.input_dilation)
    )
    steps = taps * (ceil_div(bank.channels, lanes) + _TAP)
    own = steps * (bank.filters + ceil_div(bank.filters, 4)) + _FOLD * bank.filters
    tiled = tile_sizes(bank, geometry, winograd, problem.planes)[1:]
    others = [cost(problem, size, lanes, is_packed=True) / problem.pixels for size in tiled]
    return own < min([taps * bank.channels, *others])


def make_channels_adjacent(
    call: Call, weights: Operand, bank: FilterBank
) -> tuple[Arranged, FilterBank]:
    """The weights for `conv_few_filters`. A gradient's are that way already."""
    if bank.channel_stride == 1:
        return Arranged(weights), bank
    strides = {"filter_stride": bank.channels, "group_stride": bank.filters * bank.channels}
    moved = bank._replace(channel_stride=1, **strides)
    if weights.value is not None:
        return Arranged(weights.value.swapaxes(-2, -1)), moved
    result = Operand.fresh(weights.shape, weights.dtype)
    launch = plan_transposition(call, weights, result, bank.h * bank.w, *weights.shape[-2:])
    return Arranged(result, [launch]), moved


def pack(call: Call, weights: Operand, bank: FilterBank, tile_size: int) -> Arranged:
    """The panels: a table if the weights are known, and otherwise a kernel's result."""
    isa = isa_of(call)
    plan: dict[str, Any] = {"bank": bank, "block_columns": block_columns(bank.filters, isa)}
    kernel, depth = "pack_panels", bank.depth
    if tile_size != DIRECT:
        kernel, depth = "pack_winograd", (tile_size + 2) ** 2 * (bank.depth // 9)
        plan["tile_size"] = tile_size
    size = bank.groups * round_up(bank.filters, isa.lanes) * depth
    if weights.value is None:
        result = Operand.fresh((size,), np.float32)
        return Arranged(result, [Launch(kernel, plan, [weights, result])])
    panels = np.empty(size, np.float32)
    run_now(call, kernel, plan, [np.ascontiguousarray(weights.value, np.float32), panels])
    return Arranged(panels)


def pack_ahead(call: Call) -> tuple[Packing, Any] | None:
    """Packs for `prepare`, which does not know the image's size. Wide layers have small images."""
    weights, geometry = call.operands[1], call.options["geometry"]
    bank = FilterBank.of(weights.shape, geometry.groups)
    if weights.size == 0 or bank.is_depthwise or group_vectors(bank, isa_of(call).lanes):
        return None
    tile_size = DIRECT
    if (
        len(tile_sizes(bank, geometry, call.options["winograd"], Planes.flat(bank.h))) > 1
        and bank.channels >= _PREPARED_WINOGRAD_CHANNELS
    ):
        tile_size = 2 if bank.channels * bank.filters >= WIDE_LAYER else 4
    return Packing(call.device, tile_size), pack(call, weights, bank, tile_size).buffer
