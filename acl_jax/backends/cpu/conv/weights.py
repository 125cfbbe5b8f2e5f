"""Chooses the method of a convolution, and gets the weights into the layout for it."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import isa_of, launch, run_now
from acl_jax.backends.cpu.conv.problem import Problem, block_columns
from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.core.call import Call, Operand
from acl_jax.core.geometry import Geometry

DIRECT = 1  # in place of Winograd's tile size

# Costs, in vector multiply-adds, measured on Zen 4.
_FETCH = 20  # of a vector of weights from main memory, which overlaps with the products
_TRANSFORM = 9  # of one position of one vector of a tile, on the way in or out
_THIN_TAP, _FOLD = 1, 8  # of starting on a tap, and of finishing a sum, in the thin kernel
_PACK = 24  # of making one vector of Winograd weights and storing it


class Packing(NamedTuple):
    isa: str
    tile_size: int


def tile_sizes(filter: FilterBank, geometry: Geometry, winograd: bool) -> tuple[int, ...]:
    """The methods that can run a convolution."""
    is_plain = geometry.stride == geometry.dilation == geometry.input_dilation == (1, 1)
    fits = (filter.h, filter.w, filter.groups) == (3, 3, 1) and 8 <= filter.channels <= 4096
    return (DIRECT, 2, 4) if winograd and is_plain and fits else (DIRECT,)


def cost(problem: Problem, tile_size: int, lanes: int, is_packed: bool) -> float:
    channels, vectors = problem.filter.channels, ceil_div(problem.filter.filters, lanes)
    if tile_size == DIRECT:
        return 9 * channels * vectors * max(problem.pixels, _FETCH)
    tiles = problem.tiles(tile_size)
    products = channels * vectors * (max(tiles, _FETCH) + _PACK * (not is_packed))
    transforms = _TRANSFORM * tiles * (ceil_div(channels, lanes) + vectors)
    return 1.1 * (tile_size + 2) ** 2 * (products + transforms)


def group_vectors(filter: FilterBank, lanes: int) -> int:
    """How many vectors hold the groups, if they are narrow enough to share them; otherwise zero."""
    together = min(filter.groups, lanes // max(filter.channels, filter.filters))
    return ceil_div(filter.groups, together) if together > 1 else 0


def filters_adjacent(weights: Operand, filter: FilterBank) -> tuple[Any, FilterBank]:
    """The weights as the narrow kernel reads them. Only a gradient's have to move."""
    if filter.filter_stride == 1:
        return weights.array, filter
    split = weights.array.reshape(-1, filter.filters, filter.groups, filter.channels)
    strides = {"channel_stride": filter.groups * filter.filters, "group_stride": filter.filters}
    return split.swapaxes(1, 3), filter._replace(filter_stride=1, **strides)


def is_thin(problem: Problem, lanes: int, winograd: bool) -> bool:
    """Whether it costs least to run vectors over the channels rather than the filters."""
    filter, geometry = problem.filter, problem.geometry
    if 2 * filter.filters > lanes:
        return False
    taps = filter.h * filter.w / math.prod(geometry.input_dilation)
    steps = taps * (ceil_div(filter.channels, lanes) + _THIN_TAP)
    own = steps * (filter.filters + ceil_div(filter.filters, 4)) + _FOLD * filter.filters
    tiled = tile_sizes(filter, geometry, winograd)[1:]
    others = [cost(problem, size, lanes, is_packed=True) / problem.pixels for size in tiled]
    return own < min([taps * filter.channels, *others])


def channels_adjacent(weights: Operand, filter: FilterBank) -> tuple[Any, FilterBank]:
    """The weights as the thin kernel reads them. A gradient's are that way already."""
    if filter.channel_stride == 1:
        return weights.array, filter
    swapped, channels = weights.array.swapaxes(2, 3), filter.channels
    strides = {"filter_stride": channels, "group_stride": filter.filters * channels}
    return swapped, filter._replace(channel_stride=1, **strides)


def packed(call: Call, weights: Operand, filter: FilterBank, tile_size: int) -> Any:
    """The panels: a constant if the weights are known, and otherwise a kernel's result."""
    isa = isa_of(call)
    plan: dict[str, Any] = {"filter": filter, "block_columns": block_columns(filter.filters, isa)}
    kernel, depth = "pack_panels", filter.depth
    if tile_size != DIRECT:
        kernel, depth = "pack_winograd", (tile_size + 2) ** 2 * filter.channels
        plan["tile_size"] = tile_size
    size = filter.groups * round_up(filter.filters, isa.lanes) * depth
    if weights.value is None:
        return launch(call, kernel, plan, [weights.array], [Operand.fresh((size,), np.float32)])
    panels = np.empty(size, np.float32)
    run_now(call, kernel, plan, [np.ascontiguousarray(weights.value, np.float32), panels])
    return panels


def pack_ahead(call: Call) -> tuple[Hashable, Any] | None:
    """Packs for `prepare`, which does not know the image's size. Wide layers have small images."""
    weights, geometry = call.operands[1], call.options["geometry"]
    filter = FilterBank.of(weights.shape, geometry.groups)
    if weights.size == 0 or filter.is_depthwise or group_vectors(filter, isa_of(call).lanes):
        return None
    tile_size = DIRECT
    if len(tile_sizes(filter, geometry, call.options["winograd"])) > 1 and filter.channels >= 16:
        tile_size = 2 if filter.channels * filter.filters >= 512 * 512 else 4
    return Packing(call.device, tile_size), packed(call, weights, filter, tile_size)
