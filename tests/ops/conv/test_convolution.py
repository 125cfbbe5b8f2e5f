import functools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import acl_jax as acl
from acl_jax.backends.cpu.conv import weights as conv_weights
from acl_jax.core.geometry import Geometry
from acl_jax.ops.conv.convolution import convolve
from tests.conftest import ISAS
from tests.support import (
    LAYOUTS,
    assert_close,
    assert_same,
    custom_calls,
    random,
    run_on_each,
    seeds,
    to_layout,
    vectors,
)
from tests.support.contract import Contract, Example
from tests.support.convolution import lax_conv
from tests.support.vectors import acl_activation, is_float

# Below, at and above the edges of vectors and blocks on every instruction set.
WIDTHS = st.sampled_from([1, 3, 4, 7, 8, 9, 15, 16, 17, 24, 33, 48, 64, 65, 80, 130])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def check_with_gradients(x, w, geometry, backends):
    """Traced and constant weights, with a bias and a residual, against lax."""
    shape = jax.eval_shape(lambda: lax_conv(x, w, *geometry)).shape
    bias, residual, cotangent = (
        random(shape[-1:], seed=2),
        random(shape, seed=3),
        random(shape, seed=4),
    )

    def layer(x, w, residual, backend):
        if backend == "lax":
            return lax_conv(x, w, *geometry) + bias + residual
        return convolve(x, w, bias, residual, geometry=geometry, backend=backend)

    def run(x, traced, residual, cotangent, backend):
        value, pull_back = jax.vjp(lambda x, w: layer(x, w, residual, backend), x, traced)
        if backend == "lax":  # which computes the same with constant weights
            return value, (gradients := pull_back(cotangent)), value, gradients[:1]
        held, pull_back_held = jax.vjp(lambda x: layer(x, w, residual, backend), x)
        return value, pull_back(cotangent), held, pull_back_held(cotangent)

    *ours, want = run_on_each([*backends, "lax"], run, x, w, residual, cotangent)
    for got in ours:
        assert_close(got, want)


@vectors.cases("convolution", "direct_convolution", "depthwise_convolution", where=is_float)
def test_acl_vectors(case, everywhere):
    for got in vectors.convolved(case, everywhere):
        case.check(got)


@vectors.cases("fully_connected", where=is_float)
def test_acl_fully_connected(case, backend):
    x, w, bias = map(case.tensor, ("input", "weights", "bias"))
    activation = acl_activation(case.params["activation"])
    case.check(
        acl.fully_connected(x.reshape(len(x), -1), w, bias, activation=activation, backend=backend)
    )


@vectors.verdicts(
    "convolution", "depthwise_convolution", where=lambda v: not v.info("input").quantization
)
def test_acl_verdicts(verdict):
    params = verdict.params
    op = acl.depthwise_conv2d if "depth_multiplier" in params else acl.conv2d
    tensors = map(verdict.info, ("input", "weights", "bias"))
    verdict.check(
        acl.validate(
            op,
            *tensors,
            stride=params["stride"],
            padding=params["paddings"],
            dilation=params["dilation"],
        )
    )


@st.composite
def geometries(draw, window, groups):
    """A geometry, and an image that is large enough for it."""
    dilation = draw(st.sampled_from([(1, 1), (1, 1), (2, 3)]))
    spacing = draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (3, 1)]))
    padding = draw(st.tuples(pairs(-1, 4), pairs(-1, 4)))
    extra = draw(st.tuples(st.integers(2, 5), st.integers(2, 19)))
    size = [(k - 1) * d + 1 + n for k, d, n in zip(window, dilation, extra, strict=True)]
    stride = draw(st.sampled_from([(1, 1), (2, 2), (1, 3)]))
    return Geometry(stride, padding, dilation, spacing, groups), (draw(st.integers(1, 2)), *size)


