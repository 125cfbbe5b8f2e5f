"""`grid_sample` and `crop_and_resize`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.ndimage import map_coordinates

import acl_jax as acl
from tests.support import LAYOUTS, assert_close, assert_same, random, to_layout
from tests.support.contract import Contract, Example

F = np.float32
ROW = F([10, 20, 40, 80]).reshape(1, 1, 4, 1)
PADDINGS = "zeros", "border", "reflection"


def along_x(*places):
    return F([[x, 0] for x in places])[None, None]


def test_nearest_rounds_ties_to_even(backend):
    got = acl.grid_sample(ROW, along_x(-1, -0.5, 0, 0.5, 1), "nearest", backend=backend)
    assert got.ravel().tolist() == [10, 10, 40, 40, 0]


def test_the_slope_is_zero_on_the_border(backend):
    sample = functools.partial(acl.grid_sample, ROW, padding="border", align_corners=True)
    slopes = jax.grad(lambda grid: sample(grid, backend=backend).sum())(along_x(-1, 0, 1))
    assert slopes[0, 0].tolist() == [[0, 0], [30, 0], [0, 0]]


def test_the_last_sample_of_a_crop_is_inside(backend):
    row = np.arange(1, 9, dtype=F).reshape(1, 1, 8, 1)
    got = acl.crop_and_resize(row, [[0, 0, 0, 1, 1]], (1, 14), constant_values=-1, backend=backend)
    assert_close(got.ravel(), 1 + 7 * np.arange(14) / 13)


def plain_grid_sample(x, grid, mode="constant", aligned=False):
    def one(image, places):
        sides = F(image.shape[:2])[:, None, None]
        unit = (jnp.moveaxis(places[..., ::-1], -1, 0) + 1) / 2
        pixels = unit * (sides - 1) if aligned else unit * sides - 0.5
        return jax.vmap(lambda plane: map_coordinates(plane, pixels, 1, mode), 2, 2)(image)

    return jax.vmap(one)(x, grid)


def with_gradients(function, *args, **options):
    value, pull_back = jax.vjp(functools.partial(function, **options), *args)
    return value, pull_back(random(value.shape, seed=9))


SIDES, CHANNELS = st.sampled_from([1, 2, 5, 9]), st.sampled_from([1, 2, 3, 4, 5, 19])


@given(
    SIDES, SIDES, CHANNELS, st.sampled_from([3, 17, 70]), st.sampled_from(PADDINGS), st.booleans()
)
def test_grid_sample_against_map_coordinates(
    everywhere, height, width, channels, count, padding, aligned
):
    x, grid = random((2, height, width, channels)), 1.3 * random((2, 2, count, 2), seed=1)
    mode = {"zeros": "constant", "border": "nearest"}.get(
        padding, "mirror" if aligned else "reflect"
    )
    if mode == "mirror" and 1 in (height, width):
        return  # JAX divides by zero there
    want = with_gradients(plain_grid_sample, x, grid, mode=mode, aligned=aligned)

    def both_layouts(x, grid, backend):
        sample = functools.partial(
            acl.grid_sample, padding=padding, align_corners=aligned, backend=backend
        )
        planar = lambda x, g: jnp.moveaxis(sample(jnp.moveaxis(x, -1, 1), g, layout="NCHW"), 1, -1)  # noqa: E731
        return [with_gradients(each, x, grid) for each in (sample, planar)]

    for got in everywhere(both_layouts, x, grid):
        assert_close(got, [want, want], 1e-4)


def plain_crops(x, rois, size, is_nearest=False, fill=0):
    """TensorFlow's formulas, in float64."""
    crops = np.full((len(rois), *size, x.shape[-1]), fill, float)
    for crop, (image, x1, y1, x2, y2) in zip(crops, np.float64(rois), strict=True):
        axes = zip(((y1, y2), (x1, x2)), size, x.shape[1:], strict=False)
        ys, xs = (
            (np.linspace(*ends, n) if n > 1 else [np.mean(ends)]) * np.float64(side - 1)[None]
            for ends, n, side in axes
        )
        for i, j in np.ndindex(size):
            if 0 <= ys[i] <= x.shape[1] - 1 and 0 <= xs[j] <= x.shape[2] - 1:
                y, z = np.floor(np.add([ys[i], xs[j]], 0.5)) if is_nearest else (ys[i], xs[j])
                down, across = (
                    np.maximum(1 - abs(np.arange(n) - at), 0)
                    for n, at in zip(x.shape[1:], (y, z), strict=False)
                )
                crop[i, j] = np.einsum("y,x,yxc->c", down, across, x[int(image)])
    return crops


@given(
    SIDES,
    CHANNELS,
    st.tuples(SIDES, st.sampled_from([1, 4, 21])),
    st.booleans(),
    st.sampled_from(LAYOUTS),
    st.sampled_from([F, np.uint8]),
)
def test_crops_against_tensorflows_formulas(
    everywhere, side, channels, size, is_nearest, layout, dtype
):
    x = random((2, side, 7, channels), dtype)
    rois = np.column_stack([[0, 1, 1, 0], 0.5 + 0.4 * random((4, 4), seed=side)])
    options = {"size": size, "constant_values": -3, "layout": layout}
    crop = functools.partial(
        acl.crop_and_resize, method="nearest" if is_nearest else "bilinear", **options
    )
    for got in everywhere(crop, to_layout(x, layout), rois):
        assert got.dtype == F
        assert_close(got, to_layout(plain_crops(x, rois, size, is_nearest, -3), layout), 1e-4)


