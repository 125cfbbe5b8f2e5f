"""The layers between convolutions: norms with given statistics, gates, means and growing joins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from tests.support import assert_close, compiled, custom_calls, random
from tests.support.graphs import cases, check, conv

CHANNELS = 19  # a whole vector and part of one
X = random((2, 5, 7, CHANNELS))
NORM = tuple(random((CHANNELS,), seed=seed) for seed in range(4))


def weights(size=1, inputs=CHANNELS, outputs=CHANNELS):
    return random((size, size, inputs, outputs), seed=inputs) / size / inputs**0.5


def norm(x, mean, variance, gamma, beta):
    return (x - mean) * (lax.rsqrt(variance**2 + 0.5) * gamma) + beta


def fixed_norm(x):
    return jax.nn.relu(norm(x, *(random(x.shape[-1:], seed=seed) for seed in range(4))))


def one_call(function, *args):
    return len(custom_calls(acl.accelerate(function), *args)) == 1


LAYERS = {
    "pointwise": (X, weights(), 1),
    "Winograd": (random((1, 20, 20, CHANNELS)), weights(3), 1),
    "depthwise": (X, weights(3, 1), CHANNELS),
    "few pixels": (random((1, 1, 2, 70)), weights(1, 70), 1),
}


@cases("x, w, groups", LAYERS)
def test_a_norm_of_arguments_ends_a_convolution(x, w, groups):
    def function(x, w, *statistics):
        return jax.nn.relu6(norm(conv(x, w, feature_group_count=groups), *statistics) + x[..., :19])

    (layer,), _ = check(function, x, w, *NORM)
    assert layer.endswith("scale + bias + residual + relu6")


@cases("x, w, groups", LAYERS)
def test_an_infinite_scale_multiplies_the_sum_and_not_its_terms(isa, x, w, groups):
    def function(x, w, scale):
        return conv(x, w, feature_group_count=groups) * scale

    scale = np.where(NORM[0] > 0, np.float32(np.inf), NORM[0])
    got = jax.jit(acl.accelerate(function, backend=isa))(x, w, scale)
    np.testing.assert_allclose(got, function(x, w, scale), atol=1e-4)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1)])
def test_a_norm_in_front_of_a_convolution_comes_before_its_padding(size, stride):
    def function(x):
        y = conv(x, weights())
        return conv(fixed_norm(y), weights(size), (stride, stride)), y

    layers, left = check(function, X)
    assert ("scale + bias + relu, then conv 1x1" in layers[-1]) == (size == 1)
    assert not left and one_call(function, X)


def excite(x, axes=(1, 2), combine=jnp.multiply):
    y = jax.nn.silu(conv(x, weights()))
    gate = jax.nn.sigmoid(conv(y.mean(axes, keepdims=True), weights()))
    return conv(combine(y, gate), weights())


def test_squeeze_and_excite_is_one_call():
    layers, left = check(excite, X)
    assert layers[1::2] == ["global mean", "gate, then conv 1x1"]
    assert not left and one_call(excite, X)


@pytest.mark.parametrize("samples", [1, 2])
def test_each_mapped_image_has_its_own_gate(samples):
    images = random((3, samples, *X.shape[1:]))
    assert_close(jax.jit(jax.vmap(acl.accelerate(excite)))(images), jax.vmap(excite)(images))


@pytest.mark.parametrize(
    "options", [{"axes": 1}, {"axes": (0, 1, 2)}, {"combine": jnp.add}, {"combine": jnp.divide}]
)
def test_near_misses_of_squeeze_and_excite(options):
    layers, _ = check(lambda x: excite(x, **options), X)
    assert "gate, then conv 1x1" not in layers


@pytest.mark.parametrize("side", [1, 7, 70])
def test_the_mean_of_whole_numbers_is_their_sum_divided(isa, side):
    def function(x):
        return conv(x, np.round(4 * weights())).sum((1, 2)) / 8

    x = np.round(random((2, side, side, CHANNELS)))
    np.testing.assert_array_equal(acl.accelerate(function, backend=isa)(x), function(x))


def dense_block(x, layers=3, keeps_all=False):
    parts, joined = [conv(x, weights())], []
    for _ in range(layers):
        joined.append(jnp.concatenate(parts, -1))
        y = conv(fixed_norm(joined[-1]), weights(1, joined[-1].shape[-1], 12))
        parts.append(conv(jax.nn.relu(y), weights(3, 12, 8)))
    return jnp.concatenate(parts, -1), joined * keeps_all


def test_a_growing_concatenation_has_one_buffer():
    layers, left = check(dense_block, X)
    assert layers[-1] == "growing concatenation of a copy, conv3, conv5, conv7"
    assert not left and one_call(dense_block, X)

    x = random((1, 40, 40, CHANNELS))
    memory = compiled(acl.accelerate(lambda x: dense_block(x, 8)), x).memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2


def test_a_concatenation_that_is_needed_elsewhere_does_not_grow():
    layers, _ = check(lambda x: dense_block(x, keeps_all=True), X)
    assert not any("growing" in layer for layer in layers)


def test_a_growing_concatenation_in_a_region(opencl):
    fast = acl.accelerate(dense_block, backend=opencl)
    assert_close(jax.jit(fast)(X), dense_block(X))
    assert len(custom_calls(fast, X)) == 1


def test_arithmetic_on_a_norms_vectors_does_not_part_the_layers():
    def function(x, w, *statistics):
        for vectors in statistics, statistics[::-1]:
            x = jax.nn.relu(norm(conv(x, w), *(v.reshape(1, 1, 1, -1) for v in vectors)))
        return x

    assert one_call(function, X, weights(), *NORM)
