import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import acl_jax as acl
from tests.support import (
    LAYOUTS,
    assert_close,
    assert_same,
    custom_calls,
    layouts,
    random,
    row,
    seeds,
    to_layout,
    vectors,
)
from tests.support.contract import Contract, Example


def _arguments(case):
    params = case.params
    return {
        "kind": params["pool_type"],
        "window": None if params["global_pooling"] else params["pool_size"],
        "stride": params["stride"],
        "padding": params["paddings"],
        "ceil_mode": params["rounding"] == "CEIL",
        "exclude_padding": params["exclude_padding"],
        "layout": case.layout,
    }


@vectors.cases("pooling")
def test_acl_vectors(case, everywhere):
    options = {**_arguments(case), "out_quantization": case.quantization("output")}
    for got in everywhere(functools.partial(acl.pool2d, **options), case.tensor("input")):
        case.check(got)


@vectors.verdicts("pooling")
def test_acl_verdicts(verdict):
    status = acl.validate(acl.pool2d, verdict.info("input"), **_arguments(verdict))
    # These two differ only in whether ceil_mode keeps a window of pure padding. We drop it.
    verdict.check(status, {"validate_065": False, "validate_066": True}.get(verdict.id))


def windows(size, window, stride, padding, ceil_mode=False):
    """For each output: its place, its slices of the image, and its area with padding."""
    axes = []
    for n, k, step, (before, after) in zip(size, window, stride, padding, strict=True):
        starts = list(range(-before, n + after - k + 1, step))
        if ceil_mode and starts[-1] + k < n + after and starts[-1] + step < n:
            starts.append(starts[-1] + step)
        axes.append([(slice(max(a, 0), max(a + k, 0)), min(a + k, n + after) - a) for a in starts])
    shape = len(axes[0]), len(axes[1])
    return shape, [
        ((i, j), (axes[0][i][0], axes[1][j][0]), axes[0][i][1] * axes[1][j][1])
        for i, j in np.ndindex(shape)
    ]


def pooled(x, kind, exclude_padding=False, **geometry):
    """In float64, a window at a time."""
    shape, places = windows(x.shape[1:3], **geometry)
    result = np.zeros((len(x), *shape, x.shape[3]))
    for (i, j), (rows, columns), area in places:
        values = x[:, rows, columns].astype(np.float64)
        count = max(1, values[0, ..., 0].size if exclude_padding else area)
        if kind == "max":
            result[:, i, j] = values.max((1, 2), initial=-np.inf)
        elif kind == "sum":
            result[:, i, j] = values.sum((1, 2))
        else:
            power = {"avg": 1, "l2": 2}[kind]
            result[:, i, j] = ((values**power).sum((1, 2)) / count) ** (1 / power)
    return result


@st.composite
def configurations(draw):
    size = draw(st.sampled_from([1, 2, 7, 17, 36])), draw(st.sampled_from([1, 3, 16, 33, 150]))
    padding = draw(st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 2))] * 2))
    sides = draw(st.sampled_from([(2, 2), (3, 3), (3, 3), (1, 4), (5, 2), (9, 11), (99, 999)]))
    geometry = {
        "window": [min(k, n + sum(p)) for k, n, p in zip(sides, size, padding, strict=True)],
        "stride": draw(st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 2, 3, 9]))),
        "padding": padding,
        "ceil_mode": draw(st.booleans()),
    }
    channels = draw(st.sampled_from([1, 2, 3, 4, 7, 16, 17, 70]))
    return (draw(st.integers(1, 2)), *size, channels), geometry


@settings(max_examples=25)
@given(
    configurations(), st.sampled_from(["max", "sum", "avg", "l2"]), st.booleans(), layouts, seeds
)
def test_floats_match_numpy(everywhere, configuration, kind, exclude_padding, layout, seed):
    shape, geometry = configuration
    x, options = random(shape, seed=seed), {"exclude_padding": exclude_padding, **geometry}
    x.flat[seed % x.size] = np.nan
    op = functools.partial(acl.pool2d, kind=kind, layout=layout, **options)
    want = to_layout(pooled(x, kind, **options), layout)
    for got in everywhere(op, to_layout(x, layout)):
        assert_close(got, want, 0 if kind == "max" else 1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32])
