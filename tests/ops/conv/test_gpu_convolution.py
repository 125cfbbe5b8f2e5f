"""Every tile and variant of the GPU convolutions, of which a device's defaults reach only a few."""

import jax
import numpy as np
import pytest

from acl_jax.backends.gpu import tuning_cache
from acl_jax.backends.gpu.conv.tiles import TILES
from acl_jax.backends.gpu.tiling import Cut, Tile
from acl_jax.core.geometry import Geometry
from acl_jax.ops.conv.convolution import convolve
from tests.support import assert_close, random
from tests.support.convolution import lax_conv
from tests.support.int8_layers import check_layer

SAME = ((1, 1), (1, 1))


def offered(calls, name):
    ((backend, call),) = calls
    return backend.plan(call, {})[1].offered[name]


def check(gpu, choosing, x, w, geometry, dtype=np.float32, **chosen):
    x, w = random(x, dtype), random(w, dtype, seed=1)
    want = lax_conv(np.float32(x), np.float32(w), *geometry)
    bias, residual = random(want.shape[-1:], dtype, 2), random(want.shape, dtype, 3)
    choosing(**chosen)
    with tuning_cache.noting() as calls:
        options = {"geometry": geometry, "activation": "relu", "backend": gpu}
        got = jax.jit(lambda x, r: convolve(x, w, bias, r, **options))(x, residual)
    for name, candidate in chosen.items():
        if candidate not in offered(calls, name):
            pytest.skip(f"{candidate} does not fit this device")
    assert_close(got, np.maximum(want + bias + residual, 0), 1e-5 if dtype == np.float32 else 1e-3)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_tile_with_ragged_edges(gpu, choosing, tile):
    for splits in 1, 3:
        shapes = (2, 9, 17, 24), (3, 3, 12, 2 * 140)
        check(gpu, choosing, *shapes, Geometry((1, 2), SAME, groups=2), cut=str(Cut(tile, splits)))


@pytest.mark.optimized
def test_a_tile_over_odd_channels_in_float16(gpu, choosing):
    cut = str(Cut(Tile(32, 32, 4, 4, 16), 2))
    shapes = (1, 21, 19, 3), (7, 7, 3, 37)
    check(gpu, choosing, *shapes, Geometry((2, 2), ((3, 3), (2, 0))), np.float16, cut=cut)


@pytest.mark.optimized
@pytest.mark.parametrize("splits", [1, 2])
def test_a_tile_in_8_bits(gpu, choosing, splits):
    choosing(cut=str(Cut(Tile(32, 32, 4, 4, 16), splits)))
    for seed in range(3):
        check_layer(gpu, seed, (2, 7, 6, 20), (3, 3, 20, 36), Geometry(padding=SAME))


@pytest.mark.parametrize(("patch", "stride"), [("(4, 2)", 1), ("(2, 2)", 2)])
def test_depthwise_patches(gpu, choosing, patch, stride):
    geometry = Geometry((stride, stride), SAME, groups=8)
    check(gpu, choosing, (2, 19, 9, 8), (3, 3, 1, 8), geometry, patch=patch)


def check_weight_gradient(gpu, x, w, geometry):
    x, w = random(x), random(w, seed=1)
    cotangent = random(lax_conv(x, w, *geometry).shape, seed=2)

    def gradient(function):
        return jax.jit(lambda x, w: jax.vjp(lambda w: function(x, w), w)[1](cotangent)[0])(x, w)

    with tuning_cache.noting() as calls:
        got = gradient(lambda x, w: convolve(x, w, None, None, geometry=geometry, backend=gpu))
    assert_close(got, gradient(lambda x, w: lax_conv(x, w, *geometry)), 1e-5)
    ((backend, call),) = calls
    return [launch.kernel for launch in backend.job(call)[0].launches]


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("x", "w", "geometry"),
    [
        ((3, 9, 7, 8), (3, 3, 8, 37), Geometry(padding=SAME)),
        ((2, 21, 19, 3), (7, 5, 3, 20), Geometry((2, 3), ((3, 0), (-1, 2)))),
        ((2, 9, 9, 40), (2, 3, 20, 36), Geometry(dilation=(2, 1), groups=2)),
        ((2, 9, 9, 18), (1, 1, 18, 70), Geometry()),
        ((2, 9, 9, 8), (1, 1, 8, 16), Geometry(padding=((1, -1), (0, 0)))),
    ],
)
def test_weight_gradients_in_tiles(gpu, choosing, x, w, geometry):
    choosing(product=str(Cut(Tile(32, 32, 4, 4, 16), 2)))
    assert check_weight_gradient(gpu, x, w, geometry)[0] == "matmul_tiled"


@pytest.mark.optimized
@pytest.mark.parametrize(("window", "stride"), [((3, 3), (1, 1)), ((2, 5), (2, 3))])
def test_depthwise_weight_gradients_of_many_slabs(gpu, window, stride):
    geometry = Geometry(stride, SAME, groups=8)
    kernels = check_weight_gradient(gpu, (5, 70, 70, 8), (*window, 1, 8), geometry)
    assert kernels == ["sum_depthwise_slabs", "add_slabs", "add_slabs"]
