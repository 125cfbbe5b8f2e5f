import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import acl_jax as acl
from tests.conftest import GPU, four_devices, require
from tests.support import (
    LAYOUTS,
    assert_close,
    assert_same,
    custom_calls,
    layouts,
    random,
    random_rois,
    run_on_each,
    seeds,
    to_layout,
    vectors,
)
from tests.support.contract import Contract, Example

G = np.arange(36, dtype=np.float32).reshape(1, 6, 6, 1)
F = np.float32
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def _axis_weights(first, last, bins, length, scale, samples, aligned):
    """`[bins, length]`, from every sample in turn. Positions are float32, as torchvision's are."""
    start, end = (F(corner) * F(scale) - F(aligned / 2) for corner in (first, last))
    step = (end - start if aligned else max(end - start, F(1))) / F(bins)
    count = samples or max(int(np.ceil(step)), 0)
    weights = np.zeros((bins, length))
    for i, row in enumerate(weights):
        at = start + F(i) * step + (np.arange(count).astype(F) + F(0.5)) * step / F(max(count, 1))
        at = np.clip(at[(at >= -1) & (at <= length)], 0, length - 1).astype(float)
        low = at.astype(int)
        row += np.bincount(low, 1 - (at - low), length)
        row += np.bincount(np.minimum(low + 1, length - 1), at - low, length)
    return weights / max(count, 1)


def reference(x, rois, size, scale=1.0, samples=0, aligned=False):
    """The result for an NHWC image, and the function that pulls a cotangent back."""
    weights = [
        (
            int(image),
            _axis_weights(y1, y2, size[0], x.shape[1], scale, samples, aligned),
            _axis_weights(x1, x2, size[1], x.shape[2], scale, samples, aligned),
        )
        for image, x1, y1, x2, y2 in rois
    ]

    def pull_back(cotangent):
        gradient = np.zeros(x.shape)
        for (n, rows, columns), change in zip(weights, cotangent, strict=True):
            gradient[n] += np.einsum("ph,pqc,qw->hwc", rows, change, columns, optimize=True)
        return gradient

    pooled = [np.einsum("ph,hwc,qw->pqc", r, x[n], c, optimize=True) for n, r, c in weights]
    return np.stack(pooled), pull_back


def with_gradient(function, x, cotangent):
    def both(x, cotangent):
        out, pull_back = jax.vjp(function, x)
        return out, pull_back(cotangent)[0]

    return jax.jit(both)(x, cotangent)


def check(backends, x, rois, size, scale=1.0, samples=0, aligned=False, layout="NHWC"):
    want, pull_back = reference(x, rois, size, scale, samples, aligned)
    cotangent = random(want.shape)
    wants = to_layout(want, layout), to_layout(pull_back(cotangent), layout)

    def both(x, cotangent, backend):
        options = {"sampling_ratio": samples, "aligned": aligned, "layout": layout}
        op = functools.partial(acl.roi_align, backend=backend, **options)
        return with_gradient(lambda x: op(x, rois, size, scale), x, cotangent)

    for got in run_on_each(backends, both, to_layout(x, layout), to_layout(cotangent, layout)):
        assert_close(got, wants)


@vectors.cases("roi_align")
def test_acl_vectors(case, everywhere):
    size, scale, samples = map(case.params.get, ("pooled_size", "spatial_scale", "sampling_ratio"))
    op = functools.partial(
        acl.roi_align,
        output_size=size,
        spatial_scale=scale,
        sampling_ratio=samples,
        layout=case.layout,
        out_quantization=case.quantization("output"),
    )
    for got in everywhere(op, case.tensor("input"), case.tensor("rois")):
        if "negative coordinates" in case.entry["note"]:  # ACL moves such bins
            x = np.moveaxis(case.array("input"), case.layout.index("C"), -1)
            want, _ = reference(x, case.array("rois"), size, scale, samples)
            assert_close(got, to_layout(want, case.layout))
        else:
            case.check(got)


