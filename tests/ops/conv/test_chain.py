"""Convolutions that run together, a band of rows at a time."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.backends.cpu.conv import chain
from acl_jax.core.geometry import Geometry
from acl_jax.ops.conv.chain import convolve_chain
from tests.support import assert_close, custom_calls, random
from tests.support.convolution import lax_conv


@given(
    batch=st.integers(1, 3),
    height=st.integers(1, 30),
    first=st.sampled_from([None, (1, 1), (3, 2), (1, 2)]),
    middle=st.sampled_from([(3, 1), (3, 2), (5, 1), (2, 2)]),
    channels=st.sampled_from([5, 16, 40]),
    band_bytes=st.sampled_from([1, 8000, 1 << 20]),
    threads=st.sampled_from([1, 2, 7]),
)
def test_equals_the_layers_one_by_one(
    isa, batch, height, first, middle, channels, band_bytes, threads
):
    x = random((batch, height, 11, 3 if first else channels))
    layers = [(*first, channels, 1)] if first else []
    layers += [(*middle, channels, channels), (1, 1, 9, 1)]
    want, weights, links = x, [], []
    for k, stride, filters, groups in layers:
        w, bias = random((k, k, want.shape[-1] // groups, filters), seed=k), random(filters)
        geometry = Geometry((stride,) * 2, ((k // 2, k // 2),) * 2, groups=groups)
        activation = None if filters == 9 else acl.Activation("silu" if groups > 1 else "relu")
        want = lax_conv(want, w, *geometry) + bias
        want = activation(want) if activation else want
        weights, links = [*weights, w, bias], [*links, (geometry, activation)]
    residual = random(want.shape, seed=9)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chain, "_BAND_BYTES", band_bytes)
        patch.setattr(chain, "threads", lambda: threads)
        got = jax.jit(lambda x: convolve_chain(x, residual, weights, tuple(links), isa))(x)
    assert_close(got, want + residual)


def test_accelerate_chains_a_large_block_and_keeps_its_gradient():
    expand, depthwise, project = (
        0.3 * random(s) for s in [(1, 1, 8, 48), (3, 3, 1, 48), (1, 1, 48, 8)]
    )

    def block(x):
        y = jax.nn.relu6(lax_conv(x, expand))
        return x + lax_conv(jax.nn.silu(lax_conv(y, depthwise, padding="SAME", groups=48)), project)

    x, fast = random((2, 60, 50, 8)), acl.accelerate(block)
    assert custom_calls(fast, x) == ["acl_cpu_chain"]
    assert "conv1, conv2, conv3 together" in str(acl.explain(fast, x))
    assert "together" not in str(acl.explain(fast, x[:, :8]))
    for transform in jax.jit, lambda f: jax.jit(jax.grad(lambda x: (f(x) ** 2).sum())):
        assert_close(transform(fast)(x), transform(block)(x), 1e-4)
    assert_close(jax.jit(jax.vmap(fast))(np.stack([x, x]))[1], block(x))