WILD = F([np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e9])


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("channels", [1, 3, 9])
def test_wild_coordinates_stay_inside_the_buffers(everywhere, padding, channels):
    x, grid = 2 + np.tanh(random((1, 5, 6, channels))), np.stack(np.meshgrid(WILD, WILD), -1)[None]
    sample = functools.partial(with_gradients, acl.grid_sample, padding=padding)
    for value, gradients in everywhere(sample, x, grid):
        assert np.all((value == 0) | ((value >= 1) & (value <= 3)))
        assert not value[0, 0].any()
        assert value.any() == (padding != "zeros")
        assert padding != "reflection" or not value[0, :5].any()  # too far out for a float
        assert all(np.isfinite(each).all() for each in gradients)


def test_a_nan_is_read_only_by_the_samples_beside_it(everywhere):
    x = np.full((1, 4, 6, 3), np.nan, F)
    for got in everywhere(acl.grid_sample, x, along_x(-3, 0, 3)):
        assert_same(got[0, 0, :, 0], F([0, np.nan, 0]))


@pytest.mark.parametrize("fill", [7, np.nan, -np.inf])
@pytest.mark.parametrize("dtype", [F, jnp.bfloat16])
def test_unusable_rois_give_the_fill(everywhere, fill, dtype):
    rois = [[i, 0, 0, 1, 1] for i in (-1, 2, np.nan, 1e9)] + [
        [0, 0, wild, 1, 1] for wild in WILD[:3]
    ]
    crop = functools.partial(acl.crop_and_resize, size=(2, 3), constant_values=fill)
    for got in everywhere(crop, random((2, 5, 6, 3), dtype), F(rois)):
        assert_same(got, np.full((7, 2, 3, 3), fill, dtype))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: acl.grid_sample(ROW, np.zeros((2, 3, 3, 2), F)),
            r"grid must have shape \[1, height",
        ),
        (lambda: acl.grid_sample(ROW, np.zeros((1, 3, 3, 3), F)), "grid must have shape"),
        (lambda: acl.grid_sample(ROW, np.zeros((1, 3, 3, 2), int)), "grid must hold floats"),
        (lambda: acl.grid_sample(ROW, along_x(0), "bicubic"), "method must be one of"),
        (lambda: acl.grid_sample(ROW, along_x(0), padding="wrap"), "padding must be one of"),
        (lambda: acl.crop_and_resize(ROW, np.zeros((2, 4)), 2), "rois must have shape"),
        (lambda: acl.crop_and_resize(ROW, np.zeros((2, 5)), 0), "size must be at least 1"),
        (lambda: acl.crop_and_resize(ROW[0], np.zeros((2, 5)), 2), "x must have rank 4"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(acl.ValidationError, match=message):
        call()


@pytest.mark.peers
@pytest.mark.parametrize("method", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("aligned", [False, True])
def test_grid_sample_against_pytorch(everywhere, method, padding, aligned):
    import torch

    x, grid = random((2, 3, 8, 5)), 1.5 * random((2, 9, 21, 2), seed=1)
    grid[0] = np.round(4 * grid[0]) / 4  # on pixels, ties and edges
    given = [torch.tensor(each, requires_grad=True) for each in (x, grid)]
    value = torch.nn.functional.grid_sample(*given, method, padding, aligned)
    value.backward(torch.tensor(random(tuple(value.shape), seed=9)))
    want = value.detach().numpy(), tuple(each.grad.numpy() for each in given)
    options = {"method": method, "padding": padding, "align_corners": aligned, "layout": "NCHW"}
    for got in everywhere(functools.partial(with_gradients, acl.grid_sample, **options), x, grid):
        assert_close(got, want)


def crops_by_sampling(x, rois):
    def one(roi):
        ends = 2 * roi[1:] - 1
        grid = jnp.stack(
            jnp.meshgrid(jnp.linspace(*ends[::2], 3), jnp.linspace(*ends[1::2], 2)), -1
        )
        image = jnp.asarray(x)[roi[0].astype(int)] * (roi[0] < len(x))
        return plain_grid_sample(image[None], grid[None], aligned=True)[0]

    return jax.vmap(one)(rois)


class TestContract(Contract):
    examples = (
        Example(
            "grid_sample",
            acl.grid_sample,
            (random((8, 4, 7, 3)), 0.7 * random((8, 3, 5, 2), seed=1)),
            plain_grid_sample,
            differentiable=(0, 1),
            batched=(0, 1),
        ),
        Example(
            "crop_and_resize",
            lambda x, rois, backend: acl.crop_and_resize(x, rois, (2, 3), backend=backend),
            (
                random((8, 8, 7, 5)),
                np.column_stack([[1, 6, 1, 0], 0.5 + np.tanh(random((4, 4))) / 2]).astype(F),
            ),
            crops_by_sampling,
        ),
    )
