"""Squeeze-and-excite and activation tables in an int8 model, and the kernels that convert rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.cpu import backend as cpu_backend
from acl_jax.core.backend import choose
from acl_jax.ops.quantized import conversion
from tests.support import assert_close, assert_same, random
from tests.support.executables import run_on_each
from tests.support.graphs import conv

X = random((3, 9, 7, 16))


def weights(*shape):
    return random(shape, seed=sum(shape)) / np.sqrt(np.prod(shape[:-1]), dtype=np.float32)


def block(x):
    x = jax.nn.hard_swish(conv(x, weights(1, 1, 16, 40)))
    x = jax.nn.hard_swish(conv(x, weights(3, 3, 1, 40), feature_group_count=40))
    squeezed = jax.nn.relu(conv(x.mean((1, 2), keepdims=True), weights(1, 1, 40, 8)))
    return conv(x * jax.nn.sigmoid(conv(squeezed, weights(1, 1, 8, 40))), weights(1, 1, 40, 24))


def test_a_gated_block_is_one_call_with_its_tables_fused(monkeypatch):
    fast = acl.accelerate(block, calibration=acl.calibrate(block, [X], progress=False))
    rows = acl.explain(fast, X).layers
    assert [row.name for row in rows if "int8 is slower" in row.note] == ["conv3", "conv4"]
    jobs, encode = [], cpu_backend.encode_job

    def note(device, launches, *args):
        jobs.append([each.kernel for each in launches])
        return encode(device, launches, *args)

    monkeypatch.setattr(cpu_backend, "encode_job", note)
    got = jax.jit(fast)(X)
    assert jobs[-1][:2] == ["int8_conv", "int8_depthwise"]
    assert jobs[-1][-2:] == ["to_bytes", "int8_conv"]
    assert_close(got, block(X), 0.05)
    assert_same(got, fast(X))  # without jit, each table is a call of its own


@pytest.mark.parametrize("channels", [1, 13, 64, 131])
def test_conversions_agree_with_their_definitions(isas, channels):
    x, factors = 90 * random((2, 3, 5, channels)), random(channels, seed=1)
    gate = random((2, 1, 1, channels), seed=2)

    def on_each(function, *args, **options):
        run = functools.partial(function, **options)
        return run_on_each(
            [*isas, "xla"], lambda *a, backend: run(*a, backend=choose(backend)), *args
        )

    wild = jnp.asarray(x).at[0, 0, :4, 0].set([np.nan, np.inf, -np.inf, 1e12])
    for given in gate, None:
        *found, want = on_each(conversion.to_bytes, wild, given, factors, zero_point=7)
        for got in found:
            assert_same(got, want)
    *found, (stored, ranges) = on_each(conversion.rows_to_bytes, x, factors)
    for got in found:
        assert np.abs(np.int32(got[0]) - stored).max() <= 1
        assert_close(got[1], ranges)
    options = {"activation": acl.Activation("gelu"), "middle": 128}
    *found, want = on_each(conversion.finish_rows, x, ranges, factors, gate[0, 0, 0], x, **options)
    for got in found:
        assert_close(got, want)
