"""Chooses how a matrix product is cut up among work-groups and items.

Convolution and `matmul` have kernels of their own, and each describes those as a `Tiling`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.gpu.target import Target


class Product(NamedTuple):
    """The sizes of `groups` matrix products: a convolution's groups, or the members of a batch."""

    rows: int
    columns: int
    depth: int
    groups: int


class Tile(NamedTuple):
    """The macros of a tiled kernel. Without a slice, it is one item's tile in a direct kernel."""

    rows: int
    columns: int
    item_rows: int
    item_columns: int
    slice: int = 0
    teams: int = 1  # which share each slice; only `matmul` has several

    @property
    def sums(self) -> int:
        """Of one item."""
        return self.item_rows * self.item_columns

    @property
    def items(self) -> int:
        return self.rows * self.columns // self.sums * self.teams

    @property
    def needs_many_registers(self) -> bool:
        """Whether an item's sums are too many for the registers of other GPUs than NVIDIA's."""
        return self.sums > (_MOST_TILED_SUMS if self.slice else _MOST_DIRECT_SUMS)

    def count(self, product: Product) -> int:
        across = ceil_div(product.columns, self.columns) * product.groups
        return ceil_div(product.rows, self.rows) * across

    def __str__(self) -> str:
        own = f"{self.item_rows}x{self.item_columns}" + f" by {self.teams}" * (self.teams > 1)
        return f"{self.rows}x{self.columns}x{self.slice} in {own}" if self.slice else own


class Cut(NamedTuple):
    """A tile, and the number of parts that the depth is split into to keep the device busy."""

    tile: Tile
    splits: int

    def split_depth(self, product: Product) -> int:
        return round_up(ceil_div(max(product.depth, 1), self.splits), self.tile.slice or 4)

    def __str__(self) -> str:
        return f"{self.tile}" + f" split {self.splits}" * (self.splits > 1)


class Tiling(NamedTuple):
    """What one family's kernels offer."""

    setting: str  # its name in the tuner
    tiles: Mapping[Tile, float]  # with the share of the multiply-add limit that each reaches
    splits: Sequence[int]
    local_bytes: Callable[[Tile], int]


_ON_A_CPU = Cut(Tile(4, 8, 4, 8), 1)
_MOST_TILED_SUMS, _MOST_DIRECT_SUMS = 16, 32  # for an item; Intel's Gen12LP spills larger tiles
_SHORTEST_SPLIT = 32  # values of the depth
_PARTIAL_SUMS = 1 << 24  # at most, which bounds the scratch memory

# The terms of `_cycles`. First, what a compute unit has: arithmetic lanes, registers, and room for
# work-groups, which take whole warps.
_LANES, _REGISTERS, _RESIDENT_GROUPS, _WARP = 128, 1 << 16, 32, 32
_BASE_REGISTERS = 48  # of an item, which takes eight more for every five sums
_LATENCY, _LAUNCH = 540, 10_000  # cycles of a load from memory, and of one more launch
_SETUP_DEPTH, _SETUP_SLICES = 5, 10  # what starting and storing cost, in products and in waits
_SUMS_PER_CYCLE = 5  # that an item works off while it waits for a slice
_PARTIALS_PER_CYCLE = 6  # that a compute unit adds up


def choose_among(tiling: Tiling, product: Product, target: Target) -> Cut:
    sums = product.rows * round_up(product.columns, 4) * product.groups
    most = min(product.depth // _SHORTEST_SPLIT, _PARTIAL_SUMS // sums)
    cuts = [
        Cut(tile, splits)
        for tile in tiling.tiles
        if tile.items <= target.largest_group and tiling.local_bytes(tile) <= target.local_bytes
        for splits in tiling.splits
        if splits <= max(most, 1)
    ]
    cuts.sort(key=lambda cut: _rank(cut, tiling.tiles[cut.tile], product, target))
    return target.choose(tiling.setting, cuts)


def _rank(cut: Cut, share: float, product: Product, target: Target) -> tuple[bool, float]:
    cycles = _cycles(cut, share, product, target)
    if target.is_cpu:  # one program for most shapes, since building takes longer than running
        return cut != _ON_A_CPU, cycles
    lacks_local = bool(cut.tile.slice) and not target.has_fast_local
    spills = cut.tile.needs_many_registers and not target.has_many_registers
    return lacks_local or spills, cycles


def _cycles(cut: Cut, share: float, product: Product, target: Target) -> float:
    """An estimate of the time, fitted on an H200 to the layers of ResNet-50 and MobileNetV2."""
    tile, depth = cut.tile, cut.split_depth(product) / cut.tile.teams
    items, sums, step = max(tile.items, _WARP), tile.sums, (tile.slice or 4) / tile.teams
    per_unit = ceil_div(tile.count(product) * cut.splits * tile.items, target.units * items)
    registers = (_BASE_REGISTERS + 8 * sums // 5) * items
    at_once = max(1, min(_RESIDENT_GROUPS, _REGISTERS // registers))

    def wave(groups: int) -> float:
        """The time of work-groups that share a compute unit."""
        busy = groups * items * sums * (depth + _SETUP_DEPTH) / (_LANES * share)
        waiting = (depth / step + _SETUP_SLICES) * (_LATENCY + step * sums / _SUMS_PER_CYCLE)
        return math.hypot(busy, waiting) * (groups > 0)

    partial_sums = cut.splits * product.rows * product.columns * product.groups
    adding = _LAUNCH + partial_sums / (_PARTIALS_PER_CYCLE * target.units) if cut.splits > 1 else 0
    return per_unit // at_once * wave(at_once) + wave(per_unit % at_once) + adding
