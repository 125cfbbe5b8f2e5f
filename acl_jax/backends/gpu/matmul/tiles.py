"""Chooses how a batch of matrix products is cut up among work-groups and items."""

from __future__ import annotations

import math
from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.gpu.matmul.matrices import QUAD, QUAD_BYTES
from acl_jax.backends.gpu.target import Target


class Sizes(NamedTuple):
    members: int  # of the batch
    rows: int
    columns: int
    depth: int


class Tile(NamedTuple):
    """The macros of `matmul_tiled.cl`. Without a slice, it is an item's in `matmul_direct.cl`."""

    rows: int
    columns: int
    item_rows: int
    item_columns: int
    slice: int = 0
    teams: int = 1

    @property
    def sums(self) -> int:
        """Of one item."""
        return self.item_rows * self.item_columns

    @property
    def items(self) -> int:
        return self.rows * self.columns // self.sums * self.teams

    @property
    def local_bytes(self) -> int:
        """Two slices of each factor with their gaps, or else what the teams exchange at the end."""
        slices = 2 * (self.slice * (self.rows + self.columns) // QUAD + 2 * max(8, self.slice // 4))
        exchanged = self.items * self.item_columns * (self.teams > 1)
        return QUAD_BYTES * max(slices, exchanged) if self.slice else 0

    @property
    def needs_many_registers(self) -> bool:
        """Whether an item's sums are too many for the registers of other GPUs than NVIDIA's."""
        return self.sums > (_MOST_TILED_SUMS if self.slice else _MOST_DIRECT_SUMS)

    def count(self, sizes: Sizes) -> int:
        across = ceil_div(sizes.columns, self.columns)
        return sizes.members * ceil_div(sizes.rows, self.rows) * across

    def __str__(self) -> str:
        own = f"{self.item_rows}x{self.item_columns}" + f" by {self.teams}" * (self.teams > 1)
        return f"{self.rows}x{self.columns}x{self.slice} in {own}" if self.slice else own


class Cut(NamedTuple):
    """A tile, and the number of parts that the depth is split into to keep the device busy."""

    tile: Tile
    splits: int

    def split_depth(self, sizes: Sizes) -> int:
        return round_up(ceil_div(sizes.depth, self.splits), self.tile.slice or QUAD)

    def __str__(self) -> str:
        return f"{self.tile}" + f" split {self.splits}" * (self.splits > 1)


_ONE_ROW, _FOUR_ROWS = Tile(1, 4, 1, 4), Tile(4, 8, 4, 8)
# With the share of the FMA limit that each is taken to reach on a full device.
TILES = {
    Tile(128, 128, 8, 8, 16): 0.7,
    Tile(64, 128, 8, 8, 16): 0.7,
    Tile(96, 128, 12, 8, 16): 0.72,
    Tile(64, 64, 8, 4, 16): 0.64,
    Tile(32, 64, 8, 8, 32, 4): 0.62,
    Tile(48, 32, 12, 4, 64, 8): 0.6,
    Tile(32, 32, 4, 4, 16): 0.44,
    Tile(32, 32, 4, 4, 32, 4): 0.4,
    _FOUR_ROWS: 0.2,
    _ONE_ROW: 0.1,
}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_MOST_TILED_SUMS, _MOST_DIRECT_SUMS = 16, 32  # for an item, as in the convolutions' tiles
_SHORTEST_SPLIT = 32  # values of the depth
_PARTIAL_SUMS = 1 << 24  # at most, which bounds the scratch memory

# The model that ranks the cuts is of one compute unit of NVIDIA's Hopper. `acl.tune` times them.
_LANES, _REGISTERS, _RESIDENT_GROUPS, _WARP = 128, 1 << 16, 32, 32
_BASE_REGISTERS = 48  # of an item, besides those that grow with its sums
_LATENCY, _LAUNCH = 540, 10_000  # cycles to load a slice, and to start the kernel that adds splits
_SETUP_DEPTH, _SETUP_SLICES = 5, 10  # starting and storing a tile, as arithmetic and as waiting
_SUMS_PER_CYCLE = 5  # multiply-adds of an item whose group has the unit to itself
_PARTIALS_PER_CYCLE = 6  # that a unit writes and reads back


def choose_cut(sizes: Sizes, target: Target) -> Cut:
    sums = sizes.members * sizes.rows * round_up(sizes.columns, QUAD)
    most = min(sizes.depth // _SHORTEST_SPLIT, _PARTIAL_SUMS // sums)
    cuts = [
        Cut(tile, splits)
        for tile in TILES
        if tile.items <= target.largest_group and tile.local_bytes <= target.local_bytes
        for splits in _SPLITS
        if splits <= max(most, 1)
    ]
    return target.choose("product", sorted(cuts, key=lambda cut: _rank(cut, sizes, target)))


def _rank(cut: Cut, sizes: Sizes, target: Target) -> tuple[bool, float]:
    if target.is_cpu:  # one program for most shapes, since building takes longer than running
        return cut != Cut(_FOUR_ROWS, 1), _cycles(cut, sizes, target)
    lacks_local = bool(cut.tile.slice) and not target.has_fast_local
    spills = cut.tile.needs_many_registers and not target.has_many_registers
    return lacks_local or spills, _cycles(cut, sizes, target)


def _cycles(cut: Cut, sizes: Sizes, target: Target) -> float:
    tile, depth = cut.tile, cut.split_depth(sizes) / cut.tile.teams
    items, sums, step = max(tile.items, _WARP), tile.sums, (tile.slice or 4) / tile.teams
    per_unit = ceil_div(tile.count(sizes) * cut.splits * tile.items, target.units * items)
    at_once = max(
        1, min(_RESIDENT_GROUPS, _REGISTERS // ((_BASE_REGISTERS + 8 * sums // 5) * items))
    )

    def wave(groups: int) -> float:
        busy = groups * items * sums * (depth + _SETUP_DEPTH) / (_LANES * TILES[tile])
        waiting = (depth / step + _SETUP_SLICES) * (_LATENCY + step * sums / _SUMS_PER_CYCLE)
        return math.hypot(busy, waiting) * (groups > 0)

    partial_sums = cut.splits * sizes.members * sizes.rows * sizes.columns
    adding = _LAUNCH + partial_sums / (_PARTIALS_PER_CYCLE * target.units) if cut.splits > 1 else 0
    return per_unit // at_once * wave(at_once) + wave(per_unit % at_once) + adding
