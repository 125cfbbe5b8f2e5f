"""`pool3d` against `lax.reduce_window` and PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import acl_jax as acl
from tests.support import assert_close, assert_same, random
from tests.support.contract import Contract, Example


def written(x, kind, window, stride, padding=(0, 0, 0), exclude_padding=False):
    geometry = (1, *window, 1), (1, *stride, 1), [(n, n) for n in (0, *padding, 0)]
    if kind == "max":
        return lax.reduce_window(x, -np.inf, lax.max, *geometry)
    sums, counts = (lax.reduce_window(v, 0.0, lax.add, *geometry) for v in (x, jnp.ones_like(x)))
    return sums if kind == "sum" else sums / (counts if exclude_padding else np.prod(window))


def with_gradient(function, x, **options):
    result, pull_back = jax.vjp(functools.partial(function, **options), x)
    return result, pull_back(random(result.shape, seed=1))


@given(
    kind=st.sampled_from(["max", "avg", "sum"]),
    axes=st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 1)), min_size=3, max_size=3
    ),
    exclude_padding=st.booleans(),
    is_planar=st.booleans(),
)
def test_values_and_gradient_with_ties(everywhere, kind, axes, exclude_padding, is_planar):
    window, stride, padding = zip(*((k, step, min(n, k - 1)) for k, step, n in axes), strict=True)
    options = {"kind": kind, "window": window, "stride": stride, "padding": padding}
    options["exclude_padding"] = exclude_padding
    x, axis = np.round(random((2, 4, 5, 6, 3))), 1 if is_planar else -1

    def ours(x, **options):
        layout = "NCDHW" if is_planar else "NDHWC"
        return jnp.moveaxis(
            acl.pool3d(jnp.moveaxis(x, -1, axis), layout=layout, **options), axis, -1
        )

    for got in everywhere(functools.partial(with_gradient, ours, **options), x):
        assert_close(got, with_gradient(written, x, **options))


def test_a_whole_volume_and_other_dtypes():
    x = np.round(9 * random((2, 3, 4, 5)))
    assert_close(acl.pool3d(x, "l2").ravel(), np.sqrt((x**2).mean((0, 1, 2))))
    assert_same(acl.pool3d(x.astype("i1"), "sum").ravel(), x.sum((0, 1, 2)).astype("i4"))
    assert_same(acl.pool3d(x.astype("f2"), "max").ravel(), x.max((0, 1, 2)).astype("f2"))
    steps = acl.QuantizationInfo(1.0)
    assert_same(acl.dequantize(acl.pool3d(acl.quantize(x, steps), "max")).ravel(), x.max((0, 1, 2)))
    with pytest.raises(acl.ValidationError, match='pool3d: kind "avg" takes floats, got int8'):
        acl.pool3d(x.astype("i1"), "avg")
    with pytest.raises(acl.ValidationError, match="but the depth of x is 2"):
        acl.pool3d(x, "max", 3)


@pytest.mark.peers
@pytest.mark.parametrize("exclude_padding", [False, True])
def test_ceil_mode_equals_pytorch(everywhere, exclude_padding):
    import torch
    import torch.nn.functional as functional

    x, options = random((2, 3, 6, 7, 8)), {"stride": 2, "padding": (1, 0, 1), "ceil_mode": True}
    want = [
        functional.max_pool3d(torch.tensor(x), 3, **options).numpy(),
        functional.avg_pool3d(
            torch.tensor(x), 3, **options, count_include_pad=not exclude_padding
        ).numpy(),
    ]
    options |= {"exclude_padding": exclude_padding, "layout": "NCDHW"}
    for got in everywhere(
        lambda x, **k: [acl.pool3d(x, kind, 3, **options, **k) for kind in ("max", "avg")], x
    ):
        assert_close(got, want)


class TestContract(Contract):
    examples = (
        Example(
            "pool3d",
            lambda x, **k: acl.pool3d(x, "avg", 2, stride=(1, 2, 1), **k),
            (random((8, 4, 4, 3, 2)),),
            lambda x: written(x, "avg", (2, 2, 2), (1, 2, 1)),
        ),
    )
