"""The tiles of the convolution kernels, and the patches of the depthwise one."""

from __future__ import annotations

from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.tiling import Cut, Product, Tile, Tiling, choose_among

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
_BUSY_QUADS = 4096  # results for each compute unit, below which large patches leave it idle


def choose_cut(product: Product, target: Target) -> Cut:
    return choose_among(Tiling("cut", TILES, _SPLITS, _local_bytes), product, target)


def _local_bytes(tile: Tile) -> int:
    """Two slices of four-byte values for each operand; the input's have a spare quad."""
    return 2 * 4 * tile.slice * (tile.rows + 4 + tile.columns)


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
