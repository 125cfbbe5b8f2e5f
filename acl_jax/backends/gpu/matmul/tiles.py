"""The tiles of `matmul_tiled.cl` and `matmul_direct.cl`."""

from __future__ import annotations

from acl_jax.backends.gpu.matmul.matrices import QUAD, QUAD_BYTES
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.tiling import Cut, Product, Tile, Tiling, choose_among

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
    Tile(4, 8, 4, 8): 0.2,
    Tile(1, 4, 1, 4): 0.1,
}
_ACROSS_DEPTH = {Tile(96, 128, 12, 8, 16): 0.5}  # whose rows then load in short pieces
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)


def choose_cut(product: Product, target: Target, is_along_depth: bool = True) -> Cut:
    """`is_along_depth` says that the first factor's adjacent values run along the depth."""
    tiles = TILES if is_along_depth else TILES | _ACROSS_DEPTH
    return choose_among(Tiling("product", tiles, _SPLITS, _local_bytes), product, target)


def _local_bytes(tile: Tile) -> int:
    """Two slices of each factor with their gaps, or else what the teams exchange at the end."""
    slices = 2 * (tile.slice * (tile.rows + tile.columns) // QUAD + 2 * max(8, tile.slice // 4))
    exchanged = tile.items * tile.item_columns * (tile.teams > 1)
    return QUAD_BYTES * max(slices, exchanged) if tile.slice else 0
