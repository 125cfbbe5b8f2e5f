import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import acl_jax as acl
from tests.conftest import four_devices
from tests.support import (
    LAYOUTS,
    assert_close,
    assert_same,
    custom_calls,
    layouts,
    random,
    random_rois,
    seeds,
    to_layout,
    vectors,
)
from tests.support.contract import Contract, Example

G = np.arange(36, dtype=np.float32).reshape(1, 6, 6, 1)
F = np.float32


@vectors.cases("roi_pooling")
def test_acl_vectors(case, everywhere):
    op = functools.partial(
        acl.roi_pool,
        rois=case.array("rois"),
        output_size=case.params["pooled_size"],
        spatial_scale=case.params["spatial_scale"],
        layout=case.layout,
        out_quantization=case.quantization("output"),
    )
    for got in everywhere(op, case.tensor("input")):
        case.check(got)


@vectors.verdicts("roi_pooling")
def test_acl_verdicts(verdict):
    status = acl.validate(
        acl.roi_pool,
        verdict.info("input"),
        verdict.info("rois"),
        verdict.params["pooled_size"],
        verdict.params["spatial_scale"],
        layout=verdict.layout,
        out_quantization=verdict.info("output").quantization,
    )
    verdict.check(status)


def _acl_bins(first, last, bins, length, scale):
    def rounded(value):
        return int(np.sign(value) * np.floor(abs(float(value)) + 0.5))

    start, extent = rounded(first * F(scale)), max(rounded((last - first) * F(scale)), 1)
    edges = [np.clip(start + int(F(p) / F(bins) * F(extent)), 0, length) for p in range(bins + 1)]
    return list(map(slice, edges, edges[1:]))


def acl_roi_pool(x, rois, size, scale):
    out = np.zeros((len(rois), *size, x.shape[-1]), x.dtype)
    for k, (image, x1, y1, x2, y2) in enumerate(rois):
        for i, rows in enumerate(_acl_bins(y1, y2, size[0], x.shape[1], scale)):
            for j, columns in enumerate(_acl_bins(x1, x2, size[1], x.shape[2], scale)):
                if (pixels := x[int(image), rows, columns]).size:
                    out[k, i, j] = pixels.max((0, 1))
    return out


features = st.tuples(
    st.integers(1, 3),
    st.integers(1, 20),
    st.integers(1, 40),
    st.sampled_from([1, 3, 5, 16, 19, 70]),
)
sizes = st.tuples(st.integers(1, 7), st.integers(1, 12))
scales = st.sampled_from([1.0, 0.5, 0.3])


@given(
    shape=features,
    size=sizes,
    scale=scales,
    layout=layouts,
    dtype=st.sampled_from([F, np.uint8]),
    seed=seeds,
)
def test_equals_acls_formula(everywhere, shape, size, scale, layout, dtype, seed):
    x, rois = random(shape, dtype, seed), random_rois(9, shape, scale, seed)
    op = functools.partial(acl.roi_pool, output_size=size, spatial_scale=scale, layout=layout)
    want = to_layout(acl_roi_pool(x, rois, size, scale), layout)
    for got in everywhere(op, to_layout(x, layout), rois):
        assert_same(got, want)


@pytest.mark.peers
@given(shape=features, size=sizes, scale=scales, layout=layouts, seed=seeds)
def test_equals_torchvision_forward_and_backward(backend, shape, size, scale, layout, seed):
    import torch
    import torchvision

    x, rois = (
        np.round(2 * random(shape, seed=seed)),
        random_rois(9, shape, scale, seed),
    )  # with ties
    theirs = torch.tensor(to_layout(x, "NCHW"), requires_grad=True)
    want = torchvision.ops.roi_pool(theirs, torch.tensor(rois), size, scale)
    cotangent = random(want.shape, seed=seed)
    want.backward(torch.tensor(cotangent))

    def ours(nchw):
        image = nchw if layout == "NCHW" else jnp.moveaxis(nchw, 1, -1)
        out = acl.roi_pool(
            image, rois, size, scale, convention="torchvision", layout=layout, backend=backend
        )
        return out if layout == "NCHW" else jnp.moveaxis(out, -1, 1)

    got, pull_back = jax.vjp(ours, to_layout(x, "NCHW"))
    assert_same(got, want.detach().numpy())
    assert_close(pull_back(cotangent)[0], theirs.grad.numpy())


