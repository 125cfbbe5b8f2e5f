"""Calibrated models against the same functions in plain JAX."""

import functools
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from tests.support import models
from tests.support.calibration import calibrate, error


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def kernel(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[:-1])))


def conv(x, w, stride=1, padding="SAME", **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (stride, stride), padding, dimension_numbers=numbers, **options
    )


def images(count, seed=0):
    return normal(count, 10, 12, 4, seed=seed)


def in_int8(fn, batch=None, **options):
    calibration = calibrate(fn, [images(32) if batch is None else batch])
    return jax.jit(acl.accelerate(fn, calibration=calibration, **options))


def conversions(fast, x):
    left = acl.explain(fast, x).left
    return [sum(r.count for r in left if r.primitive == p) for p in ("quantize", "dequantize")]


def block(x, seed=0, activation=jax.nn.relu, bias=0.1):
    x = jax.nn.relu(conv(x, kernel(3, 3, 4, 8, seed=seed)) + bias)
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = activation(conv(x, kernel(3, 3, 8, 8)) + x)
    return x.reshape(len(x), -1) @ kernel(240, 6)


@pytest.fixture(scope="module")
def calibration():
    return calibrate(block, [(images(16),), (images(16, seed=1),)])


@pytest.mark.parametrize("name", models.quick_and_slow("resnet", "unet"))
def test_models_stay_close_at_another_batch_size(name):
    model = models.MODELS[name]()
    fn = functools.partial(model.apply, model.weights)
    fast, x = in_int8(fn, model.batch(32)), model.batch(1, seed=1)
    for got, want in zip(*map(jax.tree.leaves, (fast(x), jax.jit(fn)(x))), strict=True):
        assert got.dtype == want.dtype and 0 < error(got, want) < 0.08
    products = [r for r in acl.explain(fast, x).layers if r.name.startswith(("conv", "dense"))]
    in_float = [row.name for row in products if not row.computes.startswith("int8")]
    assert products and in_float == ["dense1"] * (name == "excited")  # which computes its gate


def test_every_back_end_gives_the_same_bits(calibration, everywhere):
    def run(x, backend):
        return acl.accelerate(block, calibration=calibration, backend=backend)(x)

    *ours, want = everywhere(run, images(2, seed=5))
    for got in ours:
        np.testing.assert_array_equal(got, want)


def test_activations_stay_in_bytes_through_pooling_and_residuals(calibration):
    fast, x = acl.accelerate(block, calibration=calibration), images(3, seed=5)
    assert conversions(fast, x) == [1, 0]
    assert error(fast(x), block(x)) < 0.04


def average(x, padding):
    return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 1, 1, 1), padding) / 9