@given(
    data=st.data(),
    window=pairs(1, 4),
    channels=WIDTHS,
    filters=WIDTHS,
    groups=st.sampled_from([1, 1, 3]),
    seed=seeds,
)
def test_dense_equals_lax(natives, data, window, channels, filters, groups, seed):
    geometry, size = data.draw(geometries(window, groups))
    x, w = (
        random((*size, channels * groups), seed=seed),
        random((*window, channels, filters * groups)),
    )
    check_with_gradients(x, w, geometry, natives)


@given(
    data=st.data(),
    window=pairs(1, 3),
    wide=WIDTHS,
    narrow=st.integers(1, 9),
    groups=st.sampled_from([1, 1, 2]),
)
def test_the_thin_kernel_equals_lax(isas, data, window, wide, narrow, groups):
    geometry, size = data.draw(geometries(window, groups))
    x, w = random((*size, wide * groups)), random((*window, wide, narrow * groups), seed=1)
    with mock.patch.object(conv_weights, "has_few_filters", return_value=True):  # the gradient too
        check_with_gradients(x, w, geometry, isas)


@pytest.mark.parametrize(
    ("rows", "channels", "filters"), [(1, 64, 64), (3, 67, 211), (8, 130, 1100), (5, 2, 65)]
)
def test_few_rows_by_traced_weights_equal_lax(isas, rows, channels, filters):
    x, w = random((1, 1, rows, channels)), random((1, 1, channels, filters), seed=1)
    check_with_gradients(x, w, Geometry(), isas)


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(padding=((1, 1), (0, 1))),
        Geometry((2, 1), ((2, 1), (2, 1)), (1, 2)),
        Geometry(padding=((0, 1), (1, 0)), input_dilation=(2, 2)),
    ],
)
def test_few_pixels_by_traced_windows_equal_lax(isas, geometry):
    check_with_gradients(random((2, 2, 2, 65)), random((3, 3, 65, 70), seed=1), geometry, isas)


@pytest.mark.parametrize(
    ("size", "window", "geometry"),
    [
        ((1, 1, 4200), (1, 37), Geometry(padding=((0, 0), (36, 36)))),
        ((2, 9, 141), (4, 5), Geometry((2, 1), ((5, 1), (-2, 20)), (2, 3))),
        ((3, 4, 5), (3, 9), Geometry(padding=((1, 1), (8, 8)))),
        ((1, 1, 11), (1, 1), Geometry(padding=((0, 0), (-9, 40)))),
    ],
)
def test_one_channel_equals_lax(isas, size, window, geometry):
    check_with_gradients(random((*size, 1)), random((*window, 1, 1), seed=1), geometry, isas)


def test_long_filters_over_few_channels_equal_lax(isas):
    geometry = Geometry((1, 50), ((0, 0), (70, 60)))
    check_with_gradients(random((1, 1, 1100, 2)), random((1, 300, 2, 19), seed=1), geometry, isas)


@pytest.mark.parametrize("activation", ["relu6", "gelu"])
@pytest.mark.parametrize(
    ("kernel", "shape", "weights"),
    [("few_rows", (1, 1, 3, 9), (1, 1, 9, 70)), ("one_channel", (2, 5, 21, 1), (3, 3, 1, 1))],
)
def test_the_unpacked_kernels_write_into_views(isa, kernel, shape, weights, activation):
    x, w, result = random(shape), random(weights, seed=1), (*shape[:3], weights[3])

    def layer(x, w, backend=isa):
        view = acl.sub_tensor(jnp.ones(np.add(result, (0, 0, 3, 0))), (0, 0, 2, 0), result)
        options = {"padding": "SAME", "activation": activation, "out": view}
        return acl.conv2d(x, w, random(weights[3]), **options, backend=backend)

    assert custom_calls(layer, x, w) == [f"acl_cpu_conv_{kernel}"]
    assert_close(jax.jit(layer)(x, w), layer(x, w, "xla"))


