"""What is exact in the model stays exact under `accelerate`: compared element by element."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from acl_jax.ir import folding
from tests.support import random
from tests.support.graphs import A, B, W, X, cases, conv

ONE = np.ones((1, 1, 1, 1), np.float32)
SIZES = [1e-30, 1e-7, 0.3, 1, 2.9, 3, 6, 9, 12.5, 20, 80, 87.2, 120, 1e10, 1e36, np.inf]
LOGITS = np.float32([0, np.nan, *SIZES, *np.negative(SIZES)]).reshape(1, 2, -1, 1)
MASK = (random((1, 12, 12, 1)) > -1).astype(np.float32)
sigmoid, relu = jax.nn.sigmoid, jax.nn.relu


def both(function, *args, backend=None):
    fast = acl.accelerate(function, backend=backend)
    return jax.jit(fast)(*args), jax.jit(function)(*args)


def layers(function, *args):
    return [row.computes for row in acl.explain(acl.accelerate(function), *args).layers]


def window(x, start, reducer, size, stride=1, padding="SAME"):
    return lax.reduce_window(x, start, reducer, (1, *size, 1), (1, stride, stride, 1), padding)


class TestActivations:
    @cases(
        "function, fused",
        {
            "clipped": (lambda y: jnp.clip(sigmoid(y), 1e-7, 1 - 1e-7), "sigmoid"),
            "epsilon": (lambda y: sigmoid(y) + 1e-20, "sigmoid"),
            "shrunk": (lambda y: sigmoid(y) * (1 - 1e-7), "sigmoid"),
            "relu and epsilon": (lambda y: relu(y) + 1e-30, "relu"),
            "a tiny floor": (lambda y: jnp.maximum(y, 1e-20), "lu_bounded_relu"),
            "a far ceiling": (lambda y: jnp.minimum(relu(y), 1e35), "bounded_relu"),
            "a far floor": (lambda y: jnp.maximum(jax.nn.leaky_relu(y), -1e33), "leaky_relu"),
            "a tiny slope": (lambda y: jax.nn.leaky_relu(y, 1e-7), "leaky_relu"),
            "rounded": (lambda y: relu(y).astype(jnp.float16).astype(y.dtype), "relu"),
            "by abs": (lambda y: (y + abs(y)) / 2, "relu"),
            "a tiny threshold": (lambda y: jnp.where(y <= 1e-20, 0, y), None),
            "a clamp before": (lambda y: sigmoid(jnp.clip(y, -100, 15)), "lu_bounded_relu"),
            "finite at infinity": (lambda y: jnp.where(y < -3, 0, jax.nn.hard_swish(y)), None),
        },
    )
    def test_only_what_is_accounted_for_is_fused(self, function, fused):
        def model(x):
            return function(conv(x, ONE))

        assert layers(model, LOGITS) == ["conv 1x1" + (f" + {fused}" if fused else "")]
        got, want = both(model, LOGITS)
        np.testing.assert_allclose(got, want, rtol=1e-5)
        np.testing.assert_array_equal(got == 1, want == 1)

    @pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
    @cases(
        "function, fused",
        {
            "clamp": (lambda y: lax.clamp(y.dtype.type(0), y, y.dtype.type(6)), "relu6"),
            "no ceiling": (lambda y: jnp.clip(y, 0, np.inf), "relu"),
            "mask": (lambda y: y * (y > 0), "relu"),
            "two relus": (lambda y: relu(y) - 0.2 * relu(-y), "leaky_relu"),
            "by tanh": (lambda y: y * (0.5 * jnp.tanh(0.5 * y) + 0.5), "silu"),
            "stable": (
                lambda y: jnp.where(y < 0, e := jnp.exp(-abs(y)), 1) / (1 + e),
                "sigmoid",
            ),
            "by a sixth": (lambda y: y * jnp.clip(y * (1 / 6) + 0.5, 0, 1), "hard_swish"),
            "widened": (lambda y: jax.nn.silu(y.astype(jnp.float32)).astype(y.dtype), "silu"),
            "gelu": (functools.partial(jax.nn.gelu, approximate=False), "gelu"),
            "gelu_tanh": (jax.nn.gelu, "gelu_tanh"),
            "six digits": (
                lambda y: 0.5 * y * (1 + jnp.tanh(0.797885 * (y + 0.044715 * y**3.0))),
                "gelu_tanh",
            ),
        },
    )
    def test_spellings(self, function, fused, dtype):
        found = layers(lambda x: function(conv(x, W.astype(dtype))), X.astype(dtype))
        assert found == [f"conv 3x3 + {fused}"]

    def test_kernels_are_accurate_in_the_tails(self, backend):
        gelu = functools.partial(jax.nn.gelu, approximate=False)
        functions = sigmoid, jax.nn.silu, jax.nn.hard_swish, jax.nn.leaky_relu, gelu, jax.nn.gelu
        got, want = both(lambda x: [f(conv(x, ONE)) for f in functions], LOGITS, backend=backend)
        np.testing.assert_allclose(got[:-1], want[:-1], rtol=4e-5, atol=1e-38)
        np.testing.assert_allclose(got[-1], want[-1], rtol=1e-5, atol=1e-6)  # 1 + tanh cancels


class TestScales:
    @pytest.mark.parametrize("scale", [0.0, np.inf, 1e-38])
    def test_a_traced_scale_may_be_anything(self, scale):
        got, want = both(lambda x, w, t: sigmoid(conv(x, w) / t), X, W, np.float32(scale))
        np.testing.assert_array_equal(got, want)

    @pytest.mark.parametrize("is_argument", [False, True])
    def test_a_box_blur_of_ones_is_one(self, is_argument):
        box = np.ones((7, 7, 1, 1), np.float32)
        got, want = both(lambda x, w: conv(x, w if is_argument else box) / 49, MASK * 0 + 1, box)
        np.testing.assert_array_equal(got, want)

    @cases(
        "function, size",
        {
            "one tiny channel": (lambda x: conv(x, W * 1e-25) * np.float32([1, 1e-25, 1, 1]), 1e30),
            "huge together": (lambda x: conv(x) * 1e20 * 1e20 + B, 1e-20),
            "tiny together": (lambda x: conv(x, W * 1e20) * 1e-25 / 1e25, 1e15),
        },
    )
    def test_extreme_scales(self, function, size):
        x = X * np.float32(size)
        with jax.disable_jit():  # XLA would merge the constants itself
            np.testing.assert_allclose(acl.accelerate(function)(x), function(x), rtol=2e-3)

    def test_a_negative_scale_keeps_the_sign_of_zero(self):
        np.testing.assert_array_equal(
            *both(lambda x: 1 / jax.nn.leaky_relu(conv(x) * -abs(A)), np.zeros_like(X))
        )

    def test_normalization_divides_by_a_range_exactly(self):
        def function(x):
            return (x - x.mean((0, 1))) / abs(x).max((0, 1))

        x = np.float32([1, -1]).reshape(1, 2, 1) * np.arange(1, 200, dtype=np.float32)
        np.testing.assert_array_equal(*both(function, x))


class TestWindows:
    @cases(
        "function",
        {
            "sum": lambda x: window(x, 0.0, lax.add, (5, 3)),
            "mean": lambda x: window(x, 0.0, lax.add, (5, 3)) / 15 == 1,
            "inner mean": lambda x: (
                window(x, 0.0, lax.add, (3, 3)) / window(jnp.ones_like(x), 0.0, lax.add, (3, 3))
                == 1
            ),
            "other counts": lambda x: (
                window(x, 0.0, lax.add, (2, 1)) / window(jnp.ones_like(x), 0.0, lax.add, (1, 2))
            ),
            "sum of minus zeros": lambda x: 1 / window(x * -0.0, 0.0, lax.add, (2, 2)),
            "minus zero": lambda x: 1 / jnp.pad(x, 1, constant_values=-0.0),
        },
    )
    def test_whole_numbers_stay_whole(self, function, backend):
        np.testing.assert_array_equal(*both(function, MASK, backend=backend))

    @pytest.mark.parametrize(
        "size, stride, channels", [((3, 3), 2, 19), ((3, 3), 1, 4), ((2, 2), 2, 16), ((4, 2), 1, 1)]
    )
    @pytest.mark.optimized
    def test_the_gradient_of_a_maximum_beside_nan(self, backend, size, stride, channels):
        rng, values = np.random.default_rng(0), np.float32([np.nan, -np.inf, -np.inf, 0, 1, np.inf])
        x = rng.choice(values, (2, 9, 8, channels))

        def gradient(function, x):
            y, pull_back = jax.vjp(function, x)
            return pull_back(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape))[0]

        pool = functools.partial(window, start=-np.inf, reducer=lax.max, size=size, stride=stride)
        got, want = (
            jax.jit(functools.partial(gradient, f))(x)
            for f in (acl.accelerate(pool, backend=backend), pool)
        )
        np.testing.assert_array_equal(got, want)

    @pytest.mark.parametrize(
        "start, reducer", [(-np.inf, lax.max), (0.0, lax.max), (-np.inf, jnp.maximum)]
    )
    def test_tangents_at_ties(self, start, reducer):
        pool = functools.partial(window, start=start, reducer=reducer, size=(3, 2), padding="VALID")
        got, want = (jax.jvp(f, [np.round(X)], [X])[1] for f in (acl.accelerate(pool), pool))
        np.testing.assert_array_equal(got, want)


def test_padding_of_an_axis_that_is_then_dropped():
    def function(x):
        return conv(lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0), (1, 1, 0), (0, 0, 0), (0, 0, 0)])[0])

    assert not both(function, X[None])[0].any()


def test_a_weak_type_stays_weak():
    got, want = both(lambda s: jnp.full((2, 3, 3), s).repeat(2, 1), 2.0)
    assert jax.typeof(got) == jax.typeof(want) and got.weak_type


def test_a_known_scalar_is_computed_once(monkeypatch):
    computed, compute = [], folding.evaluate_in_xla
    monkeypatch.setattr(folding, "evaluate_in_xla", lambda r: computed.append(r) or compute(r))
    found = layers(lambda x: jnp.clip(conv(x), 0, jnp.cos(jnp.asarray(W)).max()), X)
    assert (found, len(computed)) == (["conv 3x3 + bounded_relu"], 1)


def test_a_model_with_its_batch_last_is_no_weight_gradient():
    """That operator's own gradient would multiply a NaN by padding, and so spread it."""

    def layer(x, w):
        numbers = "CHWN", "HWIO", "CHWN"
        return lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=numbers)

    x, w = np.ones((3, 4, 4, 2), "f4"), np.ones((1, 1, 3, 3), "f4")
    cotangent = x.copy()
    cotangent[0, 0, 0, 0] = np.nan
    got, want = (jax.vjp(f, x, w)[1](cotangent)[0] for f in (acl.accelerate(layer), layer))
    np.testing.assert_array_equal(got, want)
