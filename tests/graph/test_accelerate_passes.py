"""Each pass of `accelerate`: what it must rewrite, and the look-alikes that it must not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from tests.support import assert_close, custom_calls, random
from tests.support.graphs import A, B, W, X, batch_norm, cases, check, conv, with_gradient


def conv_nchw(x):
    return lax.conv(x, W.T, (1, 1), "SAME")


class TestConvolutions:
    @cases(
        "options",
        {
            "strided": {"stride": (2, 3)},
            "transposed": {"lhs_dilation": (2, 2), "padding": ((2, 1), (0, 1))},
            "dilated": {"rhs_dilation": (2, 1), "stride": (1, 2)},
            "cropped": {"padding": ((-1, 2), (1, -1))},
            "grouped": {"w": W[:, :, :2], "feature_group_count": 2},
            "multiplier": {"w": W.reshape(3, 3, 1, 16), "feature_group_count": 4},
        },
    )
    def test_a_convolution_and_both_of_its_gradients(self, options):
        options = dict(options)
        w = options.pop("w", W)
        layers, left = check(
            with_gradient(functools.partial(conv, **options)), X, w, gradient=False
        )
        assert sum(layer.startswith("weight gradient") for layer in layers) == 1
        assert len(layers) == 3 and "conv_general_dilated" not in left

    def test_one_dimension(self):
        layers, _ = check(lambda x: lax.conv(x, W[0].T, (2,), "SAME") + B[:, None], X[:, 0])
        assert layers == ["conv 1x3 stride 1x2 + bias"]

    def test_per_example_gradients(self):
        each = jax.vmap(jax.grad(lambda w, x: jnp.sin(conv(x[None], w)).sum()), (None, 0))
        assert "conv_general_dilated" not in check(each, W, X, gradient=False)[1]

    @cases(
        "widths, value, folded",
        {
            "zeros": (((0, 0), (0, 1), (2, 1), (0, 0)), 0, True),
            "ones": (((0, 0), (0, 1), (2, 1), (0, 0)), 1, False),
            "batch": (((1, 0), (1, 1), (1, 1), (0, 0)), 0, False),
        },
    )
    def test_only_zeros_around_the_image_are_folded(self, widths, value, folded):
        layers, _ = check(
            lambda x: conv(jnp.pad(x, widths, constant_values=value), padding="VALID")
        )
        assert layers == (["conv 3x3 + padding"] if folded else ["constant pad", "conv 3x3"])

    def test_dense_with_the_weights_on_the_left(self):
        layers, left = check(jax.vmap(lambda x: jax.nn.relu(W[0, 0] @ x + B)), X[:, 0, 0])
        assert (layers, left) == (["dense + bias + relu"], set())

    @cases(
        "function, x, reason",
        {
            "4-D": (lambda x: lax.conv(x, x, (1,) * 4, "SAME"), X[None, None], "4-D"),
            "integers": (lambda x: conv(x, W.astype(int)), X.astype(int), "int32"),
            "empty": (conv, X[:0], "empty"),
            "batched vectors": (lambda x: x @ x[..., :1, :].mT, X, "one matrix"),
        },
    )
    def test_what_stays_in_xla_has_a_reason(self, function, x, reason):
        assert check(function, x, gradient=False)[0] == []
        assert reason in str(acl.explain(function, x))


class TestFusion:
    @cases(
        "ending, absorbed",
        {
            "flax": (lambda y, x: (y - A) * (lax.rsqrt(B**2 + 1) * B) + A, "scale + bias"),
            "equinox": (lambda y, x: (y - A) / jnp.sqrt(B**2 + 1) * B + A, "scale + bias"),
            "negated": (lambda y, x: A - y, "scale + bias"),
            "scalar": (lambda y, x: x + 0.1 * y, "scale + residual"),
            "broadcast": (lambda y, x: jnp.broadcast_to(B, y.shape) + y, "bias"),
            "late bias": (lambda y, x: jax.nn.relu(y + x + B), "bias + residual + relu"),
        },
    )
    def test_endings_are_absorbed(self, ending, absorbed):
        assert check(lambda x: ending(conv(x), x)) == ([f"conv 3x3 + {absorbed}"], set())

    @cases(
        "ending, layer",
        {
            "along the width": (lambda y, x: y * A[:, None], "conv 3x3"),
            "reciprocal": (lambda y, x: A / (y + 100), "conv 3x3 + bias"),
            "scale after residual": (lambda y, x: (y + x) * A, "conv 3x3 + residual"),
            "scale after relu": (lambda y, x: jax.nn.relu(y) * A, "conv 3x3 + relu"),
            "excite": (lambda y, x: y * y.mean((1, 2), keepdims=True), "conv 3x3"),
            "also an output": (lambda y, x: (y, jax.nn.relu(y)), "conv 3x3"),
            "doubled": (lambda y, x: y + y, "conv 3x3"),
            "grows": (lambda y, x: y + X, "conv 3x3"),
            "rounded": (lambda y, x: y.astype(jnp.int8).astype(y.dtype) + B, "conv 3x3"),
        },
    )
    def test_look_alikes_are_not(self, ending, layer):
        assert check(lambda x: ending(conv(x), x), X[:1])[0] == [layer]

    def test_a_division_by_zero_stays_infinite(self):
        assert np.isinf(jax.jit(acl.accelerate(lambda x: conv(x) / np.zeros(4)))(X)).all()

    def test_a_scale_that_would_underflow_the_weights_is_not_folded(self):
        assert check(lambda x: conv(x, W * 1e-25) * 1e-25, X * 1e30, gradient=False)[0] == [
            "conv 3x3"
        ]

    def test_both_sides_of_a_residual_are_convolutions(self):
        layers, left = check(lambda x: (conv(x) + A) + conv(x) * B)
        assert (layers, left) == (["conv 3x3 + scale", "conv 3x3 + bias + residual"], set())

    def test_weights_that_are_arguments_are_scaled_only_when_small(self):
        def function(x, w):
            return conv(x, w) / 4

        assert check(function, X, W)[0] == ["conv 3x3 + scale"]
        assert check(function, X[:1, :2], W)[0] == ["conv 3x3"]


@jax.custom_vjp
def straight_through(x):
    return jnp.maximum(x, 0)


straight_through.defvjp(lambda x: (straight_through(x), None), lambda _, g: (g / jnp.abs(g).max(),))


class TestActivations:
    @cases(
        "function, name",
        {
            "relu": (jax.nn.relu, "relu"),
            "maximum": (lambda x: jnp.maximum(0, x), "relu"),
            "by abs": (lambda x: (x + jnp.abs(x)) / 2, "relu"),
            "relu6": (jax.nn.relu6, "relu6"),
            "keras": (lambda x: jnp.clip(jax.nn.relu(x), 0, 4.0), "bounded_relu"),
            "hard_tanh": (jax.nn.hard_tanh, "lu_bounded_relu"),
            "leaky": (lambda x: jnp.maximum(x, 0.2 * x), "leaky_relu"),
            "silu": (lambda x: x / (1 + jnp.exp(-x)), "silu"),
            "quick gelu": (lambda x: x * jax.nn.sigmoid(1.702 * x), "swish"),
            "hard_swish": (jax.nn.hard_swish, "hard_swish"),
            "gelu": (functools.partial(jax.nn.gelu, approximate=False), "gelu"),
            "gelu by erf": (lambda x: x * (1 + lax.erf(x / 2**0.5)) / 2, "gelu"),
            "gelu_tanh": (jax.nn.gelu, "gelu_tanh"),
            "custom_vjp": (straight_through, "relu"),
            "stop_gradient": (lambda x: jax.nn.relu(lax.stop_gradient(x)), "relu"),
        },
    )
    def test_recognized_by_value_with_the_users_gradient(self, function, name):
        x = X.copy()
        x[0] = 0  # where relu and maximum have different slopes
        assert check(lambda x: function(conv(x)), x) == ([f"conv 3x3 + {name}"], set())

    @cases(
        "function",
        {
            "drops NaN": lambda x: jnp.where(x > 0, x, 0),
            "one exception": lambda x: jnp.where(x == 3.21, 0, jax.nn.relu(x)),
            "a far gap": lambda x: jnp.where(abs(x / 10 - 5) < 2, 0, jax.nn.relu(x)),
            "a narrow bump": lambda x: jax.nn.relu(x) + jnp.exp(-((x * 7 - 300) ** 2)),
            "almost gelu": lambda x: x * (1 + jnp.tanh(0.7978846 * (x + 0.04 * x**3))) / 2,
            "per channel": lambda x: jnp.maximum(x, A),
            "mish": jax.nn.mish,
        },
    )
    def test_near_misses(self, function):
        assert check(lambda x: function(conv(x)))[0] == ["conv 3x3"]


class TestNormalization:
    @cases(
        "ending, absorbed",
        {
            "alone": (lambda y, x: y, ""),
            "relu6": (lambda y, x: jax.nn.relu6(y), " + relu6"),
            "residual": (lambda y, x: jax.nn.relu(x + y), " + residual + relu"),
            "another slope at zero": (lambda y, x: jnp.maximum(y, 0), ""),
            "custom_vjp": (lambda y, x: straight_through(y), ""),
        },
    )
    def test_batch_statistics_are_never_folded_into_weights(self, ending, absorbed):
        layers, _ = check(lambda x, scale: ending(batch_norm(conv(x), scale), x), X, 4 * A)
        assert layers == ["conv 3x3", f"normalization by batch statistics{absorbed}"]

    @pytest.mark.optimized
    @pytest.mark.parametrize("shape", [(3, 5, 1), (2, 70, 9, 36)])
    def test_kernels(self, backend, shape):
        def function(x, scale):
            centred = x - x.mean(tuple(range(x.ndim - 1)))
            return jax.nn.relu6(centred * scale + 1 + x)

        args = random(shape), 3 * random(shape[-1:], seed=1)
        fast = with_gradient(acl.accelerate(function, backend=backend))
        assert_close(jax.jit(fast)(*args), jax.jit(with_gradient(function))(*args), 2e-5)
        calls = custom_calls(fast, *args)
        assert ("acl_cpu_normalize_adjoint" in calls) == backend.startswith("cpu")
        assert (len(calls) >= 2) == (backend != "xla")

    def test_second_derivatives_and_vmap(self):
        def twice(function):
            inner = jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1))
            outer = jax.grad(lambda *args: sum((g**2).sum() for g in inner(*args)), (0, 1))
            forward = jax.jacfwd(function, 1)
            return jax.jit(jax.vmap(lambda *args: (outer(*args), forward(*args)), (0, None)))

        def function(x, scale):
            return jax.nn.relu(batch_norm(x, scale, (0, 1)))

        assert_close(twice(acl.accelerate(function))(X, A), twice(function)(X, A), 1e-4)


class TestLayout:
    @cases(
        "between",
        {
            "elementwise": lambda y: jnp.tanh(y) * A[:, None, None],
            "custom derivative": lambda y: straight_through(jnp.sin(y)) + jax.nn.softplus(y),
            "layer norm": lambda y: jax.nn.standardize(y, 1),
            "group norm": lambda y: jax.nn.standardize(y.reshape(2, 2, 2, -1), (2, 3)).reshape(
                y.shape
            ),
            "split": lambda y: jnp.concatenate(jnp.split(y, 2, 1)[::-1], 1),
            "crop and flip": lambda y: y[:, :, 1:, ::-1],
            "pad": lambda y: jnp.pad(y, ((0, 0), (0, 0), (1, 1), (2, 0)), "reflect"),
            "repeat": lambda y: y.repeat(2, 2).repeat(2, 3),
            "unit axes": lambda y: jnp.sin(y[:, None]).squeeze(1),
        },
    )
    def test_no_transpose_is_left_between_layers(self, between):
        def function(x):
            return conv_nchw(between(conv_nchw(x))).sum((2, 3))

        x = X.transpose(0, 3, 1, 2)
        check(function, x)
        assert [r.count for r in acl.explain(function, x).left if r.primitive == "transpose"] == [1]

    def test_a_reshape_that_also_transposes(self):
        check(lambda x: lax.reshape(conv(x), X.shape, (0, 1, 3, 2)) + B)

    def test_flattening_keeps_the_users_order(self):
        check(lambda x: conv_nchw(x).reshape(2, -1) * jnp.arange(96), X.transpose(0, 3, 1, 2))


def pooled(x, init, reducer, window=(1, 3, 2, 1), stride=(1, 2, 1, 1), **options):
    return lax.reduce_window(x, init, reducer, window, stride, "SAME", **options)


def summed(x, **options):
    return pooled(x, 0.0, lax.add, **options)


class TestWindows:
    @cases(
        "function, layer, left",
        {
            "max": (lambda x: pooled(x, -np.inf, lax.max), "max", set()),
            "mean": (lambda x: summed(x) / 6, "avg", set()),
            "without padding": (lambda x: summed(x) / summed(jnp.ones((1, 6, 4, 1))), "avg", set()),
            "sum": (summed, "sum", set()),
            "other divisor": (lambda x: summed(x) / 5, "sum", {"div"}),
            "ones like the image": (lambda x: summed(x) / summed(jnp.ones_like(x)), "avg", set()),
            "stored counts": (lambda x: summed(x) / np.full((3, 4, 1), 6.0), "avg", set()),
        },
    )
    def test_pools(self, function, layer, left):
        assert check(function) == ([f"{layer} pool 3x2 stride 2x1"], left)

    @pytest.mark.parametrize("init", [-np.inf, 0.5])
    def test_a_maximum_written_as_a_reducer(self, init):
        layers, _ = check(lambda x: pooled(x, init, jnp.maximum), gradient=False)
        assert layers == ["max pool 3x2 stride 2x1"]

    @pytest.mark.parametrize("window", [(1, 1, 3, 3), (1, 2, 1, 1), (1, 1, 1, 3), (2, 1, 3, 1)])
    def test_any_one_or_two_axes(self, window):
        assert len(check(lambda x: pooled(x, -np.inf, lax.max, window, window))[0]) == 1

    def test_the_first_of_equal_maxima_gets_the_gradient(self):
        function = with_gradient(lambda x: pooled(x, -np.inf, lax.max))
        layers, _ = check(function, np.round(X), gradient=False)
        assert layers[1].startswith("gradient of max pool")

    @cases(
        "function",
        {
            "four axes": lambda x: summed(x, window=(2, 2, 2, 2)),
            "dilated": lambda x: summed(x, window_dilation=(1, 2, 1, 1)),
            "product": lambda x: pooled(x, 1.0, lax.mul),
        },
    )
    def test_other_windows_stay(self, function):
        assert check(function, gradient=False)[0] == []


class TestResampling:
    @pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
    def test_pad(self, mode):
        widths = (0, 0), (2, 1), (0, 5), (0, 0)  # wider than the axis
        assert check(lambda x: jnp.pad(x, widths, mode)) == ([f"{mode} pad"], set())

    @pytest.mark.parametrize("method", ["nearest", "bilinear", "bicubic", "lanczos3"])
    def test_resize_is_one_layer(self, method):
        layers, left = check(lambda x: jax.image.resize(x, (2, 4, 9, 4), method))
        assert len(layers) == 1 and "resize" in layers[0] and not left

    def test_nearest_rounds_a_tie_as_jax_does(self):
        check(lambda x: jax.image.resize(x, (2, 41, 4, 4), "nearest"), X[:, :2])

    def test_repeat_then_pad(self):
        widths = (0, 0), (1, 1), (1, 1), (0, 0)
        layers, _ = check(lambda x: jnp.pad(x.repeat(2, 1).repeat(2, 2), widths, "reflect"))
        assert layers == ["nearest resize", "reflect pad"]

    def test_a_concatenation_that_is_no_padding(self):
        assert check(lambda x: jnp.concatenate([x[:, 2:3], x, x[:, :1]], 1))[0] == []


class TestConcatenation:
    @pytest.mark.parametrize("axis", [0, 1, 3])
    def test_branches_write_into_the_result(self, axis):
        def function(x):
            shared = conv(x)
            pool = pooled(shared, -np.inf, lax.max, stride=(1, 1, 1, 1))
            return jnp.concatenate([jax.nn.relu(conv(x) + B), shared, pool], axis)

        layers, left = check(function)
        assert (layers[-1], left) == ("concatenation of conv2, a copy, pool1", set())
