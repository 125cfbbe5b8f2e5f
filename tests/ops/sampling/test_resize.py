import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.ops.sampling.resample import resample
from acl_jax.tensor.taps import Taps
from tests.support import (
    LAYOUTS,
    assert_close,
    assert_same,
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
        "size": params["size"],
        "method": params["interpolation"],
        "coordinates": "align_corners" if params["align_corners"] else params["sampling_policy"],
        "constant_values": params["constant_value"],
        "layout": case.layout,
    }


# ACL's AREA is not a mean over an output's area; ours is checked against PyTorch's instead.
@vectors.cases("scale", where=lambda case: case.params["interpolation"] != "AREA")
def test_acl_vectors(case, backend):
    case.check(acl.resize(case.tensor("input"), **_arguments(case), backend=backend))


@vectors.verdicts("scale")
def test_acl_verdicts(verdict):
    status = acl.validate(acl.resize, verdict.info("input"), **_arguments(verdict))
    # ACL refuses align_corners with CENTER. Here they are values of one argument, and cannot clash.
    verdict.check(status, True if verdict.params["align_corners"] else None)


def _cubic(t, a):
    if t < 1:
        return (a + 2) * t**3 - (a + 3) * t**2 + 1
    return a * (t**3 - 5 * t**2 + 8 * t - 4) if t < 2 else 0


def matrix(n, m, method, coordinates="half_pixel", antialias=False, constant=False):
    """`[m, n]`, an output at a time. With `constant`, the taps outside the image are dropped."""
    result, half = np.zeros((m, n)), Fraction(1, 2)
    ratio = Fraction(n, m)
    if coordinates == "align_corners":
        ratio = Fraction(n - 1, m - 1) if m > 1 else Fraction(0)
    stretch = max(ratio, 1) if antialias else 1
    for i in range(m):
        at = (i + half) * ratio - half if coordinates == "half_pixel" else i * ratio
        if method == "area":
            box = result[i, i * n // m : -(-(i + 1) * n // m)]
            box += 1 / len(box)
        elif method == "nearest":
            result[i, int(at if coordinates == "asymmetric" else at + half)] = 1
        else:
            taps = np.arange(int(at - 2 * stretch) - 1, int(at + 2 * stretch) + 2)
            distances = np.abs(taps - float(at)) / float(stretch)
            weights = np.maximum(1 - distances, 0)
            if method == "bicubic":
                weights = np.array([_cubic(t, -0.5 if antialias else -0.75) for t in distances])
            inside = (taps >= 0) & (taps < n)
            total = weights[inside].sum() if antialias and not constant else weights.sum()
            kept = inside | (not (antialias or constant))
            np.add.at(result[i], taps[kept].clip(0, n - 1), weights[kept] / total)
    return result


def filtered(x, rows, columns, xp=np):
    return xp.einsum("ih,jw,nhwc->nijc", rows, columns, x, optimize=True)


def resized(x, size, constant_values=None, **options):
    constant = constant_values is not None
    rows, columns = (matrix(x.shape[i + 1], size[i], constant=constant, **options) for i in (0, 1))
    origin = constant_values or 0
    return filtered(x.astype(np.float64) - origin, rows, columns) + origin


heights, widths = st.sampled_from([1, 2, 5, 17, 34]), st.sampled_from([1, 3, 16, 32, 47, 141, 700])
channels = st.sampled_from([1, 2, 3, 3, 4, 5, 16, 21, 70])


@st.composite
def configurations(draw, methods=("nearest", "bilinear", "bilinear", "bicubic", "area")):
    options = {"size": (draw(heights), draw(widths)), "method": draw(st.sampled_from(methods))}
    if options["method"] != "area":
        options["coordinates"] = draw(
            st.sampled_from(["half_pixel", "align_corners", "asymmetric"])
        )
    if options["method"].startswith("bi"):
        options["antialias"] = options["coordinates"] != "align_corners" and draw(st.booleans())
        options["constant_values"] = draw(st.sampled_from([None, None, 0, 5]))
    return (draw(st.integers(1, 2)), draw(heights), draw(widths), draw(channels)), options


@settings(max_examples=35)
@given(configurations(), layouts, seeds)
def test_floats_match_numpy(everywhere, configuration, layout, seed):
    shape, options = configuration
    x = random(shape, seed=seed)
    want = to_layout(resized(x, **options), layout)
    op = functools.partial(acl.resize, layout=layout, **options)
    for got in everywhere(op, to_layout(x, layout)):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, want, atol=1e-5)