@pytest.mark.parametrize(("tile", "layout", "dtype"), [("1", "NHWC", np.float16), ("2", "NCHW", F)])
def test_the_gpu_gradient_goes_to_each_first_maximum(gpu, choosing, tile, layout, dtype):
    choosing(tile=tile)
    x = np.round(2 * random((2, 7, 9, 8))).astype(dtype)  # with ties
    rois, cotangent = random_rois(70, x.shape, 1.0, 0), np.round(4 * random((70, 2, 3, 8)))
    order = np.arange(x.size, 0, -1).reshape(x.shape)
    keys = acl_roi_pool((x.astype(int) + 99) * 2000 + order, rois, (2, 3), 1.0)
    want = np.bincount(x.size - keys[keys > 0] % 2000, cotangent[keys > 0], x.size)
    _, pull_back = jax.vjp(
        lambda x: acl.roi_pool(x, rois, (2, 3), layout=layout, backend=gpu), to_layout(x, layout)
    )
    (got,) = pull_back(to_layout(cotangent.astype(dtype), layout))
    assert_same(got, to_layout(want.reshape(x.shape).astype(dtype), layout))


@pytest.mark.optimized
def test_planes_that_many_bins_read_are_interleaved_first(gpu):
    x = random((2, 5, 6, 7))
    rois = random_rois(40, (2, 6, 7, 5), 1.0, 0)
    got, want = (acl.roi_pool(x, rois, 4, layout="NCHW", backend=name) for name in (gpu, "xla"))
    np.testing.assert_array_equal(got, want)


@pytest.mark.optimized
@pytest.mark.parametrize("bins", [7, 12, 14])
def test_bin_edges_follow_float32_for_every_extent(everywhere, bins):
    extents = np.arange(1, 400, dtype=F)
    x = np.arange(402, dtype=F).reshape(1, 1, -1, 1)
    rois = np.zeros((len(extents), 5), F)
    rois[:, 3] = extents
    op = functools.partial(acl.roi_pool, output_size=(1, bins))
    want = acl_roi_pool(x, rois, (1, bins), 1)
    for got in everywhere(op, x, rois):
        assert_same(got, want)
    ends = np.ceil(np.arange(1, bins + 1, dtype=F) * ((extents + 1) / F(bins))[:, None])
    for got in everywhere(functools.partial(op, convention="torchvision"), x, rois):
        assert_same(np.asarray(got)[:, 0, :, 0], ends - 1)


@pytest.mark.parametrize(
    "dtype", [np.int8, np.uint16, np.int32, np.uint64, np.float16, jnp.bfloat16, np.float64]
)
def test_other_dtypes(family, dtype, x64):
    each_method = itertools.product(LAYOUTS, (1, 37))
    for layout, channels in each_method if family == "cpu" else [("NHWC", 24)]:
        x = random((2, 9, 11, channels), dtype)
        rois = random_rois(6, x.shape, 1.0, 0)
        got = acl.roi_pool(to_layout(x, layout), rois, (2, 3), layout=layout, backend=family)
        assert_same(got, to_layout(acl_roi_pool(x, rois, (2, 3), 1.0), layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 3, 5000, 3), (2, 9, 8, 20)])
def test_reads_a_view(native, layout, shape):
    parent = random(np.add(shape, (1, 1, 2, 1)))
    x, rois = parent[1:, 1:, 2:, 1:], random_rois(12, shape, 1.0, 3)
    coords = (1, 1, 2, 1) if layout == "NHWC" else (1, 1, 1, 2)
    view = acl.sub_tensor(to_layout(parent, layout), coords, to_layout(x, layout).shape)
    got = acl.roi_pool(view, rois, 2, layout=layout, backend=native)
    assert_same(got, to_layout(acl_roi_pool(x, rois, (2, 2), 1.0), layout))


@pytest.mark.parametrize(
    ("x", "roi", "scale", "convention", "want"),
    [
        (
            np.concatenate([G, G + 100]),
            (1, 1, 1, 5, 5),
            0.5,
            "torchvision",
            [[114, 115], [120, 121]],
        ),
        (np.concatenate([G, G + 100]), (1, 1, 1, 5, 5), 0.5, "acl", [[107, 108], [113, 114]]),
        (G, (0, 0, 0, 4, 4), 1, "torchvision", [[14, 16], [26, 28]]),
        (G, (0, 0, 0, 4, 4), 1, "acl", [[7, 9], [19, 21]]),
        (G + 1, (0, -4, -4, 1, 1), 1, "torchvision", [[0, 0], [0, 8]]),
        (G, (0, 4, 3, 1, 1), 1, "torchvision", [[22, 22], [22, 22]]),
    ],
)
def test_known_bins(backend, x, roi, scale, convention, want):
    assert (
        acl.roi_pool(x, [roi], 2, scale, convention=convention, backend=backend)[0, ..., 0].tolist()
        == want
    )


