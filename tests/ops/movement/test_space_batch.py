import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from tests.support import assert_same, layouts, random, seeds, to_layout, vectors
from tests.support.contract import Contract, Example


def _margins(params):
    return params.get("paddings", params.get("crops", 0))


@vectors.cases("space_to_batch", "batch_to_space")
def test_acl_vectors(case, everywhere):
    op = functools.partial(getattr(acl, case.entry["op"]), layout=case.layout)
    x, geometry = case.tensor("input"), (case.params["block"], _margins(case.params))
    if case.params["form"] == "static":
        results = everywhere(lambda x, backend: op(x, *geometry, backend=backend), x)
    else:
        op = functools.partial(op, output_shape=case.array("output").shape)
        results = everywhere(op, x, *map(np.array, geometry))
    for got in results:
        case.check(got)


@vectors.verdicts("space_to_batch", "batch_to_space")
def test_acl_verdicts(verdict):
    op, params = getattr(acl, verdict.entry["op"]), verdict.params
    if params["form"] == "static":
        status = acl.validate(
            op, verdict.info("input"), params["block"], _margins(params), layout=verdict.layout
        )
    else:
        args = [verdict.info("input"), verdict.info("block"), verdict.info("paddings") or 0]
        status = acl.validate(
            op, *args, output_shape=verdict.info("output").shape, layout=verdict.layout
        )
    verdict.check(status)


def to_batch(x, block, margins, xp=np):
    padded = xp.pad(x, ((0, 0), *margins, (0, 0)))
    return xp.concatenate([padded[:, i :: block[0], j :: block[1]] for i, j in np.ndindex(*block)])


@st.composite
def configurations(draw):
    block = draw(st.tuples(st.integers(1, 3), st.integers(1, 4)))
    size = draw(st.tuples(st.integers(1, 40), st.sampled_from([1, 5, 16, 33, 130])))
    before = draw(st.tuples(st.integers(0, 4), st.integers(0, 4)))
    margins = tuple((a, -(n + a) % b) for n, a, b in zip(size, before, block, strict=True))
    return (draw(st.integers(1, 4)), *size, draw(st.sampled_from([1, 3, 4, 20]))), block, margins


@pytest.mark.parametrize("traced", [False, True], ids=["static", "traced"])
@given(
    config=configurations(),
    dtype=st.sampled_from([np.uint8, np.float16, np.float32]),
    layout=layouts,
    seed=seeds,
)
def test_equals_numpy_both_ways(everywhere, traced, config, dtype, layout, seed):
    shape, block, margins = config
    space = random(shape, dtype, seed)
    space, blocks = to_layout(space, layout), to_layout(to_batch(space, block, margins), layout)

    def both(space, blocks, *given, backend):
        geometry, options = given or (block, margins), {"layout": layout, "backend": backend}
        return (
            acl.space_to_batch(space, *geometry, output_shape=blocks.shape, **options),
            acl.batch_to_space(blocks, *geometry, output_shape=space.shape, **options),
        )

    for got in everywhere(both, space, blocks, *(np.array(block), np.array(margins)) * traced):
        jax.tree.map(assert_same, got, (blocks, space))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_photograph_sized_view(backend, layout):
    parent = random((2, 301, 403, 4), np.uint8)
    coords, shape = (
        ((0, 1, 3, 1), (2, 300, 400, 3)) if layout == "NHWC" else ((0, 1, 1, 3), (2, 3, 300, 400))
    )
    view = acl.sub_tensor(to_layout(parent, layout), coords, shape)
    want = to_layout(to_batch(parent[:, 1:, 3:, 1:], (2, 2), ((1, 1), (1, 1))), layout)
    assert_same(acl.space_to_batch(view, 2, 1, layout=layout, backend=backend), want)


def test_quantized_padding_is_the_zero_point(backend):
    q = acl.QTensor(np.int8([1, 2, 3]).reshape(1, 1, 3, 1), acl.QuantizationInfo(0.1, -7))
    got = acl.space_to_batch(q, (1, 2), ((0, 0), (1, 0)), backend=backend)
    assert got.values.reshape(2, 2).tolist() == [[-7, 2], [1, 3]]


def test_block_offset_is_outer_and_image_inner(backend):
    got = acl.space_to_batch(np.arange(1, 9).reshape(2, 2, 2, 1), (2, 2), backend=backend)
    assert got.ravel().tolist() == [1, 5, 2, 6, 3, 7, 4, 8]