@pytest.mark.parametrize("members", [1, 3, 64])
@pytest.mark.parametrize("axes", [(None, 0, None), (0, 0, 0), (0, None, 0)])
def test_mapped_weights_are_one_call_without_a_loop(isas, members, axes):
    shapes = (1, 12, 12, 16), (3, 3, 16, 16), (16,)  # Winograd's, which packs into a temporary
    args = [
        random(shape if axis is None else (members, *shape), seed=seed)
        for seed, (shape, axis) in enumerate(zip(shapes, axes, strict=True))
    ]

    def gradients(*args, backend):
        def layer(x, w, bias):
            if backend == "lax":
                return lax_conv(x, w) + bias
            return acl.conv2d(x, w, bias, backend=backend)

        result, pull_back = jax.vjp(jax.vmap(layer, axes), *args)
        return result, pull_back(result)

    *ours, want = run_on_each([*isas, "lax"], gradients, *args)
    for got in ours:
        assert_close(got, want)
    assert (
        "while" not in jax.jit(functools.partial(gradients, backend="cpu")).lower(*args).as_text()
    )


@pytest.mark.parametrize("activation", ["relu6", "sigmoid", "gelu"])
def test_a_layer_that_makes_an_image_takes_the_thin_kernel(isa, activation):
    x, w, bias = random((2, 20, 23, 64)), random((4, 4, 64, 2), seed=1) / 8, random(2)

    def layer(x, backend=isa):
        view = acl.sub_tensor(jnp.ones((2, 40, 46, 5)), (0, 0, 0, 1), (2, 40, 46, 2))
        options = {"stride": 2, "padding": "SAME", "activation": activation, "out": view}
        return acl.conv2d_transpose(x, w, bias, **options, backend=backend)

    assert custom_calls(layer, x) == ["acl_cpu_conv_few_filters"]
    assert_close(layer(x), layer(x, "xla"))


@given(
    data=st.data(),
    window=pairs(1, 3),
    widths=st.sampled_from([(2, 2), (4, 4), (8, 8), (3, 3), (8, 1), (2, 1), (5, 2), (3, 7)]),
    groups=st.sampled_from([2, 3, 4, 7, 16, 19]),
)
def test_narrow_groups_equal_lax(isas, data, window, widths, groups):
    geometry, size = data.draw(geometries(window, groups))
    x, w = random((*size, widths[0] * groups)), random((*window, widths[0], widths[1] * groups))
    check_with_gradients(x, w, geometry, isas)


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry((2, 2), ((-1, 2), (-1, -1)), groups=3),
        Geometry(padding=((5, -1), (1, 4)), input_dilation=(3, 1), groups=3),
    ],
)
def test_the_definition_crops_and_pads_one_axis(geometry):
    check_with_gradients(random((2, 6, 4, 3)), random((4, 2, 1, 3)), geometry, ["cpu", "xla"])


@pytest.mark.parametrize("activation", ["relu6", "gelu"])
def test_narrow_groups_share_vectors_but_not_their_nans(isa, activation):
    x, w, bias = random((2, 40, 43, 45)), random((3, 3, 2, 42), seed=1), random(42)
    x[1, 20, 20, 7] = np.nan

    def layer(x, w, backend=isa):
        source = acl.sub_tensor(x, (0, 0, 0, 3), (2, 40, 43, 42))
        view = acl.sub_tensor(jnp.ones((2, 40, 43, 47)), (0, 0, 0, 1), (2, 40, 43, 42))
        options = {"groups": 21, "padding": "SAME", "activation": activation, "out": view}
        return acl.conv2d(source, w, bias, **options, backend=backend)

    assert custom_calls(layer, x, w) == ["acl_cpu_conv_small_groups"]
    assert set(np.nonzero(np.isnan(layer(x, w)))[3]) == {5, 6}
    assert_close(layer(x, w), layer(x, w, "xla"))


def test_the_gradients_of_narrow_groups_across_threads(isas):
    x, w = random((3, 37, 41, 66)), random((3, 3, 2, 66), seed=1)
    check_with_gradients(x, w, Geometry(padding=((1, 1), (1, 1)), groups=33), isas)


