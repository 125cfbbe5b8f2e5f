"""Which layers `accelerate` takes from XLA on the CPU, with the estimate deciding as for users."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from acl_jax import compat
from acl_jax.graph import cost
from tests.conftest import ON_CUDA
from tests.support import assert_close, assert_same, models, random
from tests.support.graphs import cases, check, conv, with_gradient

pytestmark = pytest.mark.skipif(ON_CUDA, reason="the estimate is for the CPU")

AS_FAST = "XLA is as fast here"
BORDER = (0, 0), (1, 1), (1, 1), (0, 0)


@pytest.fixture(autouse=True)
def estimating(monkeypatch):
    monkeypatch.setattr(cost, "every_layer_pays", False)
    monkeypatch.setattr(cost, "threads", lambda: 2)


def explain(function, *shapes, **options):
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return acl.explain(acl.accelerate(function, **options), *types)


def names(function, *shapes, **options):
    return [row.name for row in explain(function, *shapes, **options).layers]


def count_calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("custom_call @acl_cpu")


def weights(*shape):
    return random(shape, seed=1) / np.float32(np.sqrt(np.prod(shape[:-1])))


def looped(step):
    return lambda x: lax.fori_loop(0, 3, lambda _, x: step(x), x)


def max_pool(x, window=(1, 2, 2, 1), stride=None):
    return lax.reduce_window(x, -jnp.inf, lax.max, window, stride or window, "VALID")


def cnn(x, first=None):
    x = jax.nn.relu(conv(x, weights(3, 3, x.shape[-1], 8) if first is None else first))
    x = jax.nn.relu(conv(max_pool(x), weights(3, 3, 8, 16)))
    return x.mean((1, 2)) @ weights(16, 10)


def out_in(x, w):
    return jnp.einsum("...c,dc->...d", x, w)


@cases(
    "function, shapes",
    {
        "a tiny product": (lambda v: weights(3, 3) @ v, [(3,)]),
        "one row in a loop": (looped(lambda h: jnp.tanh(h @ weights(64, 64))), [(1, 64)]),
        "a tiny loop": (looped(lambda x: conv(x, weights(3, 3, 1, 1))), [(1, 4, 4, 1)]),
        "a small argument": (jnp.matmul, [(2, 8, 128), (128, 128)]),
        "a product between transposes": (lambda x: weights(32, 64) @ x, [(64, 512)]),
        "one row by computed weights": (lambda x, w: x @ (2 * w), [(1, 1024), (1024, 1024)]),
        "short rows": (lambda x: x @ weights(4, 4), [(4096, 4)]),
        "one window": (jnp.correlate, [(5000,), (5000,)]),
        "a tiny pool": (max_pool, [(1, 4, 4, 1)]),
        "a pool of one signal": (lambda x: max_pool(x, (9,), (1,)), [(5000,)]),
        "padding that XLA fuses": (lambda x: jnp.pad(x, BORDER)[:, 2:, 2:] + x, [(2, 32, 32, 16)]),
        "both halves of a repeat": (lambda x: x.repeat(2, 1).repeat(2, 2), [(2, 16, 16, 16)]),
        "tiny padding": (lambda x: jnp.pad(x, BORDER, "reflect"), [(1, 4, 4, 2)]),
    },
)
def test_a_layer_that_does_not_pay_leaves_the_program_as_it_was(function, shapes):
    report = explain(function, *shapes)
    assert not report.layers
    assert AS_FAST in {row.reason for row in report.left}
    args = list(map(random, shapes))
    plain, fast = (jax.jit(f).lower(*args).as_text() for f in (function, acl.accelerate(function)))
    assert fast.partition("\n")[2] == plain.partition("\n")[2]


@cases(
    "function, shapes, expected",
    {
        "a small CNN": (cnn, [(1, 16, 16, 8)], ["conv1", "pool1", "conv2"]),
        "a larger one": (cnn, [(4, 32, 32, 3)], ["conv1", "pool1", "conv2", "mean1", "dense1"]),
        "an MLP": (lambda x: jax.nn.relu(x @ weights(784, 256)), [(32, 784)], ["dense1"]),
        "one row by large weights": (lambda x: x @ weights(1024, 1024), [(1, 1024)], ["dense1"]),
        "by a large argument": (out_in, [(1, 8, 1024), (2048, 1024)], ["dense1"]),
        "a matrix by a vector": (jnp.matmul, [(2048, 1024), (1024,)], ["product1"]),
        "a long filter": (jnp.convolve, [(8192,), (1025,)], ["conv1"]),
        "groups in a loop": (
            looped(lambda x: conv(x, weights(3, 3, 1, 4), feature_group_count=4)),
            [(1, 4, 4, 4)],
            ["conv1"],
        ),
        "a resize": (
            lambda x: jax.image.resize(x, (1, 32, 32, 8), "linear"),
            [(1, 16, 16, 8)],
            ["resize1"],
        ),
    },
)
def test_a_layer_that_pays_is_taken(function, shapes, expected):
    assert names(function, *shapes)[: len(expected)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("build", [models.resnet, models.mobilenet])
def test_the_classic_models_keep_every_layer(build):
    model = build(full=True)
    report = explain(functools.partial(model.apply, model.weights), (1, *model.image))
    assert not {"conv_general_dilated", "dot_general"} & {row.primitive for row in report.left}
    assert AS_FAST not in {row.reason for row in report.left}


def test_a_tie_beside_our_layers_shares_their_call():
    def upsample(x):
        return x.repeat(2, 1).repeat(2, 2)

    def model(x):
        return conv(upsample(conv(x, weights(3, 3, 16, 16))), weights(3, 3, 16, 16))

    assert names(upsample, (1, 8, 8, 16)) == []
    assert names(model, (1, 8, 8, 16)) == ["conv1", "resize1", "conv2"]


def test_layers_keep_their_names_and_values_when_another_is_declined():
    def model(columns, x):
        return jnp.tanh(weights(32, 64) @ columns), jax.nn.relu(x @ weights(64, 48))

    assert names(model, (64, 512), (16, 64)) == ["dense2"]
    check(model, random((64, 512)), random((16, 64)))


def test_a_concatenation_that_mostly_copies_short_runs_is_declined():
    def join(x, y):
        return jnp.concatenate([conv(x, weights(3, 3, 1, 1)), y, y * y], -1)

    def skip(x, y):
        return jnp.concatenate([conv(x, weights(3, 3, 16, 16)), y], -1)

    assert "concatenate" in {row.primitive for row in explain(join, *[(1, 32, 32, 1)] * 2).left}
    assert not explain(skip, *[(1, 32, 32, 16)] * 2).left


def test_a_calibration_has_the_layers_that_would_not_pay_in_floats():
    def model(x):
        return jax.nn.relu(x @ weights(4, 4)) @ weights(4, 2)

    calibration = acl.calibrate(model, [random((1, 4))], progress=False)
    assert names(model, (1, 4)) == []
    assert names(model, (1, 4), calibration=calibration) == list(calibration.layers)
    assert list(calibration.layers) == ["dense1", "dense2"]


def test_a_named_device_keeps_its_layers(opencl):
    assert names(lambda x: x @ weights(4, 4), (1, 4), backend=opencl) == ["dense1"]


def test_an_outer_vmap_counts_in_the_estimate():
    fast = acl.accelerate(lambda x: jax.nn.relu(x @ weights(32, 32)))
    assert count_calls(fast, random((32,))) == 0
    assert count_calls(jax.vmap(fast), random((512, 32))) == 1
    assert count_calls(jax.vmap(jax.grad(lambda x: fast(x).sum())), random((512, 32))) > 0

    x, stack = random((1, 6, 6, 2)), random((100, 3, 3, 2, 2))
    assert count_calls(acl.accelerate(conv), x, stack[0]) == 1
    assert count_calls(jax.vmap(acl.accelerate(conv), (None, 0)), x, stack) == 0


@pytest.mark.parametrize("shape", [(300,), (3, 300), (2, 5, 300)])
@pytest.mark.parametrize("spec", ["...c,cd->...d", "...c,dc->...d"])
@pytest.mark.parametrize("is_first", [False, True])
def test_traced_weights_are_read_in_their_own_order(monkeypatch, shape, spec, is_first):
    def layer(x, w):
        if is_first:
            return jnp.tanh(
                lax.dot_general(w, x, (((spec.index("c", 4) - 5,), (x.ndim - 1,)), ((), ())))
            )
        return jnp.tanh(jnp.einsum(spec, x, w))

    monkeypatch.setattr(cost, "every_layer_pays", True)
    w = weights(300, 230) if "cd" in spec else weights(300, 230).T
    layers, left = check(layer, random(shape), w)
    assert len(layers) == 1
    assert is_first or "transpose" not in left


@pytest.mark.parametrize("shape", [(1, 300), (2, 40, 300)])
def test_a_written_transpose_of_traced_weights_is_not_carried_out(monkeypatch, shape):
    monkeypatch.setattr(cost, "every_layer_pays", True)
    found = check(lambda x, w: x @ w.T, random(shape), weights(300, 230).T)
    assert found == (["dense with transposed weights"], set())
    found = check(lambda x, w: out_in(x, w.T), random(shape), weights(300, 230))
    assert found == (["dense"], set())


def test_an_ensemble_of_known_weights_is_packed_once():
    def model(w, x, scale):
        return cnn(x, w * 2) * scale, x.sum()

    stack, x, scales = random((3, 3, 3, 4, 8)), random((2, 16, 16, 4)), random(3)

    def ensemble(function):
        return lambda x, scales: jax.vmap(function, (1, None, 0), (0, None))(stack, x, scales)

    fast = ensemble(acl.accelerate(model))
    assert "3x3x4x8xf32" not in jax.jit(fast).lower(x, scales).as_text()
    got, want = (jax.jit(with_gradient(f))(x, scales) for f in (fast, ensemble(model)))
    assert_close(got, want)


def test_an_ensemble_can_use_its_axis_name():
    def model(w, x):
        y = conv(x, w)
        return y - lax.pmean(y, "members") + lax.axis_index("members")

    def run(function, x):
        return jax.vmap(function, (0, None), axis_name="members")(random((2, 3, 3, 4, 4)), x)

    x = random((1, 16, 16, 4))
    assert_close(*jax.jit(lambda x: [run(f, x) for f in (acl.accelerate(model), model)])(x))


def test_tracers_can_be_looked_into():
    def inner(x):
        stack, axis = compat.look_inside_innermost_vmap(x)
        assert (stack.shape, axis) == ((2, 3), 1)
        assert jax.jit(lambda: compat.look_inside_innermost_vmap(x))() is None
        jax.grad(lambda y: compat.look_inside(y)[0].sum() + y.sum())(x)
        jax.jvp(lambda y: compat.look_inside(y)[0], [x], [x])
        return compat.map_like(x, -stack.T)

    x = jnp.asarray(random((2, 3)))
    assert compat.look_inside(x) is None
    assert_same(jax.vmap(inner, 1)(x), -x.T)


@cases(
    "shape, window, options",
    {
        "NCHW": ((2, 3, 9, 12), (3, 3), {"window_strides": (2, 2), "padding": "VALID"}),
        "whole tiles": ((1, 3, 16, 24), (8, 8), {"window_strides": (8, 8), "padding": "VALID"}),
        "NHWC": (
            (2, 9, 12, 5),
            (2, 3),
            {"window_strides": (1, 2), "padding": "SAME", "rhs_dilation": (3, 2)}
            | {"dimension_numbers": ("NHWC", "HWIO", "NHWC")},
        ),
        "mixed orders": (
            (2, 9, 12, 5),
            (2, 3),
            {"window_strides": (1, 1), "padding": "SAME"}
            | {"dimension_numbers": ("NHWC", "OIHW", "NCWH")},
        ),
        "1-D": ((2, 2, 90), (7,), {"window_strides": (3,), "padding": [(4, 0)]}),
    },
)
def test_patches_are_copied(shape, window, options):
    patches = functools.partial(lax.conv_general_dilated_patches, filter_shape=window, **options)
    assert check(patches, random(shape))[0][0].endswith("patches")
    images = random((2, *shape))
    assert_same(jax.jit(jax.vmap(acl.accelerate(patches)))(images), jax.vmap(patches)(images))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_patches_may_have_their_channels_in_any_order(order):
    w = np.eye(24, dtype=np.float32).reshape(2, 3, 4, 2, 3, 4)
    w = w.transpose(0, 1, 2, *np.add(order, 3)).reshape(2, 3, 4, 24)
    assert check(lambda x: conv(x, w), random((1, 8, 8, 4)), gradient=False)[0] == ["2x3 patches"]


EYE = np.eye(24, dtype=np.float32).reshape(2, 3, 4, 24)


@cases(
    "w, options",
    {
        "scaled": (2 * EYE, {}),
        "flipped": (EYE[::-1], {}),
        "with a second tap": (EYE + np.roll(EYE, 1, 3) / 1024, {}),
        "cropped": (EYE, {"padding": ((-1, 0), (0, 0))}),
        "spread": (EYE, {"padding": ((0, 0), (0, 0)), "lhs_dilation": (2, 1)}),
    },
)
def test_near_misses_of_patches_stay_convolutions(w, options):
    layers, _ = check(lambda x: conv(x, w, **options), random((1, 8, 8, 4)), gradient=False)
    assert layers[0].startswith("conv 2x3")
