"""Arrays beyond 2**31 elements. Those that really take the memory run with `make test-large`."""

import math
import mmap
import os

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.gpu import program
from acl_jax.core.backend import backends
from tests.conftest import GPU, require
from tests.support import assert_close, assert_same, random

STEPS = acl.QuantizationInfo(0.1, 3)
W = acl.QTensor(random((3, 3, 16, 16), np.int8), acl.QuantizationInfo(0.001))
LAYER = {"padding": "SAME", "out_quantization": STEPS}


def corner(x):
    """A region at the far end of the last image."""
    n, h, w, _ = x.shape
    return np.float32([[n - 1, w - 7, h - 4, w - 1, h - 1]])


# The last two rows of each result depend only on the last eight of the last image.
OPERATORS = {
    "pad": lambda x, **on: acl.pad(x, {1: 1, 2: 2}, "reflect", **on),
    "max_pool": lambda x, **on: acl.pool2d(x, "max", 3, stride=1, padding=1, **on),
    "avg_pool": lambda x, **on: acl.pool2d(x, "avg", (2, 4), **on),
    "bilinear": lambda x, **on: acl.resize(x, (2 * x.shape[1], x.shape[2] // 2), **on),
    "nearest": lambda x, **on: acl.resize(x, (x.shape[1] // 2, 2 * x.shape[2]), "nearest", **on),
    "space_to_batch": lambda x, **on: acl.space_to_batch(x, 2, **on),
    "and_back": lambda x, **on: acl.batch_to_space(acl.space_to_batch(x, 2, **on), 2, **on),
    "space_to_depth": lambda x, **on: acl.space_to_depth(x, 2, **on),
    "conv": lambda x, **on: acl.conv2d(x, W, **LAYER, **on),
    "pointwise": lambda x, **on: acl.conv2d(x, jax.tree.map(lambda w: w[:1, :1], W), **LAYER, **on),
    "depthwise": lambda x, **on: acl.depthwise_conv2d(
        x, jax.tree.map(lambda w: w[:, :, 0], W), **LAYER, **on
    ),
    "roi_pool": lambda x, **on: acl.roi_pool(x, corner(x), 2, **on),
    "roi_align": lambda x, **on: acl.roi_align(x, corner(x), 2, **on),
}


def untouched(shape):
    """Zeros that take no memory until they are written, and that JAX uses without a copy."""
    pages = mmap.mmap(-1, int(np.prod(shape)), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, np.int8).reshape(shape)


def stored(operator, x, backend):
    return np.asarray(computed(operator, x, backend).values)


def computed(operator, x, backend):
    try:
        return jax.jit(lambda x: operator(x, backend=backend))(x)
    except acl.BackendError as error:
        if not any(reason in str(error) for reason in ("no kernel", "device allows")):
            raise
        pytest.skip(str(error))


def test_views_whose_rows_lie_gigabytes_apart(isa):
    parent, x = untouched((1, 8, 2**25 + 2**23, 16)), random((1, 8, 8, 16), np.int8)
    parent[:, :, -8:] = x
    coords = (0, 0, parent.shape[2] - 8, 0)
    run = jax.jit(lambda x: {name: op(x, backend=isa).values for name, op in OPERATORS.items()})
    got = run(acl.sub_tensor(acl.QTensor(jax.device_put(parent), STEPS), coords, x.shape))
    for name, operator in OPERATORS.items():
        assert_same(got[name], operator(acl.QTensor(x, STEPS), backend="xla").values)


@pytest.mark.parametrize("name", ["pad", "max_pool", "conv", "roi_pool"])
def test_gpu_kernels_with_64_bit_indices(gpu, name, monkeypatch):
    monkeypatch.setattr(program, "WIDE_FROM", 0)
    jax.clear_caches()
    x = acl.QTensor(random((2, 8, 8, 16), np.int8), STEPS)
    assert_same(stored(OPERATORS[name], x, gpu), stored(OPERATORS[name], x, "xla"))
    jax.clear_caches()


@pytest.fixture(params=["cpu", GPU])
def fast_backend(request):
    if require(request.param) != "cpu" and backends()[GPU].target("0").is_cpu:
        pytest.skip("an OpenCL driver for the CPU would take hours")
    return request.param


@pytest.fixture(scope="module")
def noise():
    """Its period is a prime, so an offset that wraps around finds other values."""
    values, period = untouched((2**31 + 2**22,)), 1_000_003
    pattern = random(period, np.int8)
    for start in range(0, len(values), period):
        values[start : start + period] = pattern[: len(values) - start]
    return values


@pytest.mark.large
@pytest.mark.parametrize("shape", [(1, -1, 4096, 16), (-1, 64, 64, 16)], ids=["image", "batch"])
@pytest.mark.parametrize("name", OPERATORS)
def test_more_than_2_to_the_31_elements(noise, name, shape, fast_backend):
    x = noise.reshape(shape)
    got = stored(OPERATORS[name], acl.QTensor(x, STEPS), fast_backend)
    want = stored(OPERATORS[name], acl.QTensor(x[-1:, -8:], STEPS), "xla")
    assert_same(got[-1, -2:], want[-1, -2:])


def _gradient(operator):
    return lambda x, **on: jax.grad(lambda x: (operator(x, **on) ** 2).sum())(x)


KERNEL = random((3, 3, 16, 16))
ON_FLOATS = {
    **{name: OPERATORS[name] for name in ("max_pool", "avg_pool", "bilinear", "roi_align")},
    "winograd": lambda x, **on: acl.conv2d(x, KERNEL, padding="SAME", **on),
    "strided": lambda x, **on: acl.conv2d(x, KERNEL, stride=2, padding="SAME", **on),
    "transposed": lambda x, **on: acl.conv2d_transpose(x, KERNEL, padding="SAME", **on),
    "depthwise": lambda x, **on: acl.depthwise_conv2d(x, KERNEL[:, :, 0], padding="SAME", **on),
    "thin": lambda x, **on: acl.conv2d(x, KERNEL[..., :1], padding="SAME", **on),
    "grouped": lambda x, **on: acl.conv2d(x, KERNEL[:, :, :2], padding="SAME", groups=8, **on),
    "response_norm": acl.local_response_norm,
}
ON_FLOATS |= {
    f"{name}_gradient": _gradient({**OPERATORS, **ON_FLOATS}[name])
    for name in ("pad", "max_pool", "strided", "depthwise", "roi_pool", "roi_align")
}


@pytest.mark.large
@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE < 60e9, reason="needs 60 GB")
@pytest.mark.parametrize("shape", [(1, 2**15 + 64, 4096, 16), (2**15 + 64, 64, 64, 16)], ids=str)
@pytest.mark.parametrize("name", ON_FLOATS)
def test_more_than_2_to_the_31_floats(name, shape, fast_backend):
    x, operator = (
        untouched((4 * math.prod(shape),)).view(np.float32).reshape(shape),
        ON_FLOATS[name],
    )
    x[-1:, -8:] = random(x[-1:, -8:].shape)
    got = computed(operator, x, fast_backend)
    assert_close(np.asarray(got)[-1, -2:], computed(operator, x[-1:, -8:], "xla")[-1, -2:])