MARGINS = (0, 0), (1, 2), (2, 1), (0, 0)
BETWEEN = {
    "padded average": lambda x: average(x, "SAME"),
    "zeros, then a pool": lambda x: average(jnp.pad(x, MARGINS), "VALID"),
    "reflection": lambda x: jnp.pad(x, MARGINS, "reflect"),
    "resize": lambda x: jax.image.resize(x, (len(x), 20, 24, 8), "bilinear"),
    "shuffle": lambda x: x.reshape(-1, 10, 12, 2, 4).swapaxes(3, 4).reshape(x.shape),
    "concatenation": lambda x: jnp.concatenate([x[..., 4:], conv(x, kernel(1, 1, 8, 4))], -1),
    "silu": jax.nn.silu,
    "leaky relu": jax.nn.leaky_relu,
    "clip above zero": lambda x: jnp.clip(x, 0.5, 2),
    "depthwise": lambda x: conv(x, kernel(3, 3, 1, 8), feature_group_count=8),
    "groups": lambda x: conv(x, kernel(3, 3, 4, 8), 2, feature_group_count=2),
    "transposed": lambda x: lax.conv_transpose(x, kernel(3, 3, 8, 8), (2, 2), "SAME"),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_signed_tensors_stay_in_bytes_through(name):
    def fn(x):
        return conv(BETWEEN[name](conv(x, kernel(1, 1, 4, 8)) + 0.5), kernel(3, 3, 8, 4))

    fast, x = in_int8(fn), images(2, seed=5)
    assert conversions(fast, x) == [1, 0]
    assert error(fast(x), jax.jit(fn)(x)) < 0.05


def test_a_tensor_can_be_read_in_both_forms():
    def fn(x):
        y = conv(x, kernel(3, 3, 4, 8))
        return y, conv(y, kernel(1, 1, 8, 4)) + jnp.sin(x)

    fast, x = in_int8(fn), images(2, seed=5)
    assert conversions(fast, x) == [1, 1]
    assert max(map(error, fast(x), fn(x))) < 0.03


@pytest.mark.parametrize("sizes", [(1, 4), (4, 1)])
def test_a_batch_of_one_may_fuse_differently(sizes):
    def fn(x):
        y = x.mean((1, 2)) @ kernel(4, 16)
        y = jax.nn.relu(y + y @ kernel(16, 16))
        y = jax.nn.relu(conv(x, kernel(3, 3, 4, 16)) + y[:, None, None])
        return conv(y, kernel(1, 1, 16, 4))

    calibration = calibrate(fn, (images(sizes[0], seed=seed) for seed in range(16)))
    x = images(sizes[1], seed=99)
    assert error(jax.jit(acl.accelerate(fn, calibration=calibration))(x), fn(x)) < 0.04


def per_sample(x, channels, step=0.5):
    """A constant with a row for each sample, which a batch of one folds into the layer."""
    return jnp.sin(jnp.full((len(x), 1), step) * jnp.arange(channels))


def conditioned(x, step=0.5):
    row = per_sample(x, 8, step)
    y = jax.nn.relu(conv(x, kernel(3, 3, 4, 8)) + 0.1 + row[:, None, None])
    y = jax.nn.silu(conv(y, kernel(1, 1, 8, 8)) * (2 + row[:, None, None]) - row[:, None, None])
    y = lax.conv(y.transpose(0, 3, 1, 2), kernel(8, 8, 1, 1), (1, 1), "SAME")
    y = jax.nn.relu((row @ kernel(8, 8))[..., None, None] - y)
    return jax.nn.relu(y[..., 0, 0] @ kernel(8, 8, seed=1) + row) @ kernel(8, 6)


@pytest.mark.parametrize("sizes", [(1, 1), (8, 8), (8, 1)])
def test_a_constant_for_each_sample_does_not_tie_it_to_a_batch_size(sizes, tmp_path):
    calibrate(conditioned, (images(sizes[i % 2], i) for i in range(32))).save(tmp_path / "file")
    calibration, x = acl.Calibration.load(tmp_path / "file"), images(4, seed=99)
    fast = jax.jit(acl.accelerate(conditioned, calibration=calibration))
    one_by_one = np.concatenate([fast(image[None]) for image in x])
    assert max(error(y, jax.jit(conditioned)(x)) for y in (fast(x), one_by_one)) < 0.1
    other = acl.accelerate(functools.partial(conditioned, step=0.7), calibration=calibration)
    with pytest.raises(acl.ValidationError, match="from another model"):
        jax.eval_shape(other, x[:1])


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_batches_may_be_sharded(kind):
    mesh = jax.make_mesh((2,), ("batch",), (kind,))
    x = jax.device_put(images(32), jax.NamedSharding(mesh, jax.P("batch")))
    with jax.set_mesh(mesh):
        got = in_int8(block, x)(x)
    assert error(got, block(images(32))) < 0.04


def test_a_one_dimensional_convolution():
    def fn(x):
        return lax.conv(x, normal(6, 4, 3), (2,), "SAME")

    x = normal(16, 4, 30)
    assert 0 < error(in_int8(fn, x)(x), fn(x)) < 0.03


def test_half_precision_models_keep_their_dtype():
    model = models.mobilenet(dtype=jnp.bfloat16)
    fn, x = functools.partial(model.apply, model.weights), model.batch(2, seed=1)
    fast = in_int8(fn, model.batch(16))
    assert fast(x).dtype == jnp.bfloat16 and error(fast(x), jax.jit(fn)(x)) < 0.08


def test_an_equinox_module_on_single_images_can_be_mapped():
    key = jax.random.key(0)
    layers = eqx.nn.Conv2d(4, 8, 3, key=key), eqx.nn.Conv2d(8, 8, 3, groups=8, key=key)
    model = eqx.nn.Sequential([layers[0], eqx.nn.Lambda(jax.nn.relu), layers[1]])
    x = normal(20, 4, 10, 10)
    fast = acl.accelerate(model, calibration=calibrate(model, list(x[:16])))
    assert 0 < error(jax.jit(jax.vmap(fast))(x[16:]), jax.vmap(model)(x[16:])) < 0.04


def test_dead_channels_and_tiny_variances():
    variance = np.float32([1, 6e-45, 1, 0, 1, 1, 1, 1])
    gamma = np.float32([1, 1e-22, 0, 1e-30, -1, 1, 1, 1])
    beta = np.float32([0, 2, 1, -3, 0, -100, 0, 0])

    def fn(x):
        y = conv(x, kernel(3, 3, 4, 8)) * (gamma * lax.rsqrt(variance + 1e-5)) + beta
        silent = jax.nn.relu(conv(x, np.zeros((1, 1, 4, 8), np.float32)))
        return conv(jax.nn.relu(y), kernel(3, 3, 8, 4)) + conv(silent, kernel(1, 1, 8, 4))

    x = images(2, seed=5)
    assert error(in_int8(fn)(x), fn(x)) < 0.03


def test_a_loud_channel_leaves_the_others_their_steps():
    loudness = np.float32([16] + [1] * 7)

    def fn(x):
        y = jax.nn.relu(conv(x, kernel(1, 1, 4, 8) * loudness))
        return conv(y, kernel(1, 1, 8, 8) / loudness[:, None])

    x = images(2, seed=5)
    assert error(in_int8(fn, images(512))(x), fn(x)) < 0.04  # one range for all gives 0.1


def test_a_rare_outlier_is_clipped():
    batch, x = images(4096), images(2, seed=5)
    batch[0, 0, 0] = 40

    def fn(x):
        return conv(x, kernel(1, 1, 4, 4))

    spanning_it = (40 - batch.min()) / 255 / np.sqrt(12)
    assert error(in_int8(fn, batch)(x), fn(x)) < 0.8 * spanning_it


def test_the_bias_takes_back_the_mean_error_of_rounded_weights():
    w = np.full((64, 2), 0.4 / 127, np.float32)  # these round to zero
    w[0] = 1
    x = 1 + 0.1 * normal(256, 64)
    got = in_int8(lambda x: x @ w, x)(x)
    assert abs(np.mean(got - x @ w)) < 0.002  # and 0.2 without the correction


def test_a_head_keeps_features_that_are_under_half_a_step():
    x, w = np.full((4, 512), 0.01, np.float32), np.ones((512, 2), np.float32)
    x[:, 0] = 10
    np.testing.assert_allclose(in_int8(lambda x: x @ w, x)(x), x @ w, rtol=0.01)


def test_explain_gives_each_layers_error(calibration):
    fast = acl.accelerate(block, calibration=calibration)
    report = acl.explain(fast, jax.ShapeDtypeStruct((5, 10, 12, 4), np.float32))
    errors = {row.name: row.error for row in report.layers if row.error is not None}
    assert errors == calibration.errors and set(errors) == {"conv1", "conv2", "dense1"}
    assert f"{errors['conv2']:.1%}" in str(report) and "conv2" in repr(calibration)


def test_a_layers_error_is_its_measured_one():
    def fn(x):
        return conv(x, kernel(3, 3, 4, 8))

    x = images(8)
    calibration = calibrate(fn, [x])
    got = acl.accelerate(fn, calibration=calibration)(x)
    assert calibration.errors["conv1"] == pytest.approx(error(got, fn(x)), rel=0.01)


def test_named_layers_stay_in_float(calibration):
    x = images(2, seed=5)
    some = acl.accelerate(block, calibration=calibration, keep_float="conv2")
    rows = {row.name: row for row in acl.explain(some, x).layers}
    assert "keep_float" in rows["conv2"].note and rows["conv2"].error is None
    assert rows["conv1"].computes.startswith("int8") and error(jax.jit(some)(x), block(x)) < 0.04
    every = acl.accelerate(block, calibration=calibration, keep_float=calibration.errors)
    assert error(jax.jit(every)(x), block(x)) < 1e-5
    with pytest.raises(acl.ValidationError, match=r"'conv9'.*conv1, conv2, dense1"):
        acl.accelerate(block, calibration=calibration, keep_float=["conv9"])


def test_batches_are_streamed_with_progress(capsys):
    alive = []

    def batches():
        for seed in range(6):
            gc.collect()
            assert sum(reference() is not None for reference in alive) <= 1
            alive.append(weakref.ref(x := images(2 if seed < 5 else 1, seed)))
            yield (x,)

    assert acl.calibrate(block, batches()).batches == 6
    shown = capsys.readouterr()
    assert "batch 6" in shown.err and not shown.out


def test_ranges_do_not_depend_on_how_images_are_batched(calibration):
    whole = calibrate(block, [np.concatenate([images(16, seed=1), images(16)])])
    for name, layer in whole.layers.items():
        assert layer.input.high == pytest.approx(calibration.layers[name].input.high, rel=1e-3)


def test_gradients_are_refused_but_a_head_can_be_trained(calibration):
    fast, x = jax.jit(acl.accelerate(block, calibration=calibration)), images(2)
    with pytest.raises(acl.ValidationError, match="int8, which has no derivative"):
        jax.grad(lambda x: fast(x).sum())(x)
    gradient = jax.grad(lambda head: (fast(x) * head).sum())(jnp.ones((2, 6)))
    np.testing.assert_array_equal(gradient, fast(x))


def test_weights_must_be_closed_over():
    w, x = kernel(3, 3, 4, 8), images(4)
    with pytest.raises(acl.ValidationError, match="close over them"):
        calibrate(conv, [(x, w)])
    fast = acl.accelerate(conv, calibration=calibrate(lambda x: conv(x, w), [x]))
    with pytest.raises(acl.ValidationError, match="close over them"):
        jax.jit(fast)(x, w)
    assert error(jax.jit(lambda x: fast(x, w))(x), conv(x, w)) < 0.03


def test_empty_and_non_finite_arguments(calibration):
    fast = jax.jit(acl.accelerate(block, calibration=calibration))
    assert np.isfinite(fast(np.float32([np.nan, np.inf, -np.inf, 1]) * images(1))).all()
    assert in_int8(lambda x: conv(x, kernel(1, 1, 4, 2)))(images(0)).shape == (0, 10, 12, 2)


@pytest.mark.parametrize(
    ("fn", "batches", "message"),
    [
        (block, [], "batches is empty"),
        (block, images(2), r"iterable of argument tuples"),
        (block, [("cat.png",)], "batch 1 has no NumPy or JAX array"),
        (block, [images(1), images(1) * np.nan], "batch 2 gives NaN or infinity at conv1"),
        (jnp.sin, [images(1)], "no convolution or dense layer"),
        (lambda x: lax.map(block, x), [images(2)[None]], "inside a loop"),
        (None, [images(1)], "fn must be a function"),
    ],
)
def test_bad_arguments(fn, batches, message):
    with pytest.raises(acl.ValidationError, match=f"^calibrate: .*{message}"):
        calibrate(fn, batches)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (functools.partial(block, seed=1), "conv1 has different weights"),
        (functools.partial(block, bias=10), "conv1 has a different bias"),
        (functools.partial(block, activation=jax.nn.silu), "conv2 has a different activation"),
        (lambda x: block(x) @ kernel(6, 6), "that had 3 .* this has 4"),
        (lambda x: conv(conv(conv(x, w := kernel(1, 1, 4, 4)), w), w), "the layers differ"),
    ],
)
def test_another_models_calibration_is_refused(calibration, other, message):
    with pytest.raises(acl.ValidationError, match=f"from another model: {message}"):
        acl.accelerate(other, calibration=calibration)(images(1))


def test_a_function_that_is_already_accelerated_takes_a_calibration(calibration):
    x, fast = images(2), jax.jit(acl.accelerate(block))
    got, want = (acl.accelerate(fn, calibration=calibration)(x) for fn in (fast, block))
    np.testing.assert_array_equal(got, want)
