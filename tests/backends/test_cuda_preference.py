"""What `auto` gives to our kernels on an NVIDIA GPU. The rule itself needs no GPU."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import acl_jax as acl
from acl_jax.backends.gpu import tuning_cache
from acl_jax.graph import pipeline
from tests.conftest import ON_CUDA
from tests.support import assert_close, random

SMALL, BIG = (1, 16, 16, 8), (8, 128, 128, 64)
RING = (0, 0), (1, 1), (1, 1), (0, 0)
STEPS = acl.QuantizationInfo(0.1)
INT8_WEIGHTS = acl.QTensor(random((3, 3, 8, 8), jnp.int8), STEPS)


def max_pool_gradient(x, **where):
    return jax.grad(lambda x: acl.pool2d(x, "max", 3, stride=2, **where).sum())(x)


CASES = {
    "roi_align": (lambda x, **k: acl.roi_align(x, jnp.ones((2, 5)), 2, **k), SMALL, True),
    "small reflect": (lambda x, **k: acl.pad(x, RING, "reflect", **k), SMALL, False),
    "reflect": (lambda x, **k: acl.pad(x, RING, "reflect", **k), BIG, True),
    "constant": (lambda x, **k: acl.pad(x, RING, **k), BIG, False),
    "enlarging": (lambda x, **k: acl.resize(x, 200, **k), BIG, True),
    "shrinking": (lambda x, **k: acl.resize(x, 100, **k), BIG, False),
    "global mean": (lambda x, **k: acl.pool2d(x, "avg", **k), BIG, True),
    "local mean": (lambda x, **k: acl.pool2d(x, "avg", 2, **k), BIG, False),
    "max pool gradient": (max_pool_gradient, BIG, True),
    "conv2d": (lambda x, **k: acl.conv2d(x, jnp.ones((3, 3, 64, 8)), **k), BIG, False),
    "depthwise": (lambda x, **k: acl.depthwise_conv2d(x, jnp.ones((3, 3, 8)), **k), SMALL, True),
    "int8": (lambda x, **k: acl.conv2d(acl.quantize(x, STEPS), INT8_WEIGHTS, **k), SMALL, True),
}


@pytest.mark.parametrize("name", CASES)
def test_auto_takes_only_what_is_faster(name, gpu):
    function, shape, is_ours = CASES[name]
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    with tuning_cache.noting() as noted:
        jax.jit(lambda x: function(x, backend=gpu)).lower(x)
    assert (
        any(backend.implementations[call.name].beats_xla(call) for backend, call in noted)
        == is_ours
    )
    if ON_CUDA:
        assert ("acl_cuda" in jax.jit(function).lower(x).as_text()) == is_ours


def separable(x):
    axes = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    x = lax.conv_general_dilated(
        x, random((3, 3, 1, 8)), (1, 1), "SAME", feature_group_count=8, **axes
    )
    x = lax.conv_general_dilated(jax.nn.relu(x), random((1, 1, 8, 4)), (1, 1), "SAME", **axes)
    return x.mean((1, 2)) @ random((4, 2))


@pytest.mark.parametrize(("platform", "layers"), [("cuda", 1), ("tpu", 0)])
def test_accelerate_leaves_dense_layers_to_an_accelerator(platform, layers, monkeypatch):
    monkeypatch.setattr(pipeline, "default_platform", lambda: platform)
    monkeypatch.setattr(pipeline, "is_for_cpu", lambda choice: False)
    x, fast = random(SMALL), acl.accelerate(separable)
    report = acl.explain(fast, x)
    assert [row.computes for row in report.layers] == ["conv 3x3 in 8 groups + relu"] * layers
    assert all(row.kernel.startswith("cuda" if ON_CUDA else "cpu") for row in report.layers)
    assert_close(jax.jit(fast)(x), separable(x))
    assert len(acl.explain(acl.accelerate(separable, backend="xla"), x).layers) == 3