@vectors.verdicts("roi_align")
def test_acl_verdicts(verdict):
    status = acl.validate(
        acl.roi_align,
        verdict.info("input"),
        verdict.info("rois"),
        verdict.params["pooled_size"],
        verdict.params["spatial_scale"],
        layout=verdict.layout,
        out_quantization=verdict.info("output").quantization,
    )
    verdict.check(status)


configurations = {
    "shape": st.tuples(
        st.integers(1, 3),
        st.integers(1, 20),
        st.integers(1, 40),
        st.sampled_from([19, 3, 1, 8, 72, 247]),
    ),
    "size": st.tuples(st.integers(1, 7), st.integers(1, 12)),
    "scale": st.sampled_from([1.0, 0.5, 0.3]),
    "samples": st.sampled_from([0, 1, 2, 5]),
    "aligned": st.booleans(),
    "layout": layouts,
    "seed": seeds,
}


@given(**configurations)
def test_equals_every_sample_taken_in_turn(
    natives, shape, size, scale, samples, aligned, layout, seed
):
    x, rois = random(shape, seed=seed), random_rois(20, shape, scale, seed)
    check(natives, x, rois, size, scale, samples, aligned, layout)


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "aligned", "layout"), [(0, False, "NCHW"), (3, True, "NHWC")])
def test_so_does_the_definition(samples, aligned, layout):
    x = random((2, 30, 40, 70))  # enough to take the regions in several batches
    check(["xla"], x, random_rois(50, x.shape, 0.3, 0), (7, 5), 0.3, samples, aligned, layout)


def torchvision_with_gradient(x, rois, size, scale, samples, aligned):
    import torch
    import torchvision

    image = torch.tensor(to_layout(x, "NCHW"), requires_grad=True)
    pooled = torchvision.ops.roi_align(image, torch.tensor(rois), size, scale, samples, aligned)
    cotangent = random(pooled.shape)
    pooled.backward(torch.tensor(cotangent))
    return [np.moveaxis(a, 1, -1) for a in (pooled.detach().numpy(), image.grad.numpy(), cotangent)]


@pytest.mark.peers
@settings(max_examples=6)
@given(**configurations)
def test_equals_torchvision_forward_and_backward(
    family, shape, size, scale, samples, aligned, layout, seed
):
    x, rois = random(shape, seed=seed), random_rois(20, shape, scale, seed)
    rois[0, 1:] = -300, -5, 200, 400
    *want, cotangent = torchvision_with_gradient(x, rois, size, scale, samples, aligned)
    options = {"sampling_ratio": samples, "aligned": aligned, "layout": layout, "backend": family}
    got = with_gradient(
        lambda x: acl.roi_align(x, rois, size, scale, **options),
        to_layout(x, layout),
        to_layout(cotangent, layout),
    )
    assert_close(list(got), [to_layout(array, layout) for array in want], 1e-4)


@pytest.mark.parametrize(
    ("roi", "aligned", "want"),
    [
        ((0, 3, 3, 1, 1), False, [[22.75, 23.25], [25.75, 26.25]]),
        ((0, 1, 1, 3, 3), True, [[7, 8], [13, 14]]),
        ((0, 1, 1, 3, 3), False, [[10.5, 11.5], [16.5, 17.5]]),
        ((0, -2, 5, 2, 9), False, [[30, 31], [0, 0]]),  # exactly one pixel outside still counts
    ],
)
def test_known_bins(backend, roi, aligned, want):
    got = acl.roi_align(G, [roi], 2, sampling_ratio=1, aligned=aligned, backend=backend)
    assert got[0, ..., 0].tolist() == want


@pytest.mark.slow
@pytest.mark.parametrize("bins", [7, 12])
def test_sample_counts_and_edges_follow_float32_for_every_extent(natives, bins):
    rois = F([[0, left, 0, left + width, 1] for width in range(1, 120) for left in (0, -3, -20)])
    check([*natives, "xla"], random((1, 1, 40, 1)), rois, (1, bins))