@settings(max_examples=25)
@given(configurations(), st.sampled_from([np.uint8, np.int8]), layouts)
def test_bytes_are_within_a_step_and_the_same_everywhere(everywhere, configuration, dtype, layout):
    shape, options = configuration
    x, limits = random(shape, dtype), np.iinfo(dtype)
    want = to_layout(resized(x, **options).clip(limits.min, limits.max), layout)
    op = functools.partial(acl.resize, layout=layout, **options)
    first, *others = everywhere(op, to_layout(x, layout))
    assert first.dtype == dtype
    assert np.abs(np.asarray(first) - want).max() < 1
    for other in others:
        assert_same(other, first)


@given(configurations(), st.sampled_from([np.uint8, np.int8]))
def test_out_quantization(everywhere, configuration, dtype):
    shape, options = configuration
    x = acl.QTensor(random(shape, dtype), acl.QuantizationInfo(0.125, 31, dtype))
    target = acl.QuantizationInfo(0.06, 100, np.uint8)
    want = np.clip(resized((x.values - 31.0) * 0.125, **options) / 0.06 + 100, 0, 255)
    first, *others = everywhere(
        functools.partial(acl.resize, out_quantization=target, **options), x
    )
    assert first.quantization == target
    error = np.abs(np.asarray(first.values) - want).max() * target.scale
    assert error < (target.scale + x.quantization.scale) / 2
    for other in others:
        assert_same(other.values, first.values)


@given(configurations(), layouts)
def test_gradient_is_the_transposed_filter(everywhere, configuration, layout):
    shape, options = configuration
    cotangent = random((shape[0], *options["size"], shape[3]))
    others = {k: v for k, v in options.items() if k not in ("size", "constant_values")}
    others["constant"] = options.get("constant_values") is not None
    rows, columns = (matrix(shape[i + 1], options["size"][i], **others).T for i in (0, 1))

    def gradient(x, cotangent, backend):
        op = functools.partial(acl.resize, layout=layout, backend=backend, **options)
        return jax.vjp(op, x)[1](cotangent)[0]

    for got in everywhere(gradient, to_layout(random(shape), layout), to_layout(cotangent, layout)):
        assert_close(got, to_layout(filtered(cotangent, rows, columns), layout), 1e-4)


@given(heights, widths, channels, layouts, seeds)
def test_resample_applies_any_matrices(everywhere, height, width, depth, layout, seed):
    rows, columns = random((6, height), seed=seed), random((19, width), seed=seed + 1)
    rows[np.abs(rows) < 1], columns[np.abs(columns) < 2], columns[3] = 0, 0, 0
    x, taps = random((2, height, width, depth)), (Taps.from_matrix(rows), Taps.from_matrix(columns))
    assert taps[0] in {Taps.from_matrix(rows.copy())}
    op = functools.partial(resample, rows=taps[0], columns=taps[1], layout=layout)
    for got in everywhere(op, to_layout(x, layout)):
        assert_close(got, to_layout(filtered(x, rows, columns), layout))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 21, 40, 8), {"size": (61, 53), "method": "bicubic", "coordinates": "align_corners"}),
        ((3, 90, 70, 3), {"size": (37, 41), "method": "bilinear"}),
        ((1, 200, 190, 2), {"size": (3, 2), "method": "bicubic", "antialias": True}),
    ],
    ids=["rolling", "rolling past rows", "two passes"],
)
def test_each_gpu_method_gives_the_same_bytes(like_a_gpu, shape, options):
    x = random(shape, np.uint8)
    got, want = (acl.resize(x, **options, backend=name) for name in (like_a_gpu, "xla"))
    assert_same(got, want)


@pytest.mark.parametrize(
    ("values", "options", "want"),
    [
        (range(5), {"method": "nearest"}, [0, 2, 4]),
        (range(5), {"method": "nearest", "coordinates": "asymmetric"}, [0, 1, 3]),
        ([0, 1], {"method": "nearest"}, [0] * 20 + [1] * 21),
        ([0, 6, 12], {"coordinates": "align_corners"}, [0, 4, 8, 12]),
        ([0, 6, 12], {}, [0, 3.75, 8.25, 12]),
        ([0, 0, 0, 8, 0, 0, 0, 0], {}, [0, 0]),
        ([0, 0, 0, 8, 0, 0, 0, 0], {"antialias": True}, [10 / 7, 6 / 7]),
        ([np.nan, 1, 2, 3], {}, [np.nan] * 3 + [1.25, 1.75, 2.25, 2.75, 3]),
        ([np.inf, 1, 2], {}, [np.inf, 1, 2]),
        ([1, 2], {"constant_values": np.nan}, [np.nan, 1.25, 1.75, np.nan]),
    ],
)
def test_known_rows(values, options, want, backend):
    assert_close(acl.resize(row(values), (1, len(want)), **options, backend=backend), row(want))