@given(
    data=st.data(),
    window=st.tuples(st.integers(1, 4), st.sampled_from([3, 5, 7, 1, 2, 9])),
    channels=WIDTHS,
    seed=seeds,
)
def test_depthwise_equals_lax(natives, data, window, channels, seed):
    geometry, size = data.draw(geometries(window, channels))
    check_with_gradients(
        random((*size, channels), seed=seed), random((*window, 1, channels)), geometry, natives
    )


@pytest.mark.parametrize(
    ("x", "w", "geometry", "kernel"),
    [
        ((2, 30, 29, 33), (3, 3, 33, 50), Geometry(padding=((1, 2), (0, 1))), "winograd"),
        ((1, 7, 7, 200), (3, 3, 200, 136), Geometry(padding=((1, 1), (1, 1))), "winograd"),
        ((1, 14, 14, 128), (3, 3, 128, 192), Geometry(padding=((1, 1), (-1, 3))), "winograd"),
        ((2, 45, 47, 3), (7, 7, 3, 24), Geometry((2, 2), ((3, 3), (3, 3))), "conv"),  # first layer
        ((1, 2, 2, 3), (5, 5, 3, 8), Geometry(padding=((2, 2), (4, 4))), "conv"),
        ((1, 9, 9, 1100), (1, 1, 1100, 70), Geometry(), "conv"),  # several chunks
        ((3, 40, 40, 16), (1, 1, 16, 96), Geometry(), "conv"),  # several slabs
        ((1, 32, 32, 3), (8, 8, 3, 20), Geometry((8, 8)), "conv"),  # patches
        ((1, 9, 9, 20), (1, 1, 20, 40), Geometry((2, 2)), "conv"),  # phases with no taps
        ((1, 6, 7, 5), (3, 3, 1, 15), Geometry(groups=5), "depthwise"),  # a multiplier
        *[
            (
                (2, 20, 37, 40),
                (k, k, 1, 40),
                Geometry((s, s), ((k // 2,) * 2,) * 2, groups=40),
                "depthwise",
            )
            for k, s in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
        ],
    ],
)
def test_every_kernel_path(natives, x, w, geometry, kernel):
    x, w = random(x), random(w, seed=1)
    targets = custom_calls(
        lambda x: [convolve(x, w, geometry=geometry, backend=name) for name in natives], x
    )
    want = [f"acl_cpu_{kernel}" if name in ISAS else f"acl_{name}" for name in natives]
    assert sorted(targets) == sorted(want)
    check_with_gradients(x, w, geometry, natives)


def test_winograd_error_on_deep_positive_inputs(isa):
    x, w = np.abs(random((1, 28, 28, 512))), random((3, 3, 512, 32), seed=1)
    patches = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (1, 2))
    assert_close(
        acl.conv2d(x, w, backend=isa), np.einsum("nyxcij,ijcf->nyxf", patches, w, optimize=True)
    )


@pytest.mark.parametrize(
    "activation",
    [
        "relu",
        "relu6",
        "silu",
        "hard_swish",
        "gelu",
        "gelu_tanh",
        "sigmoid",
        "tanh",
        acl.Activation("leaky_relu", 0.2),
        acl.Activation("LU_BOUNDED_RELU", 1, -2),
    ],
    ids=str,
)
def test_fused_activations(natives, activation):
    x = (
        np.concatenate([np.linspace(-12, 12, 16 * 16 * 33 - 2), [-200, 200]])
        .astype("f4")
        .reshape(1, 16, 16, 33)
    )
    identity = np.zeros((3, 3, 33, 33), "f4")
    identity[1, 1] = np.eye(33)

    def run(x, backend):
        options = {"activation": activation, "backend": backend}
        direct = functools.partial(acl.conv2d, w=identity[1:2, 1:2], **options)
        exact = direct(x), acl.depthwise_conv2d(x, np.ones((1, 1, 33), "f4"), **options)
        return (
            exact,
            acl.conv2d(x, identity, padding="SAME", **options),
            jax.grad(lambda x: direct(x).sum())(x),
        )

    @jax.jit
    def alone(x):
        value, pull_back = jax.vjp(lambda x: acl.activation(x, activation), x)
        return value, pull_back(jnp.ones_like(x))[0]

    want, want_gradient = alone(x)
    for exact, winograd, gradient in run_on_each(natives, run, x):
        for got in exact:
            np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-6)
        np.testing.assert_allclose(winograd, want, atol=2e-4)
        assert_close(gradient, want_gradient)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("window", "groups"), [((1, 1, 16), 1), ((3, 3, 16), 1), ((2, 3, 1), 16)])