@pytest.mark.slow
def test_huge_boxes_and_sample_counts_take_bounded_time(family):
    x = random((1, 9, 11, 3))
    for roi in (0, -3e5, -2e5, 5e5, 4e5), (0, 2, -1.2e7, 7, 1.1e6):
        check([family], x, F([roi]), (1, 2))
    rois = F([[0, -2.5, 1.2, 8.1, 12], [0, 7, 6, 1, 2]])
    check([family], x, rois, (2, 3), samples=100_000, aligned=True)
    most = acl.roi_align(x, rois, (2, 3), sampling_ratio=2**30, aligned=True, backend=family)
    assert_close(most, reference(x, rois, (2, 3), samples=100_000, aligned=True)[0], 1e-3)
    widest = np.tile(F([0, -(2**24), -(2**24), 2**24, 2**24]), (1000, 1))
    assert 0 < acl.roi_align(G + 1, widest, 1, backend=family).min() < 1e-9


@both_layouts
@pytest.mark.parametrize(
    ("shape", "count", "size"),
    [
        ((1, 150, 160, 100), 20, (7, 7)),  # several blocks of channels, and several bands
        ((2, 40, 50, 23), 1, (2, 2)),  # too little is read to repay a transposition
        ((1, 9, 9, 20), 40, (19, 30)),  # more bins than a tile holds
        ((1, 30, 30, 20), 1, (50, 9)),  # one region shared among threads
    ],
)
def test_every_way_of_cutting_up_the_work(isas, layout, shape, count, size):
    check(isas, random(shape), random_rois(count, shape, 1.0, 1), size, layout=layout)


def test_gradients_of_several_pixels_at_once_do_not_mix(gpu, choosing):
    choosing(tile="2")
    x = random((2, 7, 9, 4))
    check([gpu], x, random_rois(70, x.shape, 1.0, 0), (19, 5))  # many bins read each pixel
    _, gradient = with_gradient(
        lambda x: acl.roi_align(x, [[0, 1, 1, 3, 3]], 1, aligned=True, backend=gpu),
        x,
        np.full((1, 1, 1, 4), np.nan, F),
    )
    assert np.argwhere(gradient[..., 0]).tolist() == [[0, y, x] for y in (1, 2) for x in (1, 2)]


@both_layouts
@pytest.mark.parametrize("shape", [(2, 4, 900, 3), (2, 9, 8, 20), (2, 9, 8, 1)])
def test_reads_a_view(native, layout, shape):
    parent = random(np.add(shape, (1, 1, 2, 1)))
    x, rois = parent[1:, 1:, 2:, 1:], random_rois(12, shape, 1.0, 3)
    coords = (1, 1, 2, 1) if layout == "NHWC" else (1, 1, 1, 2)
    view = acl.sub_tensor(to_layout(parent, layout), coords, to_layout(x, layout).shape)
    got = acl.roi_align(view, rois, 2, layout=layout, backend=native)
    assert_close(got, to_layout(reference(x, rois, (2, 2))[0], layout))


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        *[(name, np.float16, 1e-3) for name in ("cpu", GPU)],
        *[(name, jnp.bfloat16, 1e-2) for name in ("cpu", GPU, "xla")],
        ("auto", np.float64, 1e-6),
    ],
)
def test_other_floats(name, dtype, tolerance, x64):
    x = random((2, 9, 11, 8), dtype)
    rois = random_rois(6, x.shape, 1.0, 0)
    want, pull_back = reference(x.astype(float), rois, (2, 3))
    ones = np.ones(want.shape, dtype)
    got = with_gradient(lambda x: acl.roi_align(x, rois, (2, 3), backend=require(name)), x, ones)
    assert got[0].dtype == got[1].dtype == dtype
    assert_close(got, (want, pull_back(ones.astype(float))), tolerance)


