"""Every 8-bit kernel and dot product, bit for bit against int64 NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.backends.cpu.isa import Isa, load
from acl_jax.backends.cpu.quantized import weights as int8_weights
from acl_jax.core.geometry import Geometry
from acl_jax.ops.quantized.convolution import convolve_quantized
from tests.conftest import GPU, ISAS, require
from tests.support import assert_same, custom_calls, int8_reference, random, seeds
from tests.support.int8_layers import BYTES, check_layer, tensor

WITHOUT_EXTENSIONS = [
    f"{name} without extensions" for name in ISAS if int8_weights.exact_quads(load(name[4:]))
]
SAME = ((1, 1), (1, 1))


@pytest.fixture(params=[*ISAS, *WITHOUT_EXTENSIONS, GPU, "xla"])
def engine(request, monkeypatch):
    """A back end. Plans ask for extensions while they are lowered, so call it under a new jit."""
    if request.param in WITHOUT_EXTENSIONS:
        monkeypatch.setattr(Isa, "has", lambda self, extension: False)
    return require(request.param.split()[0])


@pytest.fixture(params=[2, 4])
def tile_size(request, monkeypatch):
    """Makes the planner take Winograd's algorithm with these tiles wherever that is exact."""
    monkeypatch.setattr(
        int8_weights, "cost", lambda _, method, __: method.tile_size != request.param
    )
    return request.param


@st.composite
def geometries(draw, window, groups):
    """A geometry, and an image that is large enough for it."""
    sides = st.tuples(st.integers(-1, 4), st.integers(-1, 4))
    geometry = Geometry(
        draw(st.sampled_from([(1, 1), (2, 2), (1, 3)])),
        draw(st.tuples(sides, sides)),
        draw(st.sampled_from([(1, 1), (1, 1), (2, 3)])),
        draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (3, 1)])),
        groups,
    )
    extra = draw(st.integers(2, 4)), draw(st.integers(2, 19))
    spans = ((k - 1) * gap + 1 for k, gap in zip(window, geometry.dilation, strict=True))
    return geometry, [span + more for span, more in zip(spans, extra, strict=True)]


@given(data=st.data(), seed=seeds)
def test_dense_and_grouped(engine, data, seed):
    window = data.draw(st.sampled_from([(1, 1), (3, 3), (2, 5), (7, 7)]))
    groups = data.draw(st.sampled_from([1, 1, 3]))
    channels = data.draw(st.sampled_from([1, 2, 3, 4, 15, 16, 33, 64, 67]))
    filters = data.draw(st.sampled_from([2, 7, 8, 17, 32, 47, 64, 65]))
    geometry, size = data.draw(geometries(window, groups))
    shapes = (2, *size, groups * channels), (*window, channels, groups * filters)
    check_layer(engine, seed, *shapes, geometry)


@pytest.mark.parametrize("pixels", [1, 5, 6, 7, 13, 401])
def test_pointwise_at_the_edges_of_tiles(engine, pixels):
    for seed, (channels, filters) in enumerate([(8, 49), (63, 16), (128, 130)]):
        shapes = (1, 1, pixels, channels), (1, 1, channels, filters)
        check_layer(engine, 3 * pixels + seed, *shapes, Geometry())


@given(data=st.data(), seed=seeds)
def test_depthwise(engine, data, seed):
    window = data.draw(st.sampled_from([(3, 3), (5, 5), (1, 7), (2, 4)]))
    channels = data.draw(st.sampled_from([1, 3, 8, 17, 48, 64, 71]))
    geometry, size = data.draw(geometries(window, channels))
    filters = channels * data.draw(st.sampled_from([1, 1, 2]))
    check_layer(engine, seed, (2, *size, channels), (*window, 1, filters), geometry)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("single_rounding", [False, True])
def test_depthwise_as_mobile_networks_have_it(engine, stride, single_rounding):
    rng = np.random.default_rng(stride)
    x, w = (
        tensor(rng, (2, 7, 19, 83), 1 / 32, BYTES[stride - 1]),
        tensor(rng, (3, 3, 1, 83), 1, np.int8),
    )
    w = acl.QTensor(w.values, acl.QuantizationInfo(rng.uniform(0.5, 1, 83), 0, np.int8, -1))
    geometry, result = Geometry((stride, stride), SAME, groups=83), acl.QuantizationInfo(9.0, -5)
    options = {"out_quantization": result, "single_rounding": single_rounding, "backend": engine}
    got = jax.jit(lambda x: convolve_quantized(x, w, geometry=geometry, **options))(x)
    want = int8_reference.layer(x, w, None, None, geometry, result, None, single_rounding)
    assert_same(got.values, want)