@pytest.mark.parametrize(
    ("block", "margins"),
    [
        ((0, 2), 0),
        ((-2, -2), 0),
        ((1, 4), 0),
        ((2, 2), 1),
        ((2, 2), ((-1, 1), (0, 0))),
        ((2**31 - 1, 2**31 - 1), 0),
        ((2**30 + 1, 4), 0),
        ((2, 2), 2**31 - 1),
    ],
)
def test_traced_values_that_contradict_the_shape_give_padding(backend, block, margins):
    quantization = acl.QuantizationInfo(1.0, 5)
    shapes = (1, 4, 4, 2), (4, 2, 2, 2)
    for op, (source, target) in (acl.space_to_batch, shapes), (acl.batch_to_space, shapes[::-1]):
        x = acl.QTensor(np.ones(source, np.int8), quantization)
        got = op(x, jnp.array(block), jnp.array(margins), output_shape=target, backend=backend)
        assert_same(got.values, np.full(target, 5, np.int8))


def test_one_compilation_serves_every_block(family):
    x = random((1, 4, 4, 1))
    run = jax.jit(
        lambda b, p: acl.space_to_batch(x, b, p, output_shape=(4, 4, 4, 1), backend=family)
    )
    for block, margins in ((2, 2), ((1, 3), (4, 0))), ((1, 4), ((0, 0), (5, 7))):
        assert_same(run(np.array(block), np.array(margins)), to_batch(x, block, margins))


def test_closed_over_jax_arrays_are_static():
    x, block, margins = random((1, 4, 4, 1)), jnp.array([2, 2]), jnp.array([[1, 1], [0, 2]])
    got = jax.jit(lambda x: acl.space_to_batch(x, block, margins))(x)
    assert_same(got, to_batch(x, (2, 2), ((1, 1), (0, 2))))


def test_empty_arrays(family):
    assert acl.space_to_batch(np.ones((0, 4, 4, 1)), 2, backend=family).shape == (0, 2, 2, 1)
    assert (
        acl.space_to_batch(np.ones((1, 0, 2, 1)), 2, (1, 0), backend=family).tolist()
        == [[[[0]]]] * 4
    )
    assert acl.batch_to_space(np.ones((4, 1, 1, 1)), 2, 1, backend=family).shape == (1, 0, 0, 1)


def test_refusals():
    x = np.ones((2, 5, 4, 1))
    with pytest.raises(acl.ValidationError, match=r"space_to_batch: the height 5 .* pad by 1 more"):
        acl.space_to_batch(x, 2)
    with pytest.raises(acl.ValidationError, match="batch size 2 must be a multiple of 4"):
        acl.batch_to_space(x, 2)
    with pytest.raises(acl.ValidationError, match="needs output_shape"):
        jax.jit(acl.space_to_batch)(x, 2)
    with pytest.raises(acl.ValidationError, match=r"the arguments give \(2, 5, 4, 1\)"):
        acl.space_to_batch(x, 1, output_shape=(2, 4, 5, 1))
    with pytest.raises(acl.ValidationError, match="more than the height"):
        acl.batch_to_space(x, 1, 3)


def _to_space(x):
    n = len(x) // 2
    return jnp.stack([x[:n], x[n:]], 3).reshape(n, 4, 6, 2)[:, 1:, :5]


def _traced_reference(x, margins):
    padded = jax.lax.dynamic_update_slice(jnp.zeros((len(x), 6, 6, 2)), x, (0, *margins[:, 0], 0))
    return to_batch(padded, (3, 2), ((0, 0), (0, 0)), jnp)


class TestContract(Contract):
    examples = (
        Example(
            "space_to_batch",
            lambda x, backend: acl.space_to_batch(x, (3, 1), ((1, 1), (0, 2)), backend=backend),
            (random((8, 4, 3, 2)),),
            lambda x: to_batch(x, (3, 1), ((1, 1), (0, 2)), jnp),
        ),
        Example(
            "batch_to_space",
            lambda x, backend: acl.batch_to_space(x, (1, 2), ((1, 0), (0, 1)), backend=backend),
            (random((8, 4, 3, 2)),),
            _to_space,
        ),
        Example(
            "traced",
            lambda x, p, backend: acl.space_to_batch(
                x, (3, 2), jnp.asarray(p), output_shape=(6 * len(x), 2, 3, 2), backend=backend
            ),
            (random((8, 4, 4, 2)), np.int32([[2, 0], [1, 1]])),
            _traced_reference,
        ),
    )