def test_sums_of_integers_are_int32(everywhere, dtype):
    x, geometry = random((1, 5, 6, 3), dtype), {"window": (3, 2), "stride": (1, 2)}
    want = pooled(x, "sum", padding=((1, 1), (1, 1)), **geometry).astype(np.int64).astype(np.int32)
    for got in everywhere(functools.partial(acl.pool2d, kind="sum", padding=1, **geometry), x):
        assert_same(got, want)


def test_the_gradient_of_a_sum_counts_the_windows(everywhere):
    def gradient(x, backend):
        return jax.grad(lambda y: acl.pool2d(y, "sum", (1, 3), stride=1, backend=backend).sum())(x)

    for got in everywhere(gradient, np.zeros((1, 1, 6, 1), np.float32)):
        assert got.ravel().tolist() == [1, 2, 3, 3, 2, 1]


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 20), st.integers(1, 20)),
    kind=st.sampled_from(["max", "avg"]),
    padding=st.integers(0, 1),
)
def test_global_pooling_of_small_planes(isa, shape, kind, padding):
    x = random(shape) - 5  # a lane left at zero would win the maximum
    x[-1, -1, -1, -1] = np.nan
    window = shape[2] + 2 * padding, shape[3] + 2 * padding

    def pool(x):
        return acl.pool2d(x, kind, window, padding=padding, layout="NCHW", backend=isa)

    want = x.max((2, 3)) if kind == "max" else x.sum((2, 3)) / np.float32(np.prod(window))
    assert custom_calls(pool, x) == ["acl_cpu_global_pool"]
    assert_close(pool(x), want[..., None, None])


@settings(max_examples=15)
@given(configurations(), st.sampled_from(["int8", "uint8", "int16", "uint16", "int32"]), layouts)
def test_integers_are_exact(everywhere, configuration, dtype, layout):
    shape, geometry = configuration
    x, exclude_padding = random(shape, np.dtype(dtype)), shape[3] % 2 == 0
    mean = pooled(x, "avg", exclude_padding, **geometry)
    wants = {
        "max": np.maximum(pooled(x, "max", **geometry), np.iinfo(dtype).min),
        "avg": np.trunc(mean + np.copysign(0.5, mean)),
    }
    for kind, want in wants.items():
        options = {"layout": layout, "exclude_padding": exclude_padding, **geometry}
        for got in everywhere(
            functools.partial(acl.pool2d, kind=kind, **options), to_layout(x, layout)
        ):
            assert_same(got, to_layout(want.astype(dtype), layout))


@given(configurations(), st.sampled_from(["max", "avg", "l2"]), st.booleans(), st.booleans())
def test_quantized_results_are_rounded_once_and_the_same_everywhere(
    everywhere, configuration, kind, signed, per_channel
):
    shape, geometry = configuration
    dtype, scale = np.int8 if signed else np.uint8, np.linspace(0.05, 0.1, shape[3])
    source = acl.QuantizationInfo(*((scale, 77, dtype, -1) if per_channel else (0.1, 77, dtype)))
    target = acl.QuantizationInfo(0.03, -9)
    x = acl.QTensor(random(shape, dtype), source)
    op = functools.partial(acl.pool2d, kind=kind, out_quantization=target, **geometry)
    first, *others = everywhere(op, x)
    real = pooled(np.float32(x.values - 77.0) * np.float32(source.scale), kind, **geometry)
    if kind == "max":
        real = np.maximum(real, (np.iinfo(dtype).min - 77) * np.asarray(source.scale))
    assert first.quantization == target
    assert np.abs(np.asarray(first.values) - np.clip(real / 0.03 - 9, -128, 127)).max() < 0.501
    for other in others:
        assert_same(other.values, first.values)