@pytest.mark.parametrize(
    ("size", "channels", "filters", "padding"),
    [
        ((1, 1), 8, 3, SAME),
        ((7, 9), 33, 65, SAME),
        ((14, 16), 64, 32, ((0, 0), (0, 0))),
        ((5, 31), 15, 47, ((3, 0), (-1, 6))),
    ],
)
def test_winograd(engine, tile_size, size, channels, filters, padding):
    shapes = (2, *size, channels), (3, 3, channels, filters)
    for seed in channels, filters:
        check_layer(engine, seed + tile_size, *shapes, Geometry(padding=padding), traced=False)


def exact_sums(engine, x, w, zero_point=0):
    """The sums of a convolution with constant weights, its kernels, and the right sums."""
    x = acl.QTensor(x, acl.QuantizationInfo(1.0, zero_point, x.dtype))
    w = acl.QTensor(w, acl.QuantizationInfo(1.0, 0, w.dtype))

    def run(x):
        return acl.conv2d(x, w, padding="SAME", backend=engine)

    geometry = Geometry(padding=((w.shape[0] // 2,) * 2,) * 2)
    assert_same(jax.jit(run)(x), int8_reference.layer(x, w, None, None, geometry))
    return custom_calls(run, x)


@pytest.mark.parametrize("channels", [113, 115])
@pytest.mark.parametrize("zero_point", [0, 255])
def test_winograd_is_exact_on_the_worst_values_or_is_not_used(
    engine, tile_size, channels, zero_point
):
    signs = np.array([1, 1, -1, -1, 1, 1, 1, 1, 1, 1, 1, 1, 1])[np.arange(-1, 12)]
    pattern = np.broadcast_to(np.outer(signs, signs)[..., None] > 0, (1, 13, 13, channels))
    w = np.broadcast_to(np.int8([127, -128]), (3, 3, channels, 2))
    kernels = exact_sums(
        engine,
        np.uint8(255 - zero_point) * pattern + np.uint8(zero_point) * ~pattern,
        w,
        zero_point,
    )
    fits = tile_size == 2 or 255 * 128 * 9 * channels < 2**25
    assert engine not in ISAS or kernels == [
        "acl_cpu_int8_winograd" if fits else "acl_cpu_int8_conv"
    ]


@pytest.mark.parametrize(
    "pair", [(64, 64), (64, 65), (-64, -64), (-64, -65), (127, -128), (127, 127)]
)
def test_nothing_saturates_around_the_limit_of_byte_products(engine, pair, monkeypatch):
    monkeypatch.setattr(int8_weights, "cost", lambda _, method, __: -method.dot.size)
    w = np.tile(np.int8(pair), 32).reshape(1, 1, 64, 1)
    exact_sums(engine, np.full((1, 2, 2, 64), 255, np.uint8), w)


@pytest.mark.parametrize(
    ("a", "b", "want"),
    [(np.uint8(255), np.int8(127), 2072640), (np.int8(-128), np.int8(-128), 1048576)],
)
def test_the_largest_products_do_not_saturate(engine, a, b, want):
    a, b = np.full((1, 64), a), np.full((64, 1), b)
    assert jax.jit(lambda a, b: acl.gemmlowp(a, b, backend=engine))(a, b).item() == want
    assert jax.jit(lambda a: acl.gemmlowp(a, b, backend=engine))(a).item() == want


@pytest.mark.parametrize("ratio", [2.0**-40, 2.0**-31, 3e-7, 0.25, 0.5, 1.0, 1.5, 300.0])
@pytest.mark.parametrize("single_rounding", [False, True])
def test_output_stage_over_the_range_of_sums(engine, ratio, single_rounding):
    extremes = [2**31 - 1, -(2**31), 2**30, -(2**30)]
    bias = np.int32([*range(-40, 40), *extremes, *random(49, np.int32) >> np.arange(49) % 31])
    x = acl.QTensor(np.zeros((1, 1, 1, 4), np.uint8), acl.QuantizationInfo(ratio, 0, np.uint8))
    w = acl.QTensor(np.ones((1, 1, 4, len(bias)), np.int8), acl.QuantizationInfo(1.0))
    result = acl.QuantizationInfo(1.0, 3)
    options = {"out_quantization": result, "single_rounding": single_rounding, "backend": engine}
    got = jax.jit(lambda x, b: convolve_quantized(x, w, b, geometry=Geometry(), **options))(x, bias)
    want = int8_reference.layer(x, w, bias, None, Geometry(), result, None, single_rounding)
    assert_same(got.values, want)
