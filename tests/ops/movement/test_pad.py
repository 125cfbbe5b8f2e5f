import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from tests.conftest import BACKENDS, FAMILIES, with_gles
from tests.support import (
    assert_close,
    assert_same,
    compiled,
    custom_calls,
    random,
    seeds,
    vectors,
)
from tests.support.contract import Contract, Example

backend, family = with_gles(BACKENDS), with_gles(FAMILIES)

MODES = ["constant", "reflect", "symmetric", "edge", "wrap"]
WIDTHS = ((0, 0), (2, 1), (3, 2), (0, 0))


@vectors.cases("pad")
def test_acl_vectors(case, backend):
    constant = case.real(case.params.get("constant_value") or 0)
    x, widths, mode = case.tensor("input"), case.params["pad_width"], case.params["mode"]
    case.check(acl.pad(x, widths, mode, constant_values=constant, backend=backend))


@vectors.verdicts("pad")
def test_acl_verdicts(verdict):
    status = acl.validate(
        acl.pad, verdict.info("input"), verdict.params["pad_width"], verdict.params["mode"]
    )
    follows_numpy = verdict.id[-3:] in ("001", "002", "004", "005")  # mirrors wider than the axis
    verdict.check(status, True if follows_numpy else None)


@st.composite
def paddings(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 7, 17, 33]), min_size=1, max_size=4))
    side = st.sampled_from([0, 0, 1, 2, 9])
    return tuple(shape), [(draw(side), draw(side)) for _ in shape]


@pytest.mark.parametrize("mode", MODES)
@given(padding=paddings(), dtype=st.sampled_from([np.uint8, np.float16, np.float32]), seed=seeds)
def test_equals_numpy(everywhere_with_gles, mode, padding, dtype, seed):
    x = random(padding[0], dtype, seed)
    options = {"constant_values": 7} if mode == "constant" else {}
    op = functools.partial(acl.pad, pad_width=padding[1], mode=mode, **options)
    for got in everywhere_with_gles(op, x):
        assert_same(got, np.pad(x, padding[1], mode, **options))


@pytest.mark.parametrize(
    ("shape", "widths"),
    [
        ((2, 300, 301, 3), WIDTHS),  # several threads
        ((64, 9, 7, 7), ((0, 0), (0, 0), (1, 1), (1, 1))),  # a shuffle per plane
        ((4, 400, 50), ((0, 0), (3, 3), (3, 3))),  # a shuffle per row
        ((6000, 3), ((0, 0), (0, 1))),  # a shuffle per group of pixels
        ((400_000,), (70_000, 5)),  # one long row
        ((3, 100_000), ((1, 1), (0, 0))),
        ((2,) * 9, 1),
        ((3,), (500, 1000)),
    ],
)
def test_every_way_of_cutting_up_the_work(everywhere_with_gles, shape, widths):
    for dtype, mode in (np.uint8, "reflect"), (np.float32, "constant"), (np.float32, "wrap"):
        x = random(shape, dtype)
        op, want = functools.partial(acl.pad, pad_width=widths, mode=mode), np.pad(x, widths, mode)
        for got in everywhere_with_gles(op, x):
            assert_same(got, want)


@pytest.mark.parametrize(
    "dtype",
    [
        bool,
        np.int16,
        np.int64,
        np.float64,
        np.complex64,
        np.complex128,
        jnp.bfloat16,
        jnp.float8_e4m3fn,
    ],
)
def test_every_dtype(backend, dtype, x64):
    x = random((5, 3, 6), dtype)
    assert_same(acl.pad(x, 2, "symmetric", backend=backend), np.pad(x, 2, "symmetric"))
    assert_same(acl.pad(x, 2, constant_values=1, backend=backend), np.pad(x, 2, constant_values=1))


def test_packed_dtypes_go_to_xla_unless_a_kernel_is_demanded():
    x = jnp.asarray([1, -2, 3], jnp.int4)
    assert acl.pad(x, 1, "edge").tolist() == [1, 1, -2, 3, 3]
    with pytest.raises(acl.BackendError, match="int4"):
        acl.pad(x, 1, backend="cpu")


