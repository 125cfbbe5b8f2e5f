"""The four norms against NumPy in float64, and against the derivatives of plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.backends.cpu.norm import standardize as cpu_planner
from acl_jax.ops.norm.standardize import standardize
from acl_jax.tensor.statistics import Statistics
from tests.support import assert_close, assert_same, random, run_on_each
from tests.support.contract import Contract, Example


def written(x, gamma, beta, groups=1, pixel_axes=0, centres=True, epsilon=1e-5, xp=jnp):
    split = x.reshape(*x.shape[: x.ndim - 1 - pixel_axes], -1, groups, x.shape[-1] // groups)
    centred = split - centres * split.mean((-3, -1), keepdims=True)
    normal = centred / xp.sqrt((centred**2).mean((-3, -1), keepdims=True) + epsilon)
    return normal.reshape(x.shape) * gamma + beta


def exact(x, *args, **options):
    return written(np.float64(x), *args, xp=np, **options)


def with_gradients(function, x, gamma, beta, **options):
    result, pull_back = jax.vjp(functools.partial(function, **options), x, gamma, beta)
    return result, pull_back(random(x.shape, seed=5))


def check_with_gradients(run, shape, groups, centres):
    statistics = Statistics(1e-5, centres, len(shape) - 2, groups=groups)
    args = random(shape), random(shape[-1:], seed=1), random(shape[-1:], seed=2)
    options = {"groups": groups, "pixel_axes": len(shape) - 2, "centres": centres}
    want = with_gradients(written, *args, **options)
    for got in run(functools.partial(with_gradients, standardize, statistics=statistics), *args):
        assert_close(got, want, 3e-5)


@given(
    samples=st.sampled_from([1, 3, 4, 9]),
    pixels=st.sampled_from([(), (), (2,), (15,), (17,), (70,)]),
    groups=st.sampled_from([1, 1, 2, 5]),
    members=st.sampled_from([3, 4, 15, 16, 17, 40]),
    centres=st.booleans(),
)
def test_values_and_gradients_at_each_edge(everywhere, samples, pixels, groups, members, centres):
    check_with_gradients(everywhere, (samples, *pixels, groups * members), groups, centres)


LARGE = [((300, 130), 1), ((2, 9000), 1), ((40, 64), 4), ((2, 2500, 12), 3), ((40, 6, 5), 5)]


@pytest.mark.parametrize(("shape", "groups"), LARGE)
def test_work_that_is_split_between_threads(isas, monkeypatch, shape, groups):
    monkeypatch.setattr(cpu_planner, "threads", lambda: 16)
    check_with_gradients(functools.partial(run_on_each, isas), shape, groups, True)


@pytest.mark.parametrize(("shape", "groups"), LARGE)
def test_teams_of_items(like_a_gpu, shape, groups):
    check_with_gradients(functools.partial(run_on_each, [like_a_gpu]), shape, groups, True)


def test_cases_with_a_right_value(everywhere):
    image = 200 + np.float32([0, 1, 2, 5, -3, 3, 0, 0]).reshape(1, 4, 1, 2) / 128

    def run(image, backend):
        return (
            acl.layer_norm(np.float32([30000, 30001, 30002, 30005]), backend=backend),
            acl.group_norm(image, 2, layout="NCHW", backend=backend).ravel(),
            acl.rms_norm(np.float32([[3e-4, -4e-4, 0, 0], [0, 0, 0, 0]]), backend=backend),
        )

    want = (
        np.array([-1.0690434, -0.5345217, 0, 1.6035652]),
        np.array([-1.0448688, -0.5224344, 0, 1.5673031, -1.3891509, 1.3891509, 0, 0]),
        np.array([[0.2910428, -0.3880570, 0, 0], [0, 0, 0, 0]]),
    )
    for got in everywhere(run, image):
        assert_close(got, want, 1e-6)


@pytest.mark.parametrize("shape", [(3, 777), (2, 1500, 6)])
def test_a_large_mean_and_an_outlier_lose_no_digits(everywhere, shape):
    statistics = Statistics(1e-5, pixel_axes=len(shape) - 2)
    x = random(shape) + np.float32(1e5)
    x[0] = random(shape[1:])
    x.flat[0] = 1e4
    want = exact(x, 1, 0, pixel_axes=len(shape) - 2)
    for got in everywhere(functools.partial(standardize, statistics=statistics), x, None, None):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("shape", [(4, 21), (4, 37, 21)])
def test_a_constant_gives_beta_and_a_nan_stays_in_its_sample(everywhere, shape):
    x, beta = random(shape), random((21,), seed=1)
    x[0], x[1, 3], x[2, 5] = 0.1, np.nan, np.inf
    statistics = Statistics(1e-5, pixel_axes=len(shape) - 2)
    for got in everywhere(functools.partial(standardize, statistics=statistics), x, None, beta):
        assert_same(got[0], np.broadcast_to(beta, shape[1:]))
        assert np.isnan(got[1:3]).all() and np.isfinite(got[3]).all()


@pytest.mark.parametrize("activation", ["relu", "silu", "tanh"])
@pytest.mark.parametrize("shape", [(5, 24), (2, 35, 24)])
def test_a_residual_before_and_an_activation_after(everywhere, shape, activation):
    x, other, gamma = random(shape), random(shape, seed=1), random((24,), seed=2)
    function, pixel_axes = acl.Activation(activation), len(shape) - 2
    options = {"statistics": Statistics(1e-5, True, pixel_axes, groups=2), "activation": function}

    def both(layer, **backend):
        run = functools.partial(layer, **backend)
        return run(x, other), jax.grad(lambda *a: jnp.sin(run(*a)).sum(), (0, 1))(x, other)

    want = both(lambda a, b: function(written(a + b, gamma, 0, 2, pixel_axes)))
    ours = functools.partial(both, lambda a, b, **k: standardize(a, gamma, None, b, **options, **k))
    for got in everywhere(ours):
        assert_close(got, want, 2e-5)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "NDHWC", "NCDHW"])
def test_layouts(everywhere, layout):
    x, gamma = random((2, *(3, 4, 5)[5 - len(layout) :], 6)), random((6,), seed=1)
    axis = -1 if layout.endswith("C") else 1

    def run(x, backend):
        options = {"gamma": gamma, "layout": layout, "backend": backend}
        both = acl.group_norm(x, 2, **options), acl.instance_norm(x, **options)
        return [jnp.moveaxis(each, axis, -1) for each in both]

    want = [exact(x, gamma, 0, groups, len(layout) - 2) for groups in (2, 6)]
    for got in everywhere(run, np.moveaxis(x, -1, axis)):
        assert_close(got, want)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_halves_have_float32_statistics_over_several_axes(everywhere, dtype):
    x, gamma = (300 * random((3, 4, 5))).astype(dtype), random((4, 5), seed=1)
    want = exact(x.reshape(3, 20), gamma.ravel(), 0).reshape(x.shape)
    for got in everywhere(functools.partial(acl.layer_norm, gamma=gamma, axis=(1, -1)), x):
        assert got.dtype == dtype
        assert_close(got, want, float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("shape", [(0, 2, 2, 4), (1, 0, 2, 4), (1, 2, 2, 0)])
def test_empty(shape):
    x = np.zeros(shape, "f4")
    assert acl.layer_norm(x).shape == acl.instance_norm(x).shape == shape
    assert acl.group_norm(x, 2).shape == shape


IMAGES = np.ones((1, 2, 3, 4), "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: acl.layer_norm(IMAGES, axis=1), "layer_norm: axis must name the last"),
        (lambda: acl.layer_norm(IMAGES, axis=(-1, 3)), "axis must name"),
        (lambda: acl.layer_norm(np.float32(1)), "axis must name"),
        (lambda: acl.layer_norm(IMAGES, gamma=np.ones(3, "f4")), r"gamma must have shape \(4,\)"),
        (lambda: acl.rms_norm(IMAGES, epsilon=-1), "epsilon must not be negative"),
        (lambda: acl.rms_norm(IMAGES.astype(int)), "x must hold floats"),
        (lambda: acl.group_norm(IMAGES, 3), "4 channels, which groups=3 does not divide"),
        (lambda: acl.group_norm(IMAGES, 0), "groups must be at least 1"),
        (lambda: acl.instance_norm(IMAGES[0], layout="NDHWC"), "rank 4 or more"),
        (lambda: acl.instance_norm(IMAGES, beta=np.ones((1, 4), "f4")), "beta must have shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(acl.ValidationError, match=message):
        jax.eval_shape(call)


@pytest.mark.peers
def test_equals_pytorch(everywhere):
    import torch
    import torch.nn.functional as functional

    x, gamma, beta = random((2, 12, 5, 12)) + 3, random((12,), seed=1), random((12,), seed=2)
    tensor, affine = torch.tensor(x), {"weight": torch.tensor(gamma), "bias": torch.tensor(beta)}
    want = [
        functional.layer_norm(tensor, (12,), **affine),
        functional.rms_norm(tensor, (12,), affine["weight"], 1e-6),
        functional.group_norm(tensor, 3, **affine),
        functional.instance_norm(tensor, **affine),
    ]

    def run(x, backend):
        options = {"gamma": gamma, "beta": beta, "backend": backend}
        return [
            acl.layer_norm(x, **options),
            acl.rms_norm(x, gamma=gamma, backend=backend),
            acl.group_norm(x, 3, layout="NCHW", **options),
            acl.instance_norm(x, layout="NCHW", **options),
        ]

    for got in everywhere(run, x):
        assert_close(got, [each.numpy() for each in want])


VECTORS = random((8,), seed=1), random((8,), seed=2)


class TestContract(Contract):
    examples = (
        Example(
            "layer_norm",
            lambda x, gamma, beta, **k: acl.layer_norm(x, gamma=gamma, beta=beta, **k),
            (random((8, 3, 8)), *VECTORS),
            written,
            differentiable=(0, 1, 2),
        ),
        Example(
            "group_norm",
            lambda x, g, b, **k: acl.group_norm(x, 2, gamma=g, beta=b, activation="silu", **k),
            (random((8, 4, 3, 8)), *VECTORS),
            lambda *args: jax.nn.silu(written(*args, 2, 2)),
            differentiable=(0, 1, 2),
        ),
    )
