import functools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.ops.movement.relayout import relayout
from tests.support import assert_same, layouts, random, to_layout, vectors
from tests.support.contract import Contract, Example


@vectors.cases("space_to_depth", "depth_to_space")
def test_acl_vectors(case, backend):
    op, block = getattr(acl, case.entry["op"]), case.params["block_size"]
    case.check(op(case.tensor("input"), block, layout=case.layout, backend=backend))


@vectors.verdicts("depth_to_space")
def test_acl_verdicts(verdict):
    x, block = verdict.info("input"), verdict.params["block_size"]
    verdict.check(acl.validate(acl.depth_to_space, x, block, layout=verdict.layout))


def to_depth(x, block, xp=np):
    phases = [x[..., i :: block[0], j :: block[1], :] for i, j in np.ndindex(*block)]
    return xp.concatenate(phases, -1)


def shuffled(x, groups):
    members = x.shape[-1] // groups
    return x[..., np.array([g * members + k for k in range(members) for g in range(groups)])]


dtypes = st.sampled_from([np.float32, np.uint8, jnp.bfloat16, np.complex64, bool])
batches = st.sampled_from([(), (1,), (3,), (2, 2)])
sizes = st.tuples(st.sampled_from([1, 4, 9]), st.sampled_from([1, 5, 16, 70]))


@given(
    batches,
    sizes,
    st.sampled_from([1, 3, 8, 41]),
    st.tuples(*[st.integers(1, 3)] * 2),
    dtypes,
    layouts,
)
def test_space_and_depth(everywhere, batch, size, channels, block, dtype, layout):
    nhwc = random((*batch, size[0] * block[0], size[1] * block[1], channels), dtype)
    space, depth = to_layout(nhwc, layout), to_layout(to_depth(nhwc, block), layout)
    for op, x, want in (acl.space_to_depth, space, depth), (acl.depth_to_space, depth, space):
        for got in everywhere(functools.partial(op, block_size=block, layout=layout), x):
            assert_same(got, want)


@given(batches, sizes, st.integers(1, 4), st.sampled_from([1, 2, 41, 58]), dtypes, layouts)
def test_channel_shuffle(everywhere, batch, size, groups, members, dtype, layout):
    x = random((*batch, *size, groups * members), dtype)
    op = functools.partial(acl.channel_shuffle, groups=groups, layout=layout)
    for got in everywhere(op, to_layout(x, layout)):
        assert_same(got, to_layout(shuffled(x, groups), layout))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 9, 15, 70), np.float32), ((3, 5, 7, 19), np.int8), ((2, 9, 8, 3), np.int8)],
)
def test_relayout(everywhere, shape, dtype):
    nhwc = random(shape, dtype)
    nchw = to_layout(nhwc, "NCHW")
    for x, to, want in (nhwc, "NCHW", nchw), (nchw, "NHWC", nhwc):
        for got in everywhere(functools.partial(relayout, to=to), x):
            assert_same(got, want)


@pytest.mark.parametrize("op", [acl.space_to_depth, acl.depth_to_space, acl.channel_shuffle])
def test_views_scales_and_empty_arrays(op, family):
    x = random((2, 7, 8, 11), np.int8)
    view = acl.sub_tensor(x, (1, 1, 2, 3), (1, 4, 6, 8))
    assert_same(op(view, 2, backend=family), op(x[1:, 1:5, 2:, 3:], 2, backend="xla"))
    q = acl.QTensor(view.read(), acl.QuantizationInfo([1.0, 3.0] * 4, [5, -2] * 4, axis=-1))
    assert_same(acl.dequantize(op(q, 2)), op(acl.dequantize(q), 2))
    assert op(np.zeros((0, 2, 2, 4)), 2).size == 0


@pytest.mark.parametrize(
    ("op", "argument", "message"),
    [
        (acl.space_to_depth, 4, "must divide the height and width"),
        (acl.space_to_depth, 0, "block_size must be at least 1"),
        (acl.depth_to_space, 2, "needs a multiple of 4"),
        (acl.depth_to_space, (1, 2), "different scales"),
        (acl.channel_shuffle, 4, "groups=4 does not divide"),
        (acl.channel_shuffle, 0, "groups must be at least 1"),
    ],
)
def test_bad_arguments(op, argument, message):
    x = acl.QTensor(random((4, 6, 6), np.int8), acl.QuantizationInfo(np.arange(1, 7), axis=-1))
    with pytest.raises(acl.ValidationError, match=f"^{op.__name__}: .*{message}"):
        op(x, argument)


@pytest.mark.peers
def test_channel_shuffle_matches_pytorch():
    import torch

    x = random((2, 12, 3, 5))
    want = torch.nn.functional.channel_shuffle(torch.from_numpy(x), 3)
    assert_same(acl.channel_shuffle(x, 3, layout="NCHW"), want.numpy())


def _all_three(x, backend):
    deep = acl.channel_shuffle(acl.space_to_depth(x, 2, backend=backend), 3, backend=backend)
    return acl.depth_to_space(deep, (1, 2), backend=backend)


class TestContract(Contract):
    examples = (
        Example(
            "all three",
            _all_three,
            (random((8, 4, 6, 3)),),
            lambda x: shuffled(to_depth(x, (2, 2), jnp), 3).reshape(-1, 2, 6, 6),
        ),
    )
