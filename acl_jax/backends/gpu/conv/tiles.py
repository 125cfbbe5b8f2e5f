"""Chooses how a convolution is cut up among work-groups and items."""

from __future__ import annotations

import math
from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.gpu.target import Target


class Product(NamedTuple):
    """The sizes of one group's matrix product: pixels by filters by the weights of a filter."""

    rows: int
    columns: int
    depth: int
    groups: int


class Tile(NamedTuple):
    """The macros of `conv_tiled.cl`. Without a slice, it is one item's tile in `conv_direct.cl`."""

    rows: int
    columns: int
    item_rows: int
    item_columns: int
    slice: int = 0

    @property
    def items(self) -> int:
        return self.rows * self.columns // (self.item_rows * self.item_columns)

    @property
    def local_bytes(self) -> int:
        """Two slices of four-byte values for each operand; the input's have a spare quad."""
        return 2 * 4 * self.slice * (self.rows + 4 + self.columns)

    @property
    def needs_many_registers(self) -> bool:
        """Whether an item's sums are too many for the registers of other GPUs than NVIDIA's."""
        most = _MOST_TILED_SUMS if self.slice else _MOST_DIRECT_SUMS
        return self.item_rows * self.item_columns > most

    def count(self, product: Product) -> int:
        across = ceil_div(product.columns, self.columns) * product.groups
        return ceil_div(product.rows, self.rows) * across

    def __str__(self) -> str:
        own = f"{self.item_rows}x{self.item_columns}"
        return f"{self.rows}x{self.columns}x{self.slice} in {own}" if self.slice else own


class Cut(NamedTuple):
    """A tile, and the number of parts that the depth is split into to keep the device busy."""

    tile: Tile
    splits: int

    def split_depth(self, product: Product) -> int:
        return round_up(ceil_div(max(product.depth, 1), self.splits), self.tile.slice or 4)

    def __str__(self) -> str:
        return f"{self.tile}" + f" split {self.splits}" * (self.splits > 1)


# With the share of the multiply-add limit that each reaches on a long product, on an H200.
TILES = {
    Tile(64, 128, 8, 8, 16): 0.66,
    Tile(128, 128, 8, 8, 16): 0.64,
    Tile(64, 64, 8, 4, 16): 0.64,
    Tile(128, 64, 8, 8, 8): 0.63,
    Tile(128, 32, 8, 4, 16): 0.53,
    Tile(32, 64, 4, 4, 16): 0.5,
    Tile(32, 32, 4, 4, 16): 0.44,
    Tile(32, 32, 4, 4, 32): 0.4,
    Tile(4, 8, 4, 8): 0.2,
    Tile(4, 16, 4, 16): 0.16,
    Tile(4, 4, 4, 4): 0.16,
}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_PATCHES = ((3, 2), (4, 2), (2, 1), (4, 1), (2, 2), (4, 4), (8, 1), (1, 1))
_MOST_TILED_SUMS, _MOST_DIRECT_SUMS = 16, 32  # for an item; Intel's Gen12LP spills larger tiles
_SHORTEST_SPLIT = 32  # values of the depth
_PARTIAL_SUMS = 1 << 24  # at most, which bounds the scratch memory
_BUSY_QUADS = 4096  # results for each compute unit, below which large patches leave it idle

# The terms of `_cycles`. First, what a compute unit has: arithmetic lanes, registers, and room for
# work-groups, which take whole warps.
_LANES, _REGISTERS, _RESIDENT_GROUPS, _WARP = 128, 1 << 16, 32, 32
_BASE_REGISTERS = 48  # of an item, which takes eight more for every five sums
_LATENCY, _LAUNCH = 540, 10_000  # cycles of a load from memory, and of one more launch
_SETUP_DEPTH, _SETUP_SLICES = 5, 10  # what starting and storing cost, in products and in waits
_SUMS_PER_CYCLE = 5  # that an item works off while it waits for a slice
_PARTIALS_PER_CYCLE = 6  # that a compute unit adds up


def choose_cut(product: Product, target: Target) -> Cut:
    sums = product.rows * round_up(product.columns, 4) * product.groups
    most = min(product.depth // _SHORTEST_SPLIT, _PARTIAL_SUMS // sums)
    cuts = [
        Cut(tile, splits)
        for tile in TILES
        if tile.items <= target.largest_group and tile.local_bytes <= target.local_bytes
        for splits in _SPLITS
        if splits <= max(most, 1)
    ]
    return target.choose("cut", sorted(cuts, key=lambda cut: _rank(cut, product, target)))


def _rank(cut: Cut, product: Product, target: Target) -> tuple[bool, float]:
    if target.is_cpu:  # one program for most shapes, since building takes longer than running
        return cut != Cut(Tile(4, 8, 4, 8), 1), _cycles(cut, product, target)
    lacks_local = bool(cut.tile.slice) and not target.has_fast_local
    spills = cut.tile.needs_many_registers and not target.has_many_registers
    return lacks_local or spills, _cycles(cut, product, target)


def _cycles(cut: Cut, product: Product, target: Target) -> float:
    """An estimate of the time, fitted on an H200 to the layers of ResNet-50 and MobileNetV2."""
    tile, depth = cut.tile, cut.split_depth(product)
    items, sums, step = max(tile.items, _WARP), tile.item_rows * tile.item_columns, tile.slice or 4
    per_unit = ceil_div(tile.count(product) * cut.splits * tile.items, target.units * items)
    at_once = min(_RESIDENT_GROUPS, _REGISTERS // ((_BASE_REGISTERS + 8 * sums // 5) * items))

    def wave(groups: int) -> float:
        """The time of work-groups that share a compute unit."""
        busy = groups * items * sums * (depth + _SETUP_DEPTH) / (_LANES * TILES[tile])
        waiting = (depth / step + _SETUP_SLICES) * (_LATENCY + step * sums / _SUMS_PER_CYCLE)
        return math.hypot(busy, waiting) * (groups > 0)

    partial_sums = cut.splits * product.rows * product.columns * product.groups
    adding = _LAUNCH + partial_sums / (_PARTIALS_PER_CYCLE * target.units) if cut.splits > 1 else 0
    return per_unit // at_once * wave(at_once) + wave(per_unit % at_once) + adding


def depthwise_patches(
    window: int, stride: int, quads: int, target: Target
) -> list[tuple[int, int]]:
    """The rows and columns that an item may have, best first. `quads` counts the results."""
    # Measured on an H200. AMD's gfx1030 spills a larger patch of 7x7 windows.
    best = (3, 2) if window == 3 else (4, 2)
    if stride > 1 or (window == 7 and not target.has_many_registers):
        best = (2, 1) if window == 3 else (2, 2)
    if target.is_cpu or quads < _BUSY_QUADS * target.units:
        best = (2, 1)
    return sorted(_PATCHES, key=lambda patch: patch != best)
