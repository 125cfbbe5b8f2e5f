"""`precision=`: products of operands rounded to bfloat16, or split into two, with float32 sums."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.backends.cpu import isa, matrix_units
from tests.support import assert_close, assert_same, custom_calls, random
from tests.support.executables import run_on_each
from tests.support.matrix_units import backends_with, forcing, rounded

SPLIT = 3e-5  # the error of "bfloat16_3x", over the largest value


@pytest.fixture(params=["own", "model"])
def units(request):
    with forcing(request.param):
        yield backends_with(request.param)


def with_gradients(function, cotangent=lambda shape: random(shape, seed=9)):
    def run(*args, **options):
        value, pull_back = jax.vjp(functools.partial(function, **options), *args)
        return value, pull_back(cotangent(value.shape))

    return run


def check_bilinear(units, function, x, w):
    """Rounding is all that bfloat16 changes, and splitting changes next to nothing."""
    exact = with_gradients(function, lambda shape: rounded(random(shape, seed=9)))
    want = exact(rounded(x), rounded(w), backend="xla")
    for got in run_on_each(
        units, functools.partial(exact, precision="bfloat16"), *map(rounded, (x, w))
    ):
        assert_close(got, want)
    split = functools.partial(with_gradients(function), precision="bfloat16_3x")
    *found, want = run_on_each([*units, "xla"], split, x, w)
    for got in found:
        assert_close(got, want, SPLIT)


CONVOLUTIONS = {
    "3x3": (acl.conv2d, (2, 7, 9, 35), (3, 3, 35, 70), {"padding": "SAME"}),
    "1x1": (acl.conv2d, (1, 5, 23, 64), (1, 1, 64, 17), {}),
    "stem": (acl.conv2d, (1, 20, 21, 3), (7, 7, 3, 33), {"stride": 2, "padding": 3}),
    "strided": (acl.conv2d, (2, 9, 8, 18), (3, 2, 18, 20), {"stride": (2, 3), "padding": 1}),
    "no taps": (acl.conv2d, (1, 8, 8, 20), (1, 1, 20, 24), {"stride": 2}),
    "grouped": (acl.conv2d, (1, 6, 6, 54), (2, 2, 18, 57), {"groups": 3, "dilation": 2}),
    "transposed": (acl.conv2d_transpose, (1, 5, 4, 17), (4, 3, 17, 19), {"stride": 2}),
    "volume": (
        acl.conv3d,
        (1, 5, 4, 6, 17),
        (3, 2, 2, 17, 18),
        {"stride": (2, 1, 1), "padding": 1},
    ),
    "dense": (acl.fully_connected, (300, 41), (41, 130), {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(units, name):
    layer, x, w, options = CONVOLUTIONS[name]
    function, x, w = functools.partial(layer, **options), random(x), random(w, seed=1)
    check_bilinear(units, function, x, w)
    # The operands are really rounded, and to the nearest.
    lowered = functools.partial(function, w=w, precision="bfloat16")
    for got in run_on_each(units, lowered, x):
        assert_close(got, function(rounded(x), rounded(w), backend="xla"))


@given(st.integers(1, 70), st.integers(1, 70), st.integers(9, 140), st.booleans())
def test_matmul_at_the_edges_of_tiles(units, rows, depth, columns, is_known):
    a, b, bias = random((2, rows, depth)), random((depth, columns), seed=1), random(columns, seed=2)

    def product(a, given, backend):
        options = {"bias": bias, "activation": "gelu", "precision": "bfloat16", "backend": backend}
        return acl.matmul(a, b if is_known else given, **options)

    want = jax.nn.gelu(rounded(a).astype(float) @ rounded(b) + bias, approximate=False)
    for got in run_on_each(units, product, a, b):
        assert_close(got, want)


@pytest.mark.parametrize(("a", "b"), [((3, 37, 45), (3, 45, 70)), ((40, 1700), (1700, 33))])
def test_matmul_and_its_gradients(units, a, b):
    check_bilinear(units, acl.matmul, random(a), random(b, seed=1))


@pytest.mark.parametrize("activation", ["relu", "swish"])
def test_endings_and_views(units, activation):
    x, w = random((2, 6, 7, 50)), random((1, 3, 40, 37), seed=1)
    bias, residual = random(37, seed=2), random((2, 6, 5, 37), seed=3)

    def layer(x, w, backend):
        out = acl.sub_tensor(jnp.ones((2, 6, 5, 44)), (0, 0, 0, 4), (2, 6, 5, 37))
        view = acl.sub_tensor(x, (0, 0, 0, 5), (2, 6, 7, 40))
        options = {"activation": activation, "residual": residual, "precision": "bfloat16"}
        return acl.conv2d(view, w, bias, out=out, backend=backend, **options)

    for got in run_on_each(units, layer, x, w):
        assert_close(got, layer(rounded(x), rounded(w), "xla"))


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_and_its_gradients(units, is_causal):
    q, k, v = random((70, 2, 33)), random((131, 1, 33), seed=1), random((131, 1, 150), seed=2)
    attend = with_gradients(functools.partial(acl.attention, is_causal=is_causal))
    want = attend(q, k, v, backend="xla")
    for precision, tolerance in ("bfloat16", 2e-2), ("bfloat16_3x", SPLIT):
        for got in run_on_each(units, functools.partial(attend, precision=precision), q, k, v):
            assert_close(got, want, tolerance)
            assert precision != "bfloat16" or np.abs(got[0] - want[0]).max() > 1e-4


@pytest.mark.parametrize("precision", ["bfloat16", "bfloat16_3x"])
def test_infinities_and_nans_keep_to_their_rows(units, precision):
    a, b = np.ones((20, 40), np.float32), np.full((40, 20), 1.001, np.float32)
    a[1, 3], a[2, 5], a[3, 39], b[3, 1], b[3, 2], b[3, 3] = np.inf, -np.inf, np.nan, 0, -np.inf, 3
    a[4] = 0
    with np.errstate(invalid="ignore"):
        want = (a[..., None].astype(float) * b).sum(1)
    for function in acl.matmul, acl.fully_connected:
        for got in run_on_each(units, functools.partial(function, precision=precision), a, b):
            np.testing.assert_allclose(got, want, rtol=1e-2)


def test_splitting_keeps_the_largest_floats_finite(units):
    a = np.eye(20, dtype=np.float32) * np.finfo(np.float32).max
    split = functools.partial(acl.matmul, precision="bfloat16_3x")
    for got in run_on_each(units, split, a, np.full((20, 20), 0.5, np.float32)):
        np.testing.assert_allclose(got, np.finfo(np.float32).max / 2, rtol=1e-4)


def test_bfloat16_arrays_need_no_permission_and_floats_do(units):
    def kernels(dtype, **options):
        product = functools.partial(acl.matmul, backend=units[-1], **options)
        x = jnp.ones((40, 40), dtype)
        assert product(x, x).dtype == dtype
        return custom_calls(product, x, x)

    assert kernels(jnp.bfloat16) == ["acl_cpu_matmul_bfloat16"]
    assert kernels(jnp.float32) == kernels(jnp.float16) == ["acl_cpu_matmul"]
    assert kernels(jnp.bfloat16, precision="float32") == ["acl_cpu_matmul"]


def test_bfloat16_arrays_reach_the_kernels_as_they_are(units):
    x = random((2, 5, 8, 32)).astype(jnp.bfloat16)
    w = (random((3, 3, 32, 32), seed=1) / 16).astype(jnp.bfloat16)

    def layers(x, backend):
        y = acl.conv2d(x, w, padding="SAME", activation="relu", backend=backend)
        y = acl.pool2d(
            acl.conv2d(y, w, padding="SAME", residual=x, backend=backend), "max", 1, backend=backend
        )
        return acl.attention(*[y.reshape(2, 40, 1, 32)] * 3, backend=backend)

    fast = jax.jit(functools.partial(layers, backend=units[-1]))
    assert " convert(" not in fast.lower(x).compile().as_text()
    assert_close(fast(x), layers(x, "xla"), 2e-2)


def test_prepared_weights_serve_either_precision(units):
    x, w = random((1, 4, 9, 40)), random((2, 2, 40, 24), seed=1)
    for packed_for in None, "bfloat16":
        prepared = acl.prepare(w, precision=packed_for, backend=units[-1])
        layer = functools.partial(acl.conv2d, x, backend=units[-1])
        assert_close(jax.jit(layer)(prepared), acl.conv2d(x, w, backend="xla"))
        got = jax.jit(functools.partial(layer, precision="bfloat16"))(prepared)
        assert_close(got, acl.conv2d(rounded(x), rounded(w), backend="xla"))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if name != "volume"])
def test_integers_keep_their_bits(units, name, dtype):
    layer, x, w, options = CONVOLUTIONS[name]
    x = acl.QTensor(random(x, dtype), acl.QuantizationInfo(1 / 64, 9, dtype))
    w = acl.QTensor(random(w, dtype, seed=1), acl.QuantizationInfo(1 / 64, 3, dtype))
    quantized = functools.partial(layer, out_quantization=acl.QuantizationInfo(1, 2), **options)
    with_quads = [name for name in units if name != "cpu:portable"]
    *found, want = run_on_each([*with_quads, "xla"], quantized, x, w)
    for got in found:
        assert_same(got.values, want.values)


def test_a_back_end_with_nothing_faster_computes_in_float32(backend):
    if backend.startswith("cpu:") and isa.load(backend[4:]).has("bf16"):
        pytest.skip("it has bfloat16 instructions")
    a, b = random((40, 50)), random((50, 60), seed=1)
    assert_close(acl.matmul(a, b, precision="bfloat16", backend=backend), a.astype(float) @ b)


@pytest.mark.parametrize("precision", ["float16", "int8", 16, ""])
def test_an_unknown_precision_is_refused(precision):
    x = random((1, 4, 4, 4))
    for function in acl.conv2d, acl.matmul, functools.partial(acl.attention, x):
        with pytest.raises(
            acl.ValidationError, match="must be one of float32, bfloat16_3x, bfloat16"
        ):
            function(x, x, precision=precision)


@pytest.mark.parametrize(
    ("features", "setting", "cause"),
    [
        ({"recent_compiler"}, "1", "the system refuses it"),
        (set(), "1", "a compiler older than GCC 11"),
        ({"recent_compiler", "avx512_amx"}, "0", "ACL_JAX_AMX is 0"),
    ],
)
def test_the_summary_says_why_amx_is_idle(monkeypatch, features, setting, cause):
    has = {"avx512_amx_hardware", "avx512_bf16", "avx512_vnni", *features}.__contains__
    monkeypatch.setattr(isa, "cpu_has", has)
    monkeypatch.setattr(matrix_units, "cpu_has", has)
    monkeypatch.setenv("ACL_JAX_AMX", setting)
    lines = matrix_units.summary(isa.Isa("avx512", 64, 32))
    assert lines[0] == "bfloat16 runs on AVX-512 BF16"
    assert cause in lines[-1]