def test_views_in_and_out(backend, layout, window, groups):
    def view(array, coords, shape):
        order = [0, 1, 2, 3] if layout == "NHWC" else [0, 3, 1, 2]
        return acl.sub_tensor(
            to_layout(array, layout), np.take(coords, order), np.take(shape, order)
        )

    x, w, parent = random((3, 20, 21, 19)), random((*window, 16)), random((2, 19, 18, 40), seed=1)
    residual, want = random((2, 18, 18, 16), seed=2), parent.copy()
    want[:, 1:, :, 7:23] = (
        lax_conv(x[1:, 2:, 3:, 2:18], w, padding="SAME", groups=groups) + residual
    )
    got = acl.conv2d(
        view(x, (1, 2, 3, 2), (2, 18, 18, 16)),
        w,
        padding="SAME",
        groups=groups,
        residual=to_layout(residual, layout),
        out=view(parent, (0, 1, 0, 7), (2, 18, 18, 16)),
        layout=layout,
        backend=backend,
    )
    assert_close(got, to_layout(want, layout))


def test_dense_block_grows_inside_one_parent(backend):
    parent, w = random((1, 24, 24, 48)), random((3, 3, 32, 16))
    source, target = (
        acl.sub_tensor(parent := jnp.asarray(parent), (0, 0, 0, c), (1, 24, 24, n))
        for c, n in ((0, 32), (32, 16))
    )
    want = jnp.concatenate([parent[..., :32], lax_conv(parent[..., :32], w, padding="SAME")], -1)
    assert_close(acl.conv2d(source, w, padding="SAME", out=target, backend=backend), want)


@pytest.mark.peers
@given(
    window=pairs(1, 4),
    stride=pairs(1, 3),
    dilation=pairs(1, 2),
    padding=pairs(0, 2),
    groups=st.integers(1, 2),
    filters=WIDTHS,
    seed=seeds,
)
def test_transpose_and_conv_equal_pytorch(
    backend, window, stride, dilation, padding, groups, filters, seed
):
    import torch
    from torch.nn import functional

    x, w = random((2, 6 * groups, 7, 8), seed=seed), random((6 * groups, filters, *window))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    extra = (stride[0] - 1, 0)
    want = functional.conv_transpose2d(
        torch.tensor(x), torch.tensor(w), output_padding=extra, **options
    )
    got = acl.conv2d_transpose(
        x,
        w.transpose(2, 3, 0, 1),
        output_padding=extra,
        layout="NCHW",
        backend=backend,
        **options,
    )
    assert_close(got, want.numpy())
    back = acl.conv2d(
        want.numpy(), w.transpose(2, 3, 1, 0), layout="NCHW", backend=backend, **options
    )
    assert_close(back, functional.conv2d(want, torch.tensor(w), **options).numpy())


@pytest.mark.parametrize("window", [1, 3, 4])
def test_same_transpose_is_the_gradient_of_same(backend, window):
    x, w = random((1, 5, 4, 3)), random((window, window, 3, 2))
    forward = lambda y: lax_conv(y, w.transpose(0, 1, 3, 2), (2, 2), "SAME")  # noqa: E731
    (want,) = jax.linear_transpose(forward, jnp.zeros((1, 10, 8, 2)))(x)
    assert_close(acl.conv2d_transpose(x, w, stride=2, padding="SAME", backend=backend), want)