@settings(max_examples=20)
@given(configurations(), layouts, seeds)
def test_derivatives_of_max_follow_the_first_maximum(everywhere, configuration, layout, seed):
    shape, geometry = configuration
    x = np.round(random(shape, seed=seed))  # full of ties
    x[x == -2], x[x == 3] = -np.inf, np.nan
    size, places = windows(shape[1:3], **geometry)
    tangent, cotangent = random(shape, seed=1), random((shape[0], *size, shape[3]), seed=2)
    change, gradient = np.zeros_like(cotangent), np.zeros(shape)
    image, channel = np.indices((shape[0], shape[3]))
    for (i, j), (rows, columns), _ in places:
        if (values := x[:, rows, columns]).size:
            first = values.reshape(shape[0], -1, shape[3]).argmax(1)
            y, column = np.unravel_index(first, values.shape[1:3])
            at = image, y + rows.start, column + columns.start, channel
            change[:, i, j] = tangent[at]
            gradient[at] += cotangent[:, i, j]

    def derivatives(x, tangent, cotangent, backend):
        op = functools.partial(acl.pool2d, kind="max", layout=layout, backend=backend, **geometry)
        return jax.jvp(op, (x,), (tangent,))[1], jax.vjp(op, x)[1](cotangent)[0]

    for got in everywhere(derivatives, *(to_layout(a, layout) for a in (x, tangent, cotangent))):
        assert_close(got, (to_layout(change, layout), to_layout(gradient, layout)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "window", "stride"), [("max", 3, 2), ("max", 4, 1), ("avg", 3, 2)]
)
def test_gradient_across_bands_and_tiles(everywhere, kind, window, stride, layout):
    x = to_layout(random((1, 75, 140, 35)), layout)

    def gradient(x, backend):
        options = {"stride": stride, "padding": 1, "layout": layout, "backend": backend}
        return jax.grad(lambda x: jnp.sin(acl.pool2d(x, kind, window, **options)).sum())(x)

    *ours, want = everywhere(gradient, x)
    assert_close(ours, [want] * len(ours))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("kind", "dtype", "layout", "shape", "window", "stride", "padding"),
    [
        ("max", np.float32, "NHWC", (2, 75, 37, 8), (3, 3), (2, 2), 1),  # rolls, in packs
        ("max", np.float16, "NCHW", (2, 50, 41, 3), (4, 2), (1, 3), 2),  # rolls, over images
        ("max", np.float32, "NHWC", (1, 9, 30, 5), (7, 26), (3, 5), 3),  # workers share a window
        ("avg", np.float16, "NHWC", (2, 45, 60, 16), (7, 6), (2, 2), 2),  # bands
        ("avg", np.float32, "NCHW", (2, 190, 180, 3), (190, 180), (1, 1), 0),  # two passes
    ],
)
def test_each_gpu_method(like_a_gpu, kind, dtype, layout, shape, window, stride, padding):
    x = np.round(2 * random(shape)).astype(dtype)  # full of ties
    geometry = {"window": window, "stride": stride, "padding": ((padding, padding),) * 2}
    want = to_layout(pooled(x, kind, **geometry), layout)
    op = functools.partial(acl.pool2d, kind=kind, layout=layout, **geometry)

    @functools.partial(jax.jit, static_argnums=1)
    def both(x, backend):
        y, pull_back = jax.vjp(functools.partial(op, backend=backend), x)
        return y, pull_back(random(y.shape, dtype, seed=1))[0]

    got, (_, gradient) = (both(to_layout(x, layout), name) for name in (like_a_gpu, "xla"))
    assert_close(got, (want, gradient), 1e-5 if dtype == np.float32 else 2e-3)


@pytest.mark.optimized
def test_the_tangent_of_max_comes_from_the_maximum(native):
    op = functools.partial(acl.pool2d, kind="max", window=(1, 2), backend=native)
    _, got = jax.jvp(op, (row([1, 2, 4, 3, 5, 5]),), (row([10, 20, 30, 40, 50, 60]),))
    assert_same(got, row([20, 30, 50]))