@pytest.mark.parametrize("dtype", [bool, np.int16, np.int32, jnp.bfloat16, np.complex64])
def test_nearest_takes_every_dtype(everywhere, dtype):
    x = random((2, 5, 7, 3), dtype)
    for got in everywhere(functools.partial(acl.resize, size=(10, 21), method="nearest"), x):
        assert_same(got, x.repeat(2, 1).repeat(3, 2))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(jnp.float16, 1e-3), (jnp.bfloat16, 5e-3), (np.float64, 1e-14), (np.int16, 1e-4)],
)
def test_other_dtypes(dtype, tolerance, x64):
    x, options = (
        random((1, 40, 9, 3), dtype),
        {"size": (3, 14), "method": "bilinear", "antialias": True},
    )
    got = acl.resize(x, **options)
    assert got.dtype == dtype
    assert_close(got, resized(x, **options), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.uint8, 1 / 255)])
def test_shrinking_a_deep_view(everywhere, dtype, tolerance):
    x = random((2, 13, 90, 40), dtype)
    view = acl.sub_tensor(x, (0, 1, 0, 5), (2, 12, 90, 32))
    for got in everywhere(functools.partial(acl.resize, size=(5, 37)), view):
        assert_close(got, resized(x[:, 1:, :, 5:37], (5, 37), method="bilinear"), tolerance)


def test_a_traced_constant_has_a_gradient():
    gradient = jax.grad(lambda c: acl.resize(row([1, 2]), (1, 4), constant_values=c).sum())
    assert jax.jit(gradient)(3.0) == 0.5


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_views_in_and_out(everywhere, method, layout):
    x, parent = random((2, 9, 10, 11)), random((2, 20, 20, 20), seed=1)
    inner = np.asarray(acl.resize(x[:, 1:4, 2:5, 3:6], (17, 8), method, layout=layout))
    want = parent.copy()
    want[(slice(None), *(slice(2, 2 + n) for n in inner.shape[1:]))] = inner

    def through_views(x, parent, backend):
        view = acl.sub_tensor(x, (0, 1, 2, 3), (2, 3, 3, 3))
        out = acl.sub_tensor(parent, (0, 2, 2, 2), inner.shape)
        return acl.resize(view, (17, 8), method, layout=layout, out=out, backend=backend)

    for got in everywhere(through_views, x, parent):
        assert_close(got, want)


@pytest.mark.parametrize("shape", [(0, 4, 4, 3), (2, 4, 4, 0), (3, 2, 4, 4, 1)])
def test_empty_and_leading_axes(shape):
    got = acl.resize(np.ones(shape, np.float32), (2, 8))
    assert_same(got, np.ones((*shape[:-3], 2, 8, shape[-1]), np.float32))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (random((4, 4, 1)), {"method": "lanczos"}, "method must be one of"),
        (random((4, 4, 1)), {"size": (0, 3)}, "size must be at least 1"),
        (random((4, 4, 1)), {"size": 2**40}, "size must be at most"),
        (random((4, 4, 1)), {"size": (1, 2, 3)}, r"\(height, width\)"),
        (random((0, 4, 1)), {}, "positive height and width"),
        (random((4, 4, 1)), {"method": "nearest", "antialias": True}, "antialias is for"),
        (random((4, 4, 1)), {"method": "area", "coordinates": "align_corners"}, "cannot be"),
        (random((4, 4, 1)), {"constant_values": [1, 2]}, "one number"),
        (random((4, 4, 1), np.uint8), {"constant_values": 300}, "does not fit"),
        (random((4, 4, 1), bool), {}, "floats or integers"),
    ],
)
def test_bad_arguments(x, options, message):
    with pytest.raises(acl.ValidationError, match=f"^resize: .*{message}"):
        acl.resize(x, **{"size": 3} | options)


@pytest.mark.peers
@pytest.mark.parametrize("size", [(7, 50), (31, 9), (1, 23)])
@pytest.mark.parametrize(
    ("method", "corners", "antialias"),
    [("area", None, False)]
    + [(m, c, a) for m in ("bilinear", "bicubic") for c in (False, True) for a in (False, True)],
)
def test_matches_pytorch(method, corners, antialias, size):
    import torch

    x, coordinates = random((2, 3, 20, 23)), "align_corners" if corners else "half_pixel"
    want = torch.nn.functional.interpolate(
        torch.from_numpy(x), size, mode=method, align_corners=corners, antialias=antialias
    )
    got = acl.resize(x, size, method, coordinates=coordinates, antialias=antialias, layout="NCHW")
    assert_close(got, want.numpy())


class TestContract(Contract):
    examples = tuple(
        Example(
            method,
            functools.partial(acl.resize, size=(7, 3), method=method),
            (random((8, 4, 5, 3)),),
            functools.partial(
                filtered, rows=matrix(4, 7, method), columns=matrix(5, 3, method), xp=jnp
            ),
        )
        for method in ("nearest", "bilinear")
    )