def test_mirror_wider_than_the_axis(backend):
    got = acl.pad([1, 2, 3], (5, 4), "reflect", backend=backend)
    assert got.tolist() == [2, 1, 2, 3, 2, 1, 2, 3, 2, 1, 2, 3]
    assert acl.pad([7], 2, "reflect", backend=backend).tolist() == [7] * 5


def test_constant_never_passes_through_a_float(backend, x64):
    for dtype, value in (np.int32, 16777217), (np.int64, 2**62 + 1), (np.uint64, 2**64 - 1):
        got = acl.pad(np.ones(1, dtype), (0, 1), constant_values=value, backend=backend)
        assert got.tolist() == [1, value]
    assert np.signbit(acl.pad([1.0], 1, constant_values=-0.0, backend=backend)[0])


@pytest.mark.parametrize("values", [(4, 5), ((1, 2), (3, 4)), ((1,), (2,)), [6]])
def test_a_constant_for_each_side(family, values):
    x, widths = random((2, 3)), ((1, 2), (2, 1))
    want = np.pad(x, widths, constant_values=values)
    assert_same(acl.pad(x, widths, constant_values=values, backend=family), want)


def test_traced_constant_has_a_gradient(family):
    def total(x, constant):
        return acl.pad(x, 1, constant_values=constant, backend=family).sum()

    value, (dx, dc) = jax.jit(jax.value_and_grad(total, (0, 1)))(jnp.ones((2, 3)), 2.0)
    assert (value, dc, dx.tolist()) == (34, 14, [[1] * 3] * 2)


@pytest.mark.parametrize(
    "widths", [2, (1, 2), [2], ((1, 2),), ((1,), (2,)), np.array([[0, 1], [2, 3]])]
)
def test_numpy_spellings_of_pad_width(widths):
    assert_same(acl.pad(random((2, 3)), widths), np.pad(random((2, 3)), widths))


def test_pad_width_by_axis():
    assert acl.pad(np.ones((2, 3, 4)), {1: 2, -1: (0, 1)}).shape == (2, 7, 5)


def test_quantized_constant_is_a_real_value(backend):
    q = acl.QTensor([[1, 2]], acl.QuantizationInfo(0.5, -7))
    assert acl.pad(q, ((0, 0), (1, 0)), backend=backend).values.tolist() == [[-7, 1, 2]]
    got = jax.jit(lambda q: acl.pad(q, ((0, 0), (1, 0)), constant_values=2.0, backend=backend))(q)
    assert (got.values.tolist(), got.quantization) == ([[-3, 1, 2]], q.quantization)


def test_per_channel_constant(family):
    q = acl.QTensor([[1, 2]], acl.QuantizationInfo([0.5, 0.25], axis=1))
    got = acl.pad(q, ((1, 0), (0, 0)), constant_values=1, backend=family)
    assert got.values.tolist() == [[2, 4], [1, 2]]
    with pytest.raises(acl.ValidationError, match="scale per channel"):
        acl.pad(q, 1)


def test_nothing_to_pad_runs_no_kernel(family):
    assert custom_calls(lambda x: acl.pad(x, 0, "reflect", backend=family), random((3, 4))) == []
    assert acl.pad(3.0, 1, backend=family) == 3


def test_empty_arrays(family):
    assert_same(
        acl.pad(np.zeros((0, 2), "f4"), 1, constant_values=3, backend=family),
        np.full((2, 4), 3, "f4"),
    )
    assert acl.pad(np.zeros((0, 2)), ((0, 0), (1, 1)), "reflect", backend=family).shape == (0, 4)


@pytest.mark.parametrize("mode", MODES)
@given(padding=paddings(), seed=seeds)
def test_gradient_sums_every_copy(everywhere_with_gles, mode, padding, seed):
    shape, widths = padding
    size = np.prod(shape)
    options = {"constant_values": size} if mode == "constant" else {}
    source = np.pad(np.arange(size).reshape(shape), widths, mode, **options)
    cotangent = np.round(4 * random(source.shape, seed=seed))
    want = np.bincount(source.ravel(), cotangent.ravel())[:size].reshape(shape)

    def gradient(x, cotangent, backend):
        return jax.vjp(lambda x: acl.pad(x, widths, mode, backend=backend), x)[1](cotangent)[0]

    for got in everywhere_with_gles(gradient, random(shape), cotangent):
        assert_same(got, want.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64, np.complex64])
