"""Every tile and variant of the GPU's matrix products, of which a device's defaults reach few."""

import functools
import itertools

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.gpu import tuning_cache
from acl_jax.backends.gpu.matmul.tiles import TILES
from acl_jax.backends.gpu.tiling import Cut, Tile
from acl_jax.ops.activation import parse_activation
from acl_jax.ops.matmul.matmul import multiply
from acl_jax.tensor.factors import Factors
from tests.support import assert_close, random

PLAIN, TEAMED, DIRECT = Tile(32, 32, 4, 4, 16), Tile(32, 32, 4, 4, 32, 4), Tile(4, 8, 4, 8)
ORDERS = list(itertools.product([False, True], repeat=2))


def check(gpu, choosing, cut, sizes, order=(False, False), dtype=np.float32):
    """With a bias, an activation and a residual, and batch axes that broadcast."""
    rows, depth, columns = sizes
    a, b = random((2, 1, rows, depth), dtype), random((1, 2, depth, columns), dtype, 1)
    bias, residual = random((columns,), dtype, 2), random((1, 2, rows, columns), dtype, 3)
    want = np.maximum(np.float64(a) @ np.float64(b) + bias + residual, 0)
    stored = [x.swapaxes(-1, -2) if flips else x for x, flips in zip((a, b), order, strict=True)]
    options = {"factors": Factors("batched", *order), "activation": parse_activation("relu")}
    choosing(product=str(cut))
    with tuning_cache.noting() as calls:
        got = jax.jit(functools.partial(multiply, **options, backend=gpu))(*stored, bias, residual)
    ((backend, call),) = calls
    if str(cut) not in backend.plan(call, {})[1].offered["product"]:
        pytest.skip(f"{cut} does not fit this device")
    assert_close(np.float32(got), np.float32(want), 1e-5 if dtype == np.float32 else 1e-3)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_tile_with_ragged_edges(gpu, choosing, tile):
    check(gpu, choosing, Cut(tile, 1), (tile.rows + 5, 148, tile.columns + 12))


@pytest.mark.slow
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_tile_transposed_and_split(gpu, choosing, tile):
    check(gpu, choosing, Cut(tile, 3), (tile.rows + 4, 268, tile.columns + 7), (True, True))


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("tile", [TEAMED, DIRECT], ids=str)
def test_odd_sizes_in_every_order(gpu, choosing, tile, order):
    for sizes in (37, 131, 35), (1, 1, 1), (3, 67, 1):
        check(gpu, choosing, Cut(tile, 1), sizes, order)


@pytest.mark.optimized
@pytest.mark.parametrize("tile", [PLAIN, TEAMED, DIRECT], ids=str)
def test_a_split_depth_in_float16(gpu, choosing, tile):
    check(gpu, choosing, Cut(tile, 3), (9, 204, 37), (False, True), np.float16)


def test_what_is_not_finite_stays_in_its_row_and_column(gpu, choosing):
    a, b = random((37, 131)), random((131, 35), seed=1)
    a[5, 0], b[0, 7], b[-1, -1] = np.nan, np.inf, np.nan
    for tile in TEAMED, DIRECT:
        choosing(product=str(tile))
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(acl.matmul(a, b, backend=gpu), a @ b, atol=1e-4)


def test_more_batch_axes_than_a_launch_has(gpu):
    a, b = random((2, 1, 3, 1, 2, 5, 8)), random((1, 4, 1, 2, 1, 8, 4), seed=1)
    assert_close(acl.matmul(a, b, backend=gpu), a @ b)
