"""`conv3d` and `conv3d_transpose`, against `lax` and PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import acl_jax as acl
from tests.support import assert_close, assert_same, random, run_on_each
from tests.support.contract import Contract, Example

AXES = "NDHWC", "DHWIO", "NDHWC"


def written(x, w, stride=(1, 1, 1), padding="SAME", dilation=(1, 1, 1), groups=1):
    return lax.conv_general_dilated(x, w, stride, padding, None, dilation, AXES, groups)


def written_transpose(x, w, stride, padding=((0, 0),) * 3, dilation=(1, 1, 1), groups=1):
    """The transpose of the convolution that leaves no pixel over."""
    axes = zip(x.shape[1:4], w.shape, stride, padding, dilation, strict=False)
    size = [(n - 1) * step + (k - 1) * gap + 1 - sum(sides) for n, k, step, sides, gap in axes]
    result = jnp.zeros((len(x), *size, w.shape[-1] * groups))
    forward = lambda y: written(y, w.swapaxes(-1, -2), stride, padding, dilation, groups)  # noqa: E731
    return jax.vjp(forward, result)[1](x)[0]


def with_gradients(function, x, w, **options):
    result, pull_back = jax.vjp(functools.partial(function, **options), x, w)
    return result, pull_back(random(result.shape, seed=2))


def triples(*values):
    return st.tuples(*[st.sampled_from(values)] * 3)


# Channels and filters of a group, and groups: one for each of the CPU's kernels.
WIDTHS = [
    (17, 20, 1),
    (3, 9, 1),
    (1, 1, 19),
    (2, 2, 6),
    (18, 2, 1),
    (1, 1, 1),
    (1, 2, 3),
    (9, 17, 2),
]


@pytest.mark.parametrize(("channels", "filters", "groups"), WIDTHS)
def test_each_kernel(everywhere, channels, filters, groups):
    x, w = (
        random((2, 5, 4, 9, channels * groups)),
        random((3, 2, 3, channels, filters * groups), seed=1),
    )
    options = {"stride": (2, 1, 1), "padding": "SAME", "groups": groups}
    want = with_gradients(written, x, w, **options)
    for got in everywhere(functools.partial(with_gradients, acl.conv3d, **options), x, w):
        assert_close(got, want)


@given(
    size=triples(5, 6, 7),
    window=triples(1, 2, 3),
    stride=triples(1, 1, 2, 3),
    dilation=triples(1, 1, 2),
    pads=triples(0, 1),
    widths=st.sampled_from(WIDTHS),
    is_transposed=st.booleans(),
)
def test_geometries(everywhere, size, window, stride, dilation, pads, widths, is_transposed):
    (channels, filters, groups), padding = (
        widths,
        [(n * (k > 1), n) for n, k in zip(pads, window, strict=True)],
    )
    shape = (channels * groups, filters) if is_transposed else (channels, filters * groups)
    x, w = random((2, *size, channels * groups)), random((*window, *shape), seed=1)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    ours, theirs = (
        (acl.conv3d_transpose, written_transpose) if is_transposed else (acl.conv3d, written)
    )
    want = with_gradients(theirs, x, w, **options)
    for got in everywhere(functools.partial(with_gradients, ours, **options), x, w):
        assert_close(got, want)


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize(
    ("depth", "stride", "side", "channels"), [(3, 1, 14, 21), (1, 2, 13, 16), (2, 2, 7, 64)]
)
def test_winograd_in_the_plane(isas, depth, stride, side, channels, is_known):
    x, w = random((2, 5, side, side, channels)), random((depth, 3, 3, channels, 40), seed=1)
    bias, want = random((40,), seed=2), written(x, w, (stride, 1, 1))
    options = {"stride": (stride, 1, 1), "padding": "SAME", "activation": "relu"}

    def run(x, given, backend):
        return acl.conv3d(
            x, w if is_known else given, bias, residual=want, **options, backend=backend
        )

    assert (
        not is_known
        or "acl_cpu_winograd" in jax.jit(run, static_argnums=2).lower(x, w, "cpu").as_text()
    )
    for got in run_on_each(isas, run, x, w):
        assert_close(got, jax.nn.relu(2 * want + bias))


def test_winograd_keeps_zeros_and_infinities_to_their_windows(isas):
    x, w = np.zeros((1, 6, 16, 16, 16), "f4"), random((3, 3, 3, 16, 32))
    x[0, 1, 3:5, 6], x[0, 4, 9, 9, 2] = random((2, 16), seed=1), np.inf
    want = np.asarray(written(x, w))
    for got in run_on_each(isas, lambda x, **k: acl.conv3d(x, w, padding="SAME", **k), x):
        assert_same(np.asarray(got) == 0, want == 0)
        assert_close(got, want)


def test_few_pixels_and_wide_weights(everywhere):
    x, w = random((1, 3, 2, 2, 70)), random((3, 2, 2, 70, 80), seed=1)
    for got in everywhere(functools.partial(acl.conv3d, padding=(1, 0, 0)), x, w):
        assert_close(got, written(x, w, padding=[(1, 1), (0, 0), (0, 0)]))


def test_tiles_through_local_memory(like_a_gpu):
    x, w = random((2, 4, 6, 6, 8)), random((3, 3, 3, 8, 64), seed=1)
    options = {"stride": (2, 1, 1), "padding": "SAME"}
    ours = functools.partial(with_gradients, acl.conv3d, **options, backend=like_a_gpu)
    assert_close(jax.jit(ours)(x, w), with_gradients(written, x, w, **options))


def test_a_dilated_transpose_with_a_right_value(everywhere):
    x, w = np.float32([1, 2]).reshape(2, 1, 1, 1), np.float32([1, 10, 100, 1000])
    layer = functools.partial(acl.conv3d_transpose, stride=(2, 1, 1), dilation=(3, 1, 2))
    want = [[1, 0, 10], [0, 0, 0], [2, 0, 20], [100, 0, 1000], [0, 0, 0], [200, 0, 2000]]
    for got in everywhere(layer, x, w.reshape(2, 1, 2, 1, 1)):
        assert got[:, 0, :, 0].tolist() == want


@pytest.mark.parametrize("corner", [(0, 0, 0, 0, 2), (0, 1, 1, 0, 0)])
def test_views(everywhere, corner):
    parent, w = random((2, 4, 4, 4, 8)), random((3, 1, 2, 5, 5), seed=1)
    shape = (2, 4 - corner[1], 3, 4, 5)
    box = tuple(slice(start, start + n) for start, n in zip(corner, shape, strict=True))

    def run(parent, backend):
        source, target = (acl.sub_tensor(x, corner, shape) for x in (parent, -parent))
        return acl.conv3d(source, w, padding="SAME", out=target, backend=backend)

    for got in everywhere(run, parent):
        assert_close(got, jnp.negative(parent).at[box].set(written(parent[box], w)))


VOLUMES, WEIGHTS = np.ones((1, 2, 4, 4, 3), "f4"), np.ones((3, 3, 3, 3, 2), "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: acl.conv3d(VOLUMES, WEIGHTS), "conv3d: the window spans 3 pixels, but the depth"),
        (lambda: acl.conv3d(VOLUMES, WEIGHTS[0]), r"w must have shape \[kd, kh, kw, C"),
        (lambda: acl.conv3d(VOLUMES[0, 0], WEIGHTS), "rank 4 or more"),
        (lambda: acl.conv3d(VOLUMES, WEIGHTS, stride=(1, 1)), r"\(depth, height, width\)"),
        (lambda: acl.conv3d(VOLUMES, WEIGHTS, padding=(1, 1)), r"\(front, back\)"),
        (lambda: acl.conv3d(VOLUMES, WEIGHTS, layout="NHWC"), "one of NDHWC, NCDHW"),
        (lambda: acl.conv3d(VOLUMES[..., :2], WEIGHTS, padding=1), "x is NDHWC unless"),
        (lambda: acl.conv3d_transpose(VOLUMES, WEIGHTS, output_padding=1), "must be less than"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(acl.ValidationError, match=message):
        jax.eval_shape(call)


@pytest.mark.peers
def test_equals_pytorch(everywhere):
    import torch
    import torch.nn.functional as functional

    x, w = random((2, 4, 5, 6, 7)), random((4, 2, 3, 2, 3), seed=1)
    options = {"stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": (1, 2, 1), "groups": 2}
    tensors, extra = (torch.tensor(x), torch.tensor(w)), {"output_padding": (1, 0, 2)}
    want = (
        functional.conv3d(*tensors, **options),
        functional.conv_transpose3d(*tensors, **options, **extra),
    )

    def run(x, w, backend):
        shared = {**options, "layout": "NCDHW", "backend": backend}
        return (
            acl.conv3d(x, w.transpose(2, 3, 4, 1, 0), **shared),
            acl.conv3d_transpose(x, w.transpose(2, 3, 4, 0, 1), **shared, **extra),
        )

    for got in everywhere(run, x, w):
        assert_close(got, tuple(each.numpy() for each in want))


class TestContract(Contract):
    examples = (
        Example(
            "conv3d",
            lambda x, w, **k: acl.conv3d(x, w, stride=(2, 1, 1), padding="SAME", **k),
            (random((8, 4, 2, 3, 4)), random((2, 2, 2, 4, 4), seed=1) / 4),
            lambda x, w: written(x, w, (2, 1, 1)),
            differentiable=(0, 1),
        ),
    )