def test_gradient_in_other_dtypes(family, dtype, x64):
    pull_back = jax.vjp(lambda x: acl.pad(x, 1, "reflect", backend=family), jnp.ones(4, dtype))[1]
    assert_same(pull_back(jnp.ones(6, dtype))[0], np.array([1, 2, 2, 1], dtype))


def test_export_with_a_symbolic_batch():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 5, 3"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: acl.pad(x, WIDTHS, "reflect")))(shape)
    assert_close(
        exported.call(random((6, 4, 5, 3))), np.pad(random((6, 4, 5, 3)), WIDTHS, "reflect")
    )


def test_no_temporary(opencl):
    for name in "cpu", opencl:
        program = compiled(
            lambda x, b=name: acl.pad(x, WIDTHS, "reflect", backend=b), random((2, 64, 64, 8))
        )
        assert program.memory_analysis().temp_size_in_bytes < 1024


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((-1,), {}, "pad: pad_width must be at least 0, got -1"),
        ((1.5,), {}, "pad_width must be an integer, got 1.5"),
        (([(1, 1)] * 3,), {}, "or 2 such pairs"),
        ((1, "mirror"), {}, "mode must be one of constant, reflect"),
        ((1,), {"constant_values": 300}, "300 does not fit in uint8"),
        ((1,), {"constant_values": np.nan}, "nan does not fit"),
        ((1,), {"constant_values": "a"}, "constant_values must be numbers"),
        ((1,), {"constant_values": (1, 2, 3)}, r"got shape \(3,\)"),
        ((1,), {"out": np.zeros((4, 5))}, "out must be a view"),
        ((2**40,), {}, "the limit is"),
        ((1,), {"backend": "tpu"}, "backend must be one of auto, cpu, .*opencl"),
    ],
)
def test_refusals(args, options, message):
    with pytest.raises(acl.ValidationError, match=message):
        acl.pad(np.zeros((2, 3), np.uint8), *args, **options)


def test_refusals_that_depend_on_x_or_on_tracing():
    with pytest.raises(acl.ValidationError, match="axis 0 of x is empty"):
        acl.pad(np.zeros((0, 2)), 1, "wrap")
    with pytest.raises(acl.ValidationError, match="pad_width is a traced value"):
        jax.jit(acl.pad)(np.zeros(2), 1)
    with pytest.raises(acl.ValidationError, match="x must be an array"):
        acl.pad("photo.png", 1)


def _into_view(x, parent, backend):
    source = acl.sub_tensor(x, (0, 1, 0, 1), (len(x), 3, 5, 2))
    target = acl.sub_tensor(parent, (0, 1, 0, 2), (len(x), 6, 10, 2))
    return acl.pad(source, WIDTHS, "symmetric", out=target, backend=backend)


class TestContract(Contract):
    examples = (
        Example(
            "reflect",
            lambda x, backend: acl.pad(x, WIDTHS, "reflect", backend=backend),
            (random((8, 4, 5, 3)),),
            lambda x: jnp.pad(x, WIDTHS, "reflect"),
        ),
        Example(
            "constant",
            lambda x, backend: acl.pad(x, WIDTHS, constant_values=2.5, backend=backend),
            (random((8, 4, 5, 3)),),
            lambda x: jnp.pad(x, WIDTHS, constant_values=2.5),
        ),
        Example(
            "views",
            _into_view,
            (random((8, 4, 5, 3)), random((8, 7, 10, 4), seed=1)),
            lambda x, parent: (
                jnp.asarray(parent)
                .at[:, 1:, :, 2:]
                .set(jnp.pad(x[:, 1:, :, 1:], WIDTHS, "symmetric"))
            ),
            differentiable=(0, 1),
            batched=(0, 1),
        ),
    )