@pytest.mark.parametrize(
    ("kind", "values", "options", "want"),
    [
        ("max", range(1, 8), {"window": 2, "padding": 1, "ceil_mode": True}, [1, 3, 5, 7]),
        ("max", [np.nan, 1, 2, np.nan, 3, 4] * 20, {"window": 2}, [np.nan, np.nan, 4] * 20),
        ("max", [-5, -3, -8], {"window": 2, "stride": 1, "padding": 1}, [-5, -3, -3, -8]),
        ("max", [1, 2], {"window": 3, "stride": 2, "ceil_mode": True}, [2]),
        ("max", [1], {"window": 1, "padding": 1}, [-np.inf, 1, -np.inf]),
        ("avg", [3, 6, 9], {"window": 3, "stride": 1, "padding": 1}, [3, 6, 5]),
        (
            "avg",
            [3, 6, 9],
            {"window": 3, "stride": 1, "padding": 1, "exclude_padding": True},
            [4.5, 6, 7.5],
        ),
        (
            "avg",
            range(2, 13, 2),
            {"window": 3, "stride": 2, "padding": 1, "ceil_mode": True},
            [2, 6, 10, 6],
        ),
        (
            "avg",
            range(2, 13, 2),
            {"window": 3, "stride": 2, "padding": 1, "ceil_mode": True, "exclude_padding": True},
            [3, 6, 10, 12],
        ),
    ],
)
def test_known_rows(kind, values, options, want, backend):
    options = options | {
        "window": (1, options["window"]),
        "padding": (0, options.get("padding", 0)),
    }
    assert_close(acl.pool2d(row(values), kind, **options, backend=backend), row(want))


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(("window", "stride"), [((2, 2), (2, 2)), ((8, 1), (8, 1))])
def test_padding_after_a_lone_column(backend, kind, window, stride):
    x = random((1, 64, 1, 128))  # large enough for XLA's library of reductions
    geometry = {"window": window, "stride": stride, "padding": ((0, 0), (0, 1))}
    assert_close(
        acl.pool2d(x, kind, **geometry, backend=backend),
        pooled(x, kind, **geometry).astype(x.dtype),
    )


def test_integer_halves_round_away_from_zero(backend):
    x = row([2, 3, -2, -3, 127, 127], np.int8)
    assert_same(acl.pool2d(x, "avg", (1, 2), backend=backend), row([3, -3, 127], np.int8))


def test_sums_of_a_large_window_do_not_overflow():
    x = np.full((3000, 3000, 1), 255, np.uint8)
    x[:1000] = 3
    assert acl.pool2d(x, "avg", backend="cpu").item() == round(Fraction(2 * 255 + 3, 3))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("kind", ["max", "avg", "l2"])
def test_halves_are_summed_in_float32(everywhere, kind, dtype):
    for got in everywhere(
        functools.partial(acl.pool2d, kind=kind), np.full((48, 48, 2), 40, dtype)
    ):
        assert_same(got, np.full((1, 1, 2), 40, dtype))


def test_float64_and_int64(x64):
    x = random((1, 4, 4, 2), np.float64)
    geometry = {"window": (2, 2), "stride": (2, 2), "padding": ((0, 0), (0, 0))}
    for kind in "max", "avg", "l2":
        assert_close(acl.pool2d(x, kind, 2), pooled(x, kind, **geometry), 1e-14)
    assert acl.pool2d(row([2**62 + 1, 2**62 + 4], np.int64), "avg").item() == 2**62 + 3


def test_l2_of_zeros_has_a_zero_gradient():
    zeros = np.zeros((2, 2, 1), np.float32)
    assert_same(jax.grad(lambda x: acl.pool2d(x, "l2").sum())(zeros), zeros)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_views_in_and_out(everywhere, kind, dtype, layout):
    x, parent = random((2, 21, 20, 23), dtype), random((3, 30, 30, 30), dtype, seed=1)
    options = {"kind": kind, "window": 3, "stride": 2, "layout": layout}
    inner = np.asarray(acl.pool2d(x[1:, 2:, 1:, 4:], **options, backend="xla"))
    want = parent.copy()
    want[tuple(slice(2, 2 + n) for n in inner.shape)] = inner

    def through_views(x, parent, backend):
        view = acl.sub_tensor(x, (1, 2, 1, 4), (1, 19, 19, 19))
        out = acl.sub_tensor(parent, (2, 2, 2, 2), inner.shape)
        return acl.pool2d(view, **options, out=out, backend=backend)

    for got in everywhere(through_views, x, parent):
        assert_close(got, want)