@both_layouts
def test_unusable_rows_are_zero_and_leave_the_others_alone(backend, layout):
    x, good = np.tile(G + 1, 17), [0, 0, 0, 4, 4]
    bad = [[index, 0, 0, 4, 4] for index in (1, -1, -0.5, 1e9, np.nan)]
    bad += [[0, 1, np.nan, 3, 3], [0, 0, 0, np.inf, 2], [0, 0, 0, 1e30, 2], [0, -1e30, 0, 2, 2]]
    cotangent = np.full((10, 2, 2, 17), np.nan, F)
    cotangent[0] = 1
    got, gradient = with_gradient(
        lambda x: acl.roi_align(x, F([good, *bad]), 2, layout=layout, backend=backend),
        to_layout(x, layout),
        to_layout(cotangent, layout),
    )
    want, pull_back = reference(x, [good], (2, 2))
    assert_close(got[:1], to_layout(want, layout))
    assert not got[1:].any()
    assert_close(gradient, to_layout(pull_back(cotangent[:1]), layout))


def test_a_nan_reaches_only_the_bins_that_read_it(backend):
    x = G.copy()
    x[0, 0, 0], x[0, 4, 4] = np.nan, np.inf
    got = acl.roi_align(x, [[0, 0, 0, 4, 4]], 2, backend=backend)
    assert_same(got[0, ..., 0], F([[np.nan, 9], [19, np.inf]]))


def test_no_regions_and_no_pixels(family):
    def pooled(x):
        return acl.roi_align(x, np.zeros((0, 5)), 2, backend=family)

    assert pooled(G).shape == (0, 2, 2, 1)
    assert not jax.grad(lambda x: pooled(x).sum())(G).any()
    assert custom_calls(pooled, G) == []
    got = acl.roi_align(G[:, :0], [[0, 0, 0, 4, 4]], 2, backend=family)
    assert_same(got, np.zeros((1, 2, 2, 1), F))


def test_the_gradient_has_the_same_bits_on_every_run(native):
    x = random((1, 20, 20, 70))
    rois, cotangent = random_rois(300, x.shape, 1.0, 0), random((300, 3, 3, 70))
    gradient = jax.jit(
        jax.grad(lambda x: jnp.vdot(acl.roi_align(x, rois, 3, backend=native), cotangent))
    )
    assert len({np.asarray(gradient(x)).tobytes() for _ in range(10)}) == 1


@settings(max_examples=5)
@given(dtype=st.sampled_from([np.int8, np.uint8]), per_channel=st.booleans(), **configurations)
def test_quantized_is_rounded_and_the_same_everywhere(
    everywhere, dtype, per_channel, shape, size, scale, samples, aligned, layout, seed
):
    values, rois = random(shape, dtype, seed), random_rois(20, shape, scale, seed)
    steps = np.linspace(0.1, 0.3, shape[-1]) if per_channel else 0.2
    source = acl.QuantizationInfo(steps, 100, dtype, layout.index("C") if per_channel else None)
    target = acl.QuantizationInfo(0.17, 9, dtype)
    x = acl.QTensor(to_layout(values, layout), source)
    options = {"sampling_ratio": samples, "aligned": aligned, "layout": layout}
    pool = functools.partial(acl.roi_align, output_size=size, spatial_scale=scale, **options)
    first, *others = everywhere(functools.partial(pool, out_quantization=target), x, rois)
    real, _ = reference((values - 100.0) * steps, rois, size, scale, samples, aligned)
    want = np.clip(real / 0.17 + 9, np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert first.quantization == target
    assert np.abs(np.asarray(first.values) - to_layout(want, layout)).max() < 0.56
    for other in others:
        assert_same(other.values, first.values)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("samples", [0, 7])
def test_quantized_weights_round_alike_everywhere(everywhere, samples):
    """Fine steps and many boxes show a change in the last bit of a weight."""
    values = random((1, 3, 60, 16), np.int8)
    x, rois = (
        acl.QTensor(values, acl.QuantizationInfo(1.0)),
        random_rois(3000, values.shape, 0.3, 0),
    )
    options = {"sampling_ratio": samples, "out_quantization": acl.QuantizationInfo(0.1)}
    pool = functools.partial(acl.roi_align, output_size=(1, 7), spatial_scale=0.3, **options)
    first, *others = everywhere(pool, x, rois)
    for other in others:
        assert_same(other.values, first.values)


@pytest.mark.parametrize(("source", "target"), [(np.uint16, np.uint16), (np.uint8, np.int16)])
def test_sixteen_bit_quantization(source, target):
    values = random((1, 6, 6, 3), source)
    values[..., 0] = np.iinfo(source).max
    x, rois = acl.QTensor(values, acl.QuantizationInfo(1.0, 0, source)), [[0, 0.3, 1, 5, 4.6]]
    got = acl.roi_align(x, rois, 2, out_quantization=acl.QuantizationInfo(1.0, 0, target))
    assert got.dtype == target
    assert np.abs(np.asarray(got.values) - reference(values, rois, (2, 2))[0]).max() < 3


def test_real_zero_is_the_zero_point_on_any_number_of_devices(family):
    mesh = four_devices(family)
    values = np.full((4, 2, 2, 1), 9, np.uint8)
    for stored in values, jax.device_put(values, NamedSharding(mesh, PartitionSpec("batch"))):
        q = acl.QTensor(stored, acl.QuantizationInfo(0.5, 100, np.uint8))
        got = acl.roi_align(q, [[2, -1, 0, 7, 2], [7, 0, 0, 1, 1]], (1, 2), backend=family)
        assert np.asarray(got.values).reshape(2, 2).tolist() == [[32, 100], [100, 100]]


SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)


