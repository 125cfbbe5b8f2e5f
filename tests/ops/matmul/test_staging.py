"""Convolution on a matrix unit gives the same sums however its taps share copies and it is cut."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.backends.cpu.conv import staging
from tests.support import assert_same, random
from tests.support.matrix_units import backends_with, forcing

AXES = st.tuples(  # window, stride, dilation, padding before and after, and room to slide in
    *(st.integers(*bounds) for bounds in [(1, 4), (1, 3), (1, 2), (0, 3), (0, 3), (0, 9)])
)


@pytest.fixture(params=["own", "model"])
def unit(request):
    with forcing(request.param):
        yield backends_with(request.param)[-1]


def staged_by_chance(seed):
    """The planner takes any of its ways that share most, for a team of a few threads."""
    ways, rng = staging._ways, np.random.default_rng(seed)

    def one_way(*args):
        found = [way for _, way in ways(*args)]
        shared = [way for way in found if way.rows.shift and way.columns.shift]
        pool = shared if shared and rng.random() < 0.6 else found
        way = pool[rng.integers(len(pool))]
        return [(0, way._replace(chunk_blocks=int(rng.integers(1, 4))))]

    patch = pytest.MonkeyPatch()
    patch.setattr(staging, "_ways", one_way)
    return patch


def check(unit, seed, layer, x, w):
    patch = staged_by_chance(seed)
    try:
        got = jax.jit(functools.partial(layer, w=w, backend=unit))(x)
    finally:
        patch.undo()
    assert_same(*(getattr(y, "values", y) for y in (got, layer(x, w, backend="xla"))))


def whole_numbers(shape, seed=0):
    """Whose products and sums are exact in bfloat16 and float32."""
    return np.round(3 * random(shape, seed=seed))


def geometry(*axes):
    sizes = [
        max(1, (k - 1) * d + 1 - before - after) + room for k, _, d, before, after, room in axes
    ]
    window, stride, dilation, before, after, _ = zip(*axes, strict=True)
    padding = tuple(zip(before, after, strict=True))
    return sizes, window, {"stride": stride, "dilation": dilation, "padding": padding}


@given(AXES, AXES, st.sampled_from([(3, 1), (20, 2), (32, 1)]), st.integers(0, 999))
def test_floats(unit, down, across, width, seed):
    (size, window, options), (channels, groups) = geometry(down, across), width
    x, w = whole_numbers((3, *size, channels * groups)), whole_numbers((*window, channels, 140), 1)
    layer = functools.partial(acl.conv2d, groups=groups, precision="bfloat16", **options)
    check(unit, seed, layer, x, w)


@given(AXES, AXES, AXES, st.integers(0, 999))
def test_volumes(unit, deep, down, across, seed):
    size, window, options = geometry(deep, down, across)
    x, w = whole_numbers((2, *size, 17)), whole_numbers((*window, 17, 20), 1)
    check(unit, seed, functools.partial(acl.conv3d, precision="bfloat16_3x", **options), x, w)


@given(AXES, AXES, st.sampled_from([np.int8, np.uint8]), st.integers(0, 999))
def test_bytes(unit, down, across, dtype, seed):
    size, window, options = geometry(down, across)
    x = acl.QTensor(random((2, *size, 64), dtype), acl.QuantizationInfo(1 / 64, 9, dtype))
    w = acl.QTensor(
        random((*window, 64, 70), np.int8, seed=1), acl.QuantizationInfo(1 / 64, 0, np.int8)
    )
    layer = functools.partial(acl.conv2d, out_quantization=acl.QuantizationInfo(1, 2), **options)
    check(unit, seed, layer, x, w)


@pytest.mark.parametrize("pixels", [1, 16, 33, 48, 101])
def test_rows_that_are_read_where_they_lie(unit, pixels):
    x = acl.QTensor(
        random((1, 1, pixels, 128), np.uint8), acl.QuantizationInfo(1 / 64, 9, np.uint8)
    )
    w = acl.QTensor(
        random((1, 1, 128, 200), np.int8, seed=1), acl.QuantizationInfo(1 / 64, 0, np.int8)
    )
    check(
        unit,
        pixels,
        functools.partial(acl.conv2d, out_quantization=acl.QuantizationInfo(1, 2)),
        x,
        w,
    )

    def two_layers(x, w, backend):
        def model(x):
            return jax.nn.relu(x @ np.eye(64, dtype=np.float32)[::-1] * 2) @ w

        return acl.accelerate(model, precision="bfloat16", backend=backend)(x)

    check(unit, pixels, two_layers, whole_numbers((pixels + 8, 64)), whole_numbers((64, 200), 1))