def test_odd_same_padding_goes_last(backend):
    x, w = np.float32([1, 2, 3, 4]).reshape(1, 4, 1), np.float32([1, 10, 100]).reshape(1, 3, 1, 1)
    assert acl.conv2d(x, w, stride=2, padding="same", backend=backend).ravel().tolist() == [
        321,
        43,
    ]


def test_depth_multiplier_order(backend):
    got = acl.depthwise_conv2d([[[1.0, 10]]], [[[2.0, 3, 5, 7]]], backend=backend)
    assert got.ravel().tolist() == [2, 3, 50, 70]


def test_new_weights_in_a_reused_buffer_are_seen(backend):
    step = jax.jit(
        lambda w: (acl.conv2d(np.full((1, 1, 2), 1.5, "f4"), w, backend=backend), w + 3),
        donate_argnums=0,
    )
    first, w = step(jnp.full((1, 1, 2, 1), 2.0))
    assert (first.item(), step(w)[0].item()) == (6, 15)


def test_empty_arrays(backend):
    conv, w = functools.partial(acl.conv2d, backend=backend), random((3, 3, 3, 4))
    empty = np.zeros((0, 5, 5, 3), "f4")
    assert conv(empty, w).shape == (0, 3, 3, 4)
    assert custom_calls(conv, empty, w) == []
    assert_same(jax.grad(lambda w: conv(empty, w).sum())(w), np.zeros_like(w))
    assert_same(conv(np.zeros((3, 3, 0)), w[:, :, :0], np.ones(4)), np.ones((1, 1, 4), "f4"))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_accumulates_in_float32(backend, dtype):
    x, w = np.ones((2, 4096), dtype), np.ones((4096, 3), dtype)
    assert_same(
        jax.jit(lambda x: acl.fully_connected(x, w, backend=backend))(x),
        np.full((2, 3), 4096, dtype),
    )


def test_float64_runs_in_xla_unless_a_kernel_is_demanded(x64):
    x, w = np.full((1, 2), 1 + 2.0**-40), np.ones((2, 1))
    assert acl.fully_connected(x, w).item() == 2 + 2.0**-39
    with pytest.raises(acl.BackendError, match="not float64"):
        acl.fully_connected(x, w, backend="cpu")


@pytest.mark.parametrize(
    ("op", "w", "options"),
    [
        (acl.conv2d, (3, 3, 32, 40), {"padding": "SAME"}),
        (acl.conv2d, (3, 3, 16, 40), {"stride": 2, "groups": 2}),
        (acl.conv2d_transpose, (2, 3, 32, 5), {"stride": 2}),
        (acl.depthwise_conv2d, (3, 3, 32), {}),
        (acl.fully_connected, (32, 9), {}),
    ],
)
def test_prepared_weights(backend, op, w, options):
    """Packed for the best instruction set, they still serve every other back end."""
    x, w = random((2, 16, 16, 32)), random(w, seed=1)

    def run(x, w):
        return jax.value_and_grad(lambda x: jnp.sum(op(x, w, backend=backend, **options) ** 2))(x)

    prepared = acl.prepare(w, op, **options)
    assert_close(jax.jit(run)(x, prepared), jax.jit(run)(x, w), 1e-4)
    assert len(custom_calls(functools.partial(op, **options), x, prepared)) == 1


def test_prepared_weights_in_a_flax_model_say_what_to_do():
    x, conv = random((1, 4, 4, 8)), nn.Conv(8, (1, 1), use_bias=False)
    dense = acl.accelerate(nn.Dense(8, use_bias=False).apply)
    for apply, kernel in (
        (conv.apply, acl.prepare(random((1, 1, 8, 8)))),
        (dense, acl.prepare(random((8, 8)), acl.fully_connected)),
    ):
        with pytest.raises(Exception, match="close over the plain weights"):
            apply({"params": {"kernel": kernel}}, x)