@pytest.mark.parametrize(("convention", "layout"), [("acl", "NHWC"), ("torchvision", "NCHW")])
def test_unusable_rows_are_zero_and_leave_the_others_alone(backend, convention, layout):
    x = to_layout(np.tile(G + 1, 17), layout)
    good = [0, 0, 0, 4, 4]
    bad = [[index, 0, 0, 4, 4] for index in (1, -1, -0.5, 1e9, np.nan)]
    bad += [[0, 1, np.nan, 3, 3], [0, 0, 0, np.inf, 2], [0, 0, 0, 1e30, 2], [0, -1e30, 0, 2, 2]]

    @jax.jit
    def run(rois):
        out, pull_back = jax.vjp(
            lambda x: acl.roi_pool(
                x, rois, 2, convention=convention, layout=layout, backend=backend
            ),
            x,
        )
        return out, pull_back(jnp.ones_like(out))[0]

    (got, gradient), (want, want_gradient) = run(F([good, *bad])), run(F([good]))
    assert_same(got[:1], want)
    assert not got[1:].any()
    assert_same(gradient, want_gradient)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [F, np.float16])
def test_nan_and_infinity_survive(backend, layout, dtype):
    row = np.array([np.nan, 1, 2, -np.nan, -np.inf, -np.inf, 3, np.inf], dtype)
    for channels in 1, 67:
        x = to_layout(np.tile(row.reshape(1, 1, 8, 1), channels), layout)
        want = np.tile(
            np.array([np.nan, np.nan, -np.inf, np.inf], dtype).reshape(1, 1, 4, 1), channels
        )
        assert_same(
            acl.roi_pool(x, [[0, 0, 0, 8, 1]], (1, 4), layout=layout, backend=backend),
            to_layout(want, layout),
        )


def test_no_regions(family):
    def pooled(x):
        return acl.roi_pool(x, np.zeros((0, 5)), 2, backend=family)

    assert pooled(G).shape == (0, 2, 2, 1)
    assert not jax.grad(lambda x: pooled(x).sum())(G).any()
    assert custom_calls(pooled, G) == []


def test_an_empty_bin_is_the_zero_point_on_any_number_of_devices(family):
    mesh = four_devices(family)
    values = np.full((4, 2, 2, 1), 9, np.uint8)
    for stored in values, jax.device_put(values, NamedSharding(mesh, PartitionSpec("batch"))):
        q = acl.QTensor(stored, acl.QuantizationInfo(0.5, 100, np.uint8))
        got = acl.roi_pool(q, [[2, 0, 0, 4, 2], [7, 0, 0, 1, 1]], (1, 2), backend=family)
        assert np.asarray(got.values).reshape(2, 2).tolist() == [[9, 100], [100, 100]]


def test_refusals():
    with pytest.raises(
        acl.ValidationError, match=r"roi_pool: rois must have shape \[K,5\].*\(2, 4\)"
    ):
        acl.roi_pool(G, np.zeros((2, 4)), 2)
    for options, message in [
        ({"spatial_scale": 0}, "spatial_scale must be positive"),
        ({"convention": "caffe"}, "convention must be one of acl, torchvision"),
        ({"out_quantization": acl.QuantizationInfo(1.0)}, "x is a plain array"),
    ]:
        with pytest.raises(acl.ValidationError, match=message):
            acl.roi_pool(G, np.zeros((2, 5)), 2, **options)


def _four_by_four(x, rois):
    """Boxes of 4x4 whole pixels pooled to 2x2."""

    def one(roi):
        image, left, top = roi[:3].astype(int)
        box = jax.lax.dynamic_slice(x, (image, top, left, 0), (1, 4, 4, x.shape[-1]))
        return jnp.where(image < len(x), box.reshape(2, 2, 2, 2, -1).max((1, 3)), 0)

    return jax.vmap(one)(rois)


class TestContract(Contract):
    examples = (
        Example(
            "roi_pool",
            lambda x, rois, backend: acl.roi_pool(x, rois, 2, backend=backend),
            (
                random((8, 8, 7, 5)),
                F(
                    [
                        [n, x, y, x + 4, y + 4]
                        for n, x, y in [(1, 0, 3), (6, 2, 1), (1, 1, 4), (0, 3, 0)]
                    ]
                ),
            ),
            _four_by_four,
        ),
    )


@pytest.mark.parametrize("channels", [2, 20])
def test_one_nchw_pixel_fills_several_bins(backend, channels):
    x, options = random((1, channels, 1, 1)), {"layout": "NCHW", "convention": "torchvision"}
    got = acl.roi_pool(x, np.zeros((1, 5), F), (2, 3), **options, backend=backend)
    assert_same(got, np.broadcast_to(x, (1, channels, 2, 3)))
