"""Pooling with dilation and indices, `max_unpool2d` and `adaptive_pool2d`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import acl_jax as acl
from tests.support import LAYOUTS, assert_close, assert_same, random, to_layout
from tests.support.contract import Contract, Example

F = np.float32


def row(*values, dtype=F):
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def test_adaptive_windows(backend):
    def pool(x, kind):
        return acl.adaptive_pool2d(x, kind, (1, 3), backend=backend).ravel()

    assert_close(pool(row(1, 2, 9, 4, 5), "avg"), F([1.5, 5, 4.5]))
    assert pool(row(1, 2, 9, 4, 5), "max").tolist() == [2, 9, 5]
    assert pool(row(2, 6), "avg").tolist() == [2, 4, 6]


def test_a_repeated_index_is_not_added(backend):
    options = {"stride": 1, "return_indices": True, "backend": backend}
    pooled, indices = acl.pool2d(row(1, 9, 2, 3), "max", (1, 2), **options)
    assert indices.ravel().tolist() == [1, 1, 3]
    assert acl.max_unpool2d(pooled, indices, (1, 4), backend=backend).ravel().tolist() == [
        0,
        9,
        0,
        3,
    ]


def test_wild_indices_are_ignored_and_the_last_writer_wins(everywhere):
    indices = row(-1, 2, 4, 2**31 - 1, -(2**31), 2, 0, dtype=np.int32)

    def unpool(x, indices, backend):
        value, pull_back = jax.vjp(lambda x: acl.max_unpool2d(x, indices, 2, backend=backend), x)
        return value, *pull_back(value)

    for value, gradient in everywhere(unpool, row(1, 2, 3, 4, 5, 6, 7), indices):
        assert value.ravel().tolist() == [7, 0, 6, 0]
        assert gradient.ravel().tolist() == [0, 0, 0, 0, 0, 6, 7]


def test_nans_infinities_and_windows_of_padding(everywhere):
    options = {"padding": (0, (2, 0)), "return_indices": True}
    pool = functools.partial(acl.pool2d, kind="max", window=(1, 2), **options)
    for values, indices in everywhere(pool, row(-np.inf, -np.inf, np.nan, 5, 3, 3)):
        assert_same(values, row(-np.inf, -np.inf, np.nan, 3))
        assert indices.ravel().tolist() == [-1, 0, 2, 4]


def plain_windows(x, rows, columns, reduce):
    """`reduce(values, their indices)` over the pixels that each pair of ranges names."""
    places = np.arange(x.shape[1] * x.shape[2]).reshape(x.shape[1:3])
    found = [
        [
            reduce(x[:, ys][:, :, xs].reshape(len(x), -1, x.shape[-1]), places[ys][:, xs].ravel())
            for xs in columns
        ]
        for ys in rows
    ]
    return np.moveaxis(found, 2, 0)


def sliding(length, window, stride, padding, gap):
    starts = range(-padding, length + padding - (window - 1) * gap, stride)
    return [[i for i in range(at, at + window * gap, gap) if 0 <= i < length] for at in starts]


SMALL, CHANNELS = st.integers(1, 3), st.sampled_from([1, 3, 20])


@given(
    st.integers(2, 3),
    SMALL,
    st.integers(0, 1),
    st.tuples(SMALL, SMALL),
    CHANNELS,
    st.sampled_from(LAYOUTS),
    st.sampled_from([F, np.int8, jnp.bfloat16]),
)
def test_maxima_and_unpooling(everywhere, window, stride, padding, gaps, channels, layout, dtype):
    x = np.round(2 * random((2, 8, 9, channels))).astype(dtype)  # with ties
    windows = [
        sliding(n, window, stride, padding, gap) for n, gap in zip((8, 9), gaps, strict=True)
    ]
    maxima = plain_windows(x, *windows, lambda values, _: values.max(1))
    indices = plain_windows(x, *windows, lambda values, places: places[values.argmax(1)])
    kept = np.zeros((2, 72, channels), dtype)
    np.put_along_axis(kept, indices.reshape(2, -1, channels), maxima.reshape(2, -1, channels), 1)

    def there_and_back(x, backend):
        shared = {"layout": layout, "backend": backend}
        options = {"stride": stride, "padding": padding, "dilation": gaps, "return_indices": True}
        found = acl.pool2d(x, "max", window, **options, **shared)
        return *found, acl.max_unpool2d(*found, (8, 9), **shared)

    for got in everywhere(there_and_back, to_layout(x, layout)):
        for ours, want in zip(got, (maxima, np.int32(indices), kept.reshape(x.shape)), strict=True):
            assert np.array_equal(ours, to_layout(want, layout))
        assert [each.dtype for each in got] == [dtype, np.int32, dtype]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["sum", "avg", "l2"])
def test_dilated_sums(everywhere, kind, layout):
    x, windows = random((2, 8, 9, 5)), [sliding(8, 3, 2, 1, 2), sliding(9, 3, 2, 1, 3)]
    x[0, 2, 2] = np.nan  # between the taps of some windows
    for excludes in False, True:

        def reduce(values, _, excludes=excludes):
            count = 1 if kind == "sum" else values.shape[1] if excludes else 9
            return np.sqrt((values**2).sum(1) / count) if kind == "l2" else values.sum(1) / count

        options = {"stride": 2, "padding": 1, "dilation": (2, 3), "exclude_padding": excludes}
        pool = functools.partial(acl.pool2d, kind=kind, window=3, layout=layout, **options)
        for got in everywhere(pool, to_layout(x, layout)):
            assert_close(got, to_layout(plain_windows(x, *windows, reduce), layout))


def test_xla_sums_a_dilated_window_without_a_convolution():
    """On an NVIDIA GPU that lets a NaN between the taps into the sum."""
    pool = functools.partial(acl.pool2d, kind="avg", window=2, stride=1, dilation=2, backend="xla")
    slopes, x = jax.jit(jax.grad(lambda x: pool(x).sum())), random((1, 4, 4, 1))
    assert "convolution" not in slopes.lower(x).as_text() + jax.jit(pool).lower(x).as_text()
    assert np.array_equal(slopes(x), np.full(x.shape, 0.25))


@given(st.tuples(st.integers(1, 13), st.integers(1, 13)), st.sampled_from(["max", "avg"]), CHANNELS)
def test_adaptive_pooling(everywhere, size, kind, channels):
    x = random((2, 6, 10, channels))
    windows = (
        [list(range(i * n // count, -(-(i + 1) * n // count))) for i in range(count)]
        for n, count in zip((6, 10), size, strict=True)
    )
    want = plain_windows(x, *windows, lambda v, _: v.max(1) if kind == "max" else v.mean(1))
    for got in everywhere(functools.partial(acl.adaptive_pool2d, kind=kind, size=size), x):
        assert_close(got, want)


def test_a_qtensor_is_unpooled_among_real_zeros(family):
    x = acl.QTensor(row(1, 9, 2, 3, dtype=np.uint8), acl.QuantizationInfo(0.5, 7, np.uint8))
    found = acl.pool2d(x, "max", (1, 2), return_indices=True, backend=family)
    assert acl.max_unpool2d(*found, (1, 4), backend=family).values.ravel().tolist() == [7, 9, 7, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: acl.pool2d(x, "avg", 1, return_indices=True), "return_indices is for the kind"),
        (lambda x: acl.pool2d(x, "max", (1, 2), dilation=4), "the window spans 5 pixels"),
        (lambda x: acl.pool2d(x, "max", 1, dilation=0), "dilation must be at least 1"),
        (lambda x: acl.pool2d(np.int8(x), "avg", 1, dilation=2), "takes floats"),
        (lambda x: acl.max_unpool2d(x, x, 4), "indices must be integers"),
        (lambda x: acl.max_unpool2d(x, np.int32(x[0]), 4), "with the shape of x"),
        (lambda x: acl.max_unpool2d(x, np.int32(x), 2**16), "must be at most"),
        (lambda x: acl.adaptive_pool2d(x, "l2", 2), "kind must be one of max, avg"),
        (lambda x: acl.adaptive_pool2d(x[:, :0], "max", 2), "no pixels to pool"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(acl.ValidationError, match=message):
        call(row(1, 2, 3, 4))


@pytest.mark.peers
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_against_pytorch(everywhere, ceil_mode):
    import torch

    x = torch.tensor(random((2, 5, 12, 13)), requires_grad=True)
    options = {
        "stride": 2,
        "padding": 1,
        "dilation": 2,
        "ceil_mode": ceil_mode,
        "return_indices": True,
    }
    pooled, indices = torch.nn.functional.max_pool2d(x, 3, **options)
    adapted = [
        getattr(torch.nn.functional, f"adaptive_{k}_pool2d")(x, (5, 17)) for k in ("max", "avg")
    ]
    sum((each**2).sum() for each in (pooled, *adapted)).backward()

    def ours(x, backend):
        shared = {"layout": "NCHW", "backend": backend}
        pooled, indices = acl.pool2d(x, "max", 3, **options, **shared)
        adapted = [acl.adaptive_pool2d(x, kind, (5, 17), **shared) for kind in ("max", "avg")]
        return sum((each**2).sum() for each in (pooled, *adapted)), [pooled, indices, *adapted]

    want = x.grad.numpy(), [each.detach().numpy() for each in (pooled, indices, *adapted)]
    for got in everywhere(jax.grad(ours, has_aux=True), x.detach().numpy()):
        assert_close(got, want)


def dilated_maxima(x):
    return functools.reduce(
        jnp.maximum, (x[:, i : i + 6, j : j + 5] for i in (0, 2) for j in (0, 2))
    )


def plain_unpool(x, indices):
    spread = (indices[..., None] == np.arange(12)) * x[..., None]
    return lax.reshape(spread.sum((1, 2)), (len(x), 3, 4, x.shape[-1]), (0, 2, 1))


class TestContract(Contract):
    examples = (
        Example(
            "dilated",
            functools.partial(acl.pool2d, kind="max", window=2, stride=1, dilation=2),
            (random((8, 8, 7, 5)),),
            dilated_maxima,
        ),
        Example(
            "max_unpool2d",
            functools.partial(acl.max_unpool2d, size=(3, 4)),
            (
                random((8, 4, 2, 3)),
                np.int32(
                    random((8, 4, 3, 3)).reshape(8, 12, 3).argsort(1)[:, :8].reshape(8, 4, 2, 3)
                ),
            ),
            plain_unpool,
            batched=(0, 1),
        ),
    )