def test_prepared_weights_refuse_misuse():
    x, prepared = random((4, 4, 8)), acl.prepare(random((1, 1, 8, 8)), backend="cpu")
    with pytest.raises(acl.ValidationError, match="w was prepared for conv2d"):
        acl.conv2d_transpose(x, prepared)
    with pytest.raises(acl.ValidationError, match="are for inference"):
        jax.grad(lambda w: acl.conv2d(x, w).sum())(prepared)
    with pytest.raises(acl.ValidationError, match="conv2d has no option strides"):
        acl.prepare(random((1, 1, 8, 8)), strides=2)


@pytest.mark.parametrize(
    ("op", "w", "options", "message"),
    [
        (
            acl.conv2d,
            (3, 3, 2, 4),
            {"groups": 4},
            "conv2d: x has 6 channels, which groups=4 does not divide",
        ),
        (acl.conv2d, (3, 3, 5, 4), {}, "x has 6 channels, but w takes 5"),
        (acl.conv2d, (3, 3, 6), {}, r"w must have shape \[kh, kw, C / groups, filters\]"),
        (acl.conv2d, (7, 3, 6, 4), {}, "the window spans 7 pixels, but the height of x is 5"),
        (acl.conv2d, (1, 1, 6, 4), {"stride": 0}, "stride must be at least 1"),
        (acl.conv2d, (1, 1, 6, 4), {"padding": "full"}, "padding must be one of SAME, VALID"),
        (acl.conv2d, (1, 1, 6, 4), {"activation": "mish"}, "activation must be one of"),
        (acl.conv2d, (1, 1, 6, 4), {"residual": np.ones((5, 5, 3))}, "residual must have"),
        (acl.depthwise_conv2d, (3, 3, 6, 2), {}, "reshape TensorFlow's"),
        (acl.depthwise_conv2d, (3, 3, 8), {}, "no multiple of the 6 channels"),
        (acl.conv2d_transpose, (3, 3, 6, 2), {"output_padding": 1}, "must be less than stride"),
        (acl.conv2d_transpose, (3, 3, 6, 2), {"padding": 4}, "leaves nothing"),
        (acl.fully_connected, (150, 2), {}, "flatten an image"),
    ],
)
def test_refusals(op, w, options, message):
    with pytest.raises(acl.ValidationError, match=message):
        op(np.ones((1, 5, 5, 6)), np.ones(w), **options)


W = 0.2 * random((3, 3, 1, 6), seed=5)


class TestContract(Contract):
    examples = (
        Example(
            "fused",
            lambda x, w, b, r, backend: acl.conv2d(
                x, w, b, stride=2, padding="SAME", activation="relu", residual=r, backend=backend
            ),
            (
                random((8, 4, 5, 3)),
                0.2 * random((3, 2, 3, 5), seed=1),
                random(5, seed=2),
                random((8, 2, 3, 5), seed=3),
            ),
            lambda x, w, b, r: jax.nn.relu(lax_conv(x, w, (2, 2), "SAME") + b + r),
            differentiable=(0, 1, 2, 3),
            batched=(0, 3),
        ),
        Example(
            "depthwise with constant weights",
            lambda x, backend: acl.depthwise_conv2d(
                x, W, padding=1, activation="silu", layout="NCHW", backend=backend
            ),
            (random((8, 6, 4, 5)),),
            lambda x: jax.nn.silu(
                lax.conv_general_dilated(
                    x, W.transpose(3, 2, 0, 1), (1, 1), "SAME", feature_group_count=6
                )
            ),
        ),
        Example(
            "transpose",
            lambda x, w, backend: acl.conv2d_transpose(x, w, stride=2, backend=backend),
            (random((8, 4, 3, 2)), 0.3 * random((3, 2, 2, 3), seed=1)),
            lambda x, w: lax.conv_transpose(x, w[::-1, ::-1], (2, 2), "VALID"),
            differentiable=(0, 1),
        ),
    )