def test_quantized_pooling_runs_on_kernels():
    x = acl.QTensor(random((1, 8, 8, 16), np.int8), acl.QuantizationInfo(0.1, -128))
    assert custom_calls(lambda x: acl.pool2d(x, "max", 2), x) == ["acl_cpu_max_pool"]
    assert custom_calls(lambda x: acl.pool2d(x, "avg"), x) == ["acl_cpu_resample"]


@pytest.mark.parametrize("shape", [(0, 4, 4, 3), (2, 4, 4, 0), (3, 2, 4, 4, 1), (4, 4, 2)])
def test_empty_and_leading_axes(shape):
    for kind in "max", "avg":
        got = acl.pool2d(np.ones(shape, np.float32), kind, 2)
        assert_same(got, np.ones((*shape[:-3], 2, 2, shape[-1]), np.float32))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (random((4, 4, 1)), {"kind": "min"}, "kind must be one of max, avg, l2"),
        (random((4, 4)), {}, "rank 3 or more"),
        (random((0, 4, 1)), {}, "no pixels"),
        (random((4, 4, 1)), {"window": 5}, "spans 5 pixels"),
        (random((4, 4, 1)), {"window": 2, "stride": 0}, "stride must be at least 1"),
        (random((4, 4, 1)), {"window": 2, "stride": 2**70}, "stride must be at most"),
        (random((4, 4, 1)), {"ceil_mode": "yes"}, "ceil_mode must be True or False"),
        (random((4, 4, 1), np.complex64), {}, "floats or integers"),
        (random((4, 4, 1), np.int32), {"kind": "l2"}, "8 or 16 bits"),
        (random((4, 4, 1)), {"out_quantization": acl.QuantizationInfo(1.0)}, "for a QTensor"),
    ],
)
def test_bad_arguments(x, options, message):
    with pytest.raises(acl.ValidationError, match=f"^pool2d: .*{message}"):
        acl.pool2d(x, **{"kind": "max"} | options)


@pytest.mark.peers
@given(st.integers(4, 20), st.integers(2, 4), st.integers(1, 3), st.booleans(), st.booleans())
def test_matches_pytorch(side, window, stride, ceil_mode, exclude_padding):
    import torch

    x, functional = random((2, 5, side, side + 3)), torch.nn.functional
    geometry = {"stride": stride, "padding": window // 2, "ceil_mode": ceil_mode}
    peers = {
        "max": functional.max_pool2d,
        "avg": functools.partial(functional.avg_pool2d, count_include_pad=not exclude_padding),
    }
    for kind, peer in peers.items():
        tensor = torch.tensor(x, requires_grad=True)
        want = peer(tensor, window, **geometry)
        want.backward(want)
        options = {"layout": "NCHW", "exclude_padding": exclude_padding, **geometry}
        got, pull_back = jax.vjp(
            functools.partial(acl.pool2d, kind=kind, window=window, **options), x
        )
        assert_close((got, *pull_back(got)), (want.detach().numpy(), tensor.grad.numpy()))


def _taps(x, fill):
    """The nine taps of a 3x3 window with stride 2 and padding 1, on a 4x6 image."""
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=fill)
    return jnp.stack([padded[:, i : i + 4 : 2, j : j + 6 : 2] for i, j in np.ndindex(3, 3)])


class TestContract(Contract):
    examples = (
        Example(
            "max",
            functools.partial(acl.pool2d, kind="max", window=3, stride=2, padding=1),
            (random((8, 4, 6, 3)),),
            lambda x: _taps(x, -np.inf).max(0),
        ),
        Example(
            "avg",
            functools.partial(acl.pool2d, kind="avg", window=3, stride=2, padding=1),
            (random((8, 4, 6, 3)),),
            lambda x: _taps(x, 0).mean(0),
        ),
    )


@pytest.mark.optimized
def test_the_root_of_wide_integers_has_the_same_bits_on_a_gpu(family):
    x = random((1, 200, 200, 8), np.uint16)
    means = (x.astype(np.int64) ** 2).reshape(1, 200, 100, 2, 8).sum(3) / 2
    floats = np.float32(np.floor(means)) + np.float32(means % 1)
    assert_same(
        acl.pool2d(x, "l2", (1, 2), backend=family), np.rint(np.sqrt(floats)).astype(x.dtype)
    )
