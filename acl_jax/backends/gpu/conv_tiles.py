"""Chooses how a convolution's matrix product is cut up among work-groups and items."""

from __future__ import annotations

from typing import NamedTuple

from acl_jax.backends.gpu.target import Target
from acl_jax.backends.plan import ceil_div, round_up


class Product(NamedTuple):
    """The sizes of one group's product."""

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
        return 2 * 4 * self.slice * (self.rows + 4 + self.columns)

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


# With the share of the multiply-add limit that each reaches on a large product.
TILES = {
    Tile(128, 128, 8, 8, 16): 0.7,
    Tile(128, 128, 8, 8, 8): 0.7,
    Tile(128, 64, 8, 8, 16): 0.7,
    Tile(128, 64, 8, 8, 8): 0.7,
    Tile(64, 128, 8, 8, 16): 0.7,
    Tile(64, 128, 8, 8, 8): 0.7,
    Tile(64, 64, 8, 8, 8): 0.6,
    Tile(128, 64, 8, 4, 16): 0.6,
    Tile(64, 64, 8, 4, 16): 0.6,
    Tile(128, 32, 8, 4, 16): 0.5,
    Tile(64, 64, 4, 4, 16): 0.45,
    Tile(64, 32, 4, 4, 16): 0.4,
    Tile(32, 64, 4, 4, 16): 0.4,
    Tile(32, 32, 4, 4, 16): 0.35,
    Tile(32, 32, 4, 4, 32): 0.35,
    Tile(4, 16, 4, 16): 0.2,
    Tile(4, 8, 4, 8): 0.2,
    Tile(4, 4, 4, 4): 0.15,
}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_SHORTEST_SPLIT = 32
_PARTIAL_SUMS = 1 << 24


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
        return cut != Cut(Tile(4, 8, 4, 8), 1), cycles(cut, product, target)
    return bool(cut.tile.slice) and not target.has_fast_local, cycles(cut, product, target)


def cycles(cut: Cut, product: Product, target: Target) -> float:
    tile, depth = cut.tile, cut.split_depth(product)
    tiles = tile.count(product) * cut.splits
    per_unit = ceil_div(tiles * tile.items, target.units * max(tile.items, 32)) * max(
        tile.items, 32
    )
    each = tile.item_rows * tile.item_columns * (depth + 24)
    busy = per_unit * each / (128 * TILES[tile])
    waiting = depth / (tile.slice or 4) * 500
    adding = 0.0
    if cut.splits > 1:
        adding = (
            5000 + cut.splits * product.rows * product.columns * product.groups / target.units / 2
        )
    return max(busy, waiting) + adding