def _pyramid(dtype=F):
    """Four levels of two 640x768 images, and boxes of all sizes, some on the levels' limits."""
    levels = [random((2, int(640 * s), int(768 * s), 5), dtype, i) for i, s in enumerate(SCALES)]
    sides = np.array([8, 111, 112, 113, 223, 224, 300, 447, 448, 600, 0, 50])
    near = np.random.default_rng(0).integers(0, 100, (len(sides), 2))
    rois = np.column_stack([np.arange(len(sides)) >= 6, near, near + sides[:, None]]).astype(F)
    return levels, rois, [0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 0, 0]


@both_layouts
def test_multiscale_takes_each_box_from_its_level(native, layout):
    levels, rois, chosen = _pyramid()
    cotangent = random((len(rois), 3, 3, 5))
    want, gradients = np.zeros(cotangent.shape), []
    for i, (x, scale) in enumerate(zip(levels, SCALES, strict=True)):
        mine = np.equal(chosen, i)
        want[mine], pull_back = reference(x, rois[mine], (3, 3), scale, 2)
        gradients.append(to_layout(pull_back(cotangent[mine]), layout))
    options = {"sampling_ratio": 2, "layout": layout, "backend": native}
    got = with_gradient(
        lambda xs: acl.multiscale_roi_align(xs, rois, 3, SCALES, **options),
        [to_layout(x, layout) for x in levels],
        to_layout(cotangent, layout),
    )
    assert_close(got, (to_layout(want, layout), gradients))


@pytest.mark.peers
@pytest.mark.parametrize("canonical", [{}, {"canonical_scale": 100, "canonical_level": 3}])
def test_multiscale_equals_torchvision(canonical):
    import torch
    import torchvision

    levels, rois, _ = _pyramid()
    named = {str(i): torch.tensor(to_layout(x, "NCHW")) for i, x in enumerate(levels)}
    pool = torchvision.ops.MultiScaleRoIAlign(list(named), 7, 2, **canonical)
    want = pool(named, list(torch.tensor(rois[:, 1:]).chunk(2)), [(640, 768)] * 2).numpy()
    nchw = [x.numpy() for x in named.values()]
    options = {"sampling_ratio": 2, "layout": "NCHW", **canonical}
    assert_close(acl.multiscale_roi_align(nchw, rois, 7, SCALES, **options), want)


