"""What `auto` gives to our kernels on an NVIDIA GPU. The rule itself needs no GPU."""

import jax
import jax.numpy as jnp
import pytest

import acl_jax as acl
from acl_jax.backends.cuda.preference import why_xla
from acl_jax.backends.gpu import settings
from tests.conftest import ON_CUDA

SMALL, BIG = (1, 16, 16, 8), (8, 128, 128, 64)
RING = (0, 0), (1, 1), (1, 1), (0, 0)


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
}


@pytest.mark.parametrize("name", CASES)
def test_auto_takes_only_what_is_faster(name, gpu):
    function, shape, is_ours = CASES[name]
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    with settings.noting() as noted:
        jax.jit(lambda x: function(x, backend=gpu)).lower(x)
    assert any(why_xla(call) is None for _, call in noted) == is_ours
    if ON_CUDA:
        assert ("acl_cuda" in jax.jit(function).lower(x).as_text()) == is_ours
