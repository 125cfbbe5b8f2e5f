"""Every block of the GPU's attention, of which a device's defaults reach only a few."""

import functools

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.gpu import tuning_cache
from acl_jax.backends.gpu.matmul.blocks import BLOCKS
from tests.ops.matmul.test_attention import compare, flags
from tests.support import assert_close, random


def choose_block(choosing, gpu, block):
    choosing(**dict.fromkeys(("block", "key block"), str(block)))
    with tuning_cache.noting() as calls:
        jax.jit(lambda x: acl.attention(x, x, x, backend=gpu)).lower(random((1, 1, 4)))
    ((backend, call),) = calls
    if str(block) not in backend.plan(call, {})[1].offered["block"]:
        pytest.skip(f"{block} does not fit this device")


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_every_block_with_ragged_edges(like_a_gpu, choosing, block):
    gpu = like_a_gpu
    choose_block(choosing, gpu, block)
    q = random((block.rows + 3, 2, block.width + 12))
    k, v = (random((2 * block.columns + 5, 1, block.width + 12), seed=seed) for seed in (1, 2))
    assert_close(acl.attention(q, k, v, backend=gpu), jax.nn.dot_product_attention(q, k, v))


@pytest.mark.slow
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_every_block_with_masks_and_gradients(like_a_gpu, choosing, block):
    gpu = like_a_gpu
    choose_block(choosing, gpu, block)
    queries, keys, features = block.rows + 3, 2 * block.columns + 5, block.width + 3
    q, bias = random((queries, 2, features)), random((2, queries, keys), seed=3)
    k, v = (random((keys, 1, features), seed=seed) for seed in (1, 2))
    mask = flags((1, queries, keys))
    mask[:, 1] = False
    options = {"mask": mask, "is_causal": True}
    compare(
        [gpu],
        lambda *qkv, backend: acl.attention(*qkv[:3], bias=qkv[3], **options, backend=backend),
        functools.partial(jax.nn.dot_product_attention, **options),
        *(q, k, v, bias),
    )


@pytest.mark.parametrize("wanted", range(4))
def test_one_gradient_alone(gpu, wanted):
    given = [random((2, 40, 2, 8), seed=seed) for seed in range(3)] + [random((1, 2, 40, 40))]

    def gradient(backend):
        def loss(q, k, v, bias):
            return (acl.attention(q, k, v, bias=bias, is_causal=True, backend=backend) ** 2).sum()

        return jax.jit(jax.grad(loss, wanted))(*given)

    assert_close(gradient(gpu), gradient("xla"), 1e-4)


def test_blocks_that_are_wholly_masked_are_not_read(gpu):
    q, k, v = (random((256, 1, 8), seed=seed) for seed in range(3))
    want = jax.nn.dot_product_attention(q, k[:128], v[:128])
    v[128:] = np.nan
    assert_close(acl.attention(q, k, v, mask=np.arange(256) < 128, backend=gpu), want)


def test_more_batch_axes_than_a_launch_has(gpu):
    q = random((2, 1, 2, 5, 4, 8))
    k, v = (random((1, 3, 1, 6, 2, 8), seed=seed) for seed in (1, 2))
    compare([gpu], acl.attention, functools.partial(acl.attention, backend="xla"), q, k, v)
