import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import acl_jax as acl
from tests.support import assert_close, layouts, random, to_layout, vectors
from tests.support.contract import Contract, Example


def _arguments(case):
    params = case.params
    names = {"size": "norm_size", "over": "norm_type", "scaled": "is_scaled"}
    names |= {name: name for name in ("alpha", "beta", "kappa")}
    return {ours: params[theirs] for ours, theirs in names.items()} | {"layout": case.layout}


@vectors.cases("normalization")
def test_acl_vectors(case, backend):
    x = case.tensor("input")
    case.check(acl.local_response_norm(x, **_arguments(case), backend=backend))


@vectors.verdicts("normalization")
def test_acl_verdicts(verdict):
    verdict.check(
        acl.validate(acl.local_response_norm, verdict.info("input"), **_arguments(verdict))
    )


def normalized(x, size, alpha, beta, over="channels", kappa=1.0, xp=np):
    sums = x**2
    for axis in {"channels": [3], "width": [2], "space": [1, 2]}[over]:
        index = np.arange(x.shape[axis])
        band = (np.abs(index[:, None] - index) <= size // 2) / size
        sums = xp.moveaxis(xp.moveaxis(sums, axis, -1) @ band, -1, axis)
    return x / (kappa + alpha * sums) ** beta


@settings(max_examples=16)
@given(
    st.tuples(
        st.integers(1, 2), *[st.sampled_from(n) for n in ([1, 5, 30], [1, 7, 130], [1, 3, 16, 41])]
    ),
    st.sampled_from([1, 3, 5, 9, 101]),
    st.sampled_from([0.5, 0.75, 1, 0.6, 2.3, -0.4]),
    st.sampled_from(["channels", "width", "space"]),
    layouts,
)
def test_values_and_gradients(everywhere, shape, size, beta, over, layout):
    x, options = random(shape), {"size": size, "alpha": 0.8, "beta": beta, "over": over}

    def both(x, backend):
        op = functools.partial(acl.local_response_norm, layout=layout, backend=backend, **options)
        y, pull_back = jax.vjp(op, x)
        return y, pull_back(jnp.cos(x))[0]

    @jax.jit
    def reference(x):
        y, pull_back = jax.vjp(functools.partial(normalized, xp=jnp, **options), x)
        return y, pull_back(jnp.cos(x))[0]

    wants = tuple(to_layout(np.asarray(want), layout) for want in reference(x))
    for got in everywhere(both, to_layout(x, layout)):
        assert_close(got, wants)


def test_size_is_the_whole_window_and_divides_alpha(backend):
    x = np.float32([[[1, 2, 3, 4]]])
    got = acl.local_response_norm(x, 3, alpha=3, beta=1, backend=backend)
    assert_close(got, np.float32([[[1 / 6, 2 / 15, 3 / 30, 4 / 26]]]))


def test_extreme_energies(everywhere):
    x = np.float32([1e-18, 0, 1e-3, 1, 1e18, np.nan, 2]).reshape(1, 1, -1)
    op = functools.partial(acl.local_response_norm, size=1, alpha=1, beta=0.6, kappa=0)
    with np.errstate(invalid="ignore"):
        want = x / (x.astype(np.float64) ** 2) ** 0.6
    for got in everywhere(op, x):
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_a_view_of_halves(backend):
    x, options = random((2, 4, 5, 9), np.float16), {"size": 3, "alpha": 0.8, "beta": 0.75}
    view = acl.sub_tensor(x, (0, 1, 1, 2), (2, 2, 3, 6))
    want = normalized(x[:, 1:3, 1:4, 2:8].astype(np.float64), **options)
    assert_close(acl.local_response_norm(view, **options, backend=backend), want, 1e-3)


def test_other_inputs(x64):
    x, options = 300 * random((1, 3, 4, 9)), {"size": 5, "alpha": 1e-4, "beta": 0.5}
    for dtype, tolerance in (np.float16, 1e-3), (jnp.bfloat16, 5e-3), (np.float64, 1e-14):
        got = acl.local_response_norm(x.astype(dtype))
        assert got.dtype == dtype
        assert_close(got, normalized(x.astype(dtype).astype(np.float64), **options), tolerance)
    q = acl.quantize(x, acl.QuantizationInfo(8.0))
    got = acl.local_response_norm(q, out_quantization=acl.QuantizationInfo(2.0))
    assert_close(acl.dequantize(got), normalized(np.asarray(acl.dequantize(q)), **options), 0.01)
    assert acl.local_response_norm(x[:0]).shape == (0, 3, 4, 9)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (np.float32, {"size": 2}, "size must be odd"),
        (np.float32, {"over": "height"}, "over must be one of"),
        (np.float32, {"beta": np.nan}, "beta must be a finite number"),
        (np.int32, {}, "floats or a QTensor"),
    ],
)
def test_bad_arguments(dtype, options, message):
    with pytest.raises(acl.ValidationError, match=f"^local_response_norm: .*{message}"):
        acl.local_response_norm(np.ones((2, 2, 2), dtype), **options)


@pytest.mark.peers
def test_matches_pytorch():
    import torch

    x = random((2, 20, 6, 7))
    want = torch.nn.functional.local_response_norm(torch.from_numpy(x), 5, 0.4, 0.75, 2)
    got = acl.local_response_norm(x, alpha=0.4, beta=0.75, kappa=2, layout="NCHW")
    assert_close(got, want.numpy())


class TestContract(Contract):
    examples = (
        Example(
            "channels",
            functools.partial(acl.local_response_norm, size=3, alpha=0.5, beta=0.75),
            (random((8, 4, 3, 5)),),
            functools.partial(normalized, size=3, alpha=0.5, beta=0.75, xp=jnp),
        ),
    )