@pytest.mark.slow
def test_multiscale_levels_may_be_views_and_differ_in_quantization(family):
    values, rois, chosen = _pyramid(np.int8)
    levels = [acl.QTensor(x, acl.QuantizationInfo(1 / (i + 1), i)) for i, x in enumerate(values)]
    views = [acl.sub_tensor(x, (0, 1, 2, 1), np.subtract(x.shape, (0, 1, 2, 1))) for x in levels]
    nchw = [acl.QTensor(to_layout(x.read().values, "NCHW"), x.info.quantization) for x in views]
    options = {"sampling_ratio": 1, "out_quantization": levels[0].quantization}
    each = [
        acl.roi_align(x, rois, 14, s, **options).values for x, s in zip(views, SCALES, strict=True)
    ]
    want = np.stack(each)[chosen, np.arange(len(rois))]
    run = functools.partial(acl.multiscale_roi_align, sampling_ratio=1, backend=family)
    assert_same(run(views, rois, 14, SCALES).values, want)
    assert_same(run(nchw, rois, 14, SCALES, layout="NCHW").values, to_layout(want, "NCHW"))


def test_refusals():
    rois = np.zeros((2, 5))
    for arguments, options, message in [
        ((G, np.zeros((2, 4)), 2), {}, r"roi_align: rois must have shape \[K,5\].*\(2, 4\)"),
        ((G[0], rois, 2), {}, "x must have rank 4"),
        ((G.astype(np.uint8), rois, 2), {}, "x must be floats, or a QTensor"),
        ((G, rois, 0), {}, "output_size must be at least 1"),
        ((G, rois, 2), {"sampling_ratio": -2}, "sampling_ratio must be at least -1"),
        ((G, rois, 2), {"sampling_ratio": 2**31}, "sampling_ratio must be at most"),
        ((G, rois, 2), {"aligned": "no"}, "aligned must be True or False"),
    ]:
        with pytest.raises(acl.ValidationError, match=message):
            acl.roi_align(*arguments, **options)
    for levels, scales, message in [
        (G, [1], "levels must be a list of 1 to 8 images"),
        ([G, G], [1], "one scale for each of the 2 levels"),
        ([G, G], [0.5, 1], "spatial_scales must fall"),
        ([G, np.tile(G, 2)], [1, 0.5], "levels must agree in images, channels and dtype"),
    ]:
        with pytest.raises(acl.ValidationError, match=message):
            acl.multiscale_roi_align(levels, rois, 2, scales)


def _two_by_two(x, rois, scale=1):
    """Aligned boxes of 2x2 whole pixels, pooled to one bin."""

    def one(roi):
        left, top = (roi[1:3] * scale).astype(int)
        box = jax.lax.dynamic_slice(x, (roi[0].astype(int), top, left, 0), (1, 2, 2, x.shape[-1]))
        return jnp.where(roi[0] < len(x), box.mean((1, 2), keepdims=True)[0], 0)

    return jax.vmap(one)(rois)


def _on_two_levels(fine, coarse, rois):
    is_fine = (rois[:, 3] - rois[:, 1] == 2)[:, None, None, None]
    return jnp.where(is_fine, _two_by_two(fine, rois), _two_by_two(coarse, rois, 0.5))


class TestContract(Contract):
    examples = (
        Example(
            "roi_align",
            lambda x, rois, backend: acl.roi_align(x, rois, 1, aligned=True, backend=backend),
            (random((8, 8, 7, 5)), F([[1, 0, 3, 2, 5], [6, 2, 1, 4, 3], [1, 1, 4, 3, 6]])),
            _two_by_two,
        ),
    )


class TestMultiscaleContract(Contract):
    backends = ("cpu",)
    examples = (
        Example(
            "multiscale",
            lambda fine, coarse, rois, backend: acl.multiscale_roi_align(
                [fine, coarse],
                rois,
                1,
                [1, 0.5],
                aligned=True,
                canonical_scale=4,
                canonical_level=1,
                backend=backend,
            ),
            (
                random((8, 8, 6, 5)),
                random((8, 4, 3, 5), seed=1),
                F([[1, 0, 3, 2, 5], [6, 2, 4, 6, 8], [1, 0, 2, 4, 6]]),
            ),
            _on_two_levels,
            differentiable=(0, 1),
            batched=(0, 1),
        ),
    )
