"""`accelerate` finds the norms, their gradients and softmax, and leaves their near misses alone."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from acl_jax.graph import cost
from tests.support import assert_close, random
from tests.support.graphs import cases, check, conv, with_gradient
from tests.support.models import flax_nnx

IMAGES = random((2, 3, 5, 8)) + 1
GAMMA, BETA = random((8,), seed=1), random((8,), seed=2)
WEIGHTS = random((3, 3, 8, 8), seed=3) / 8


def linen(module):
    return lambda x, gamma, beta: module.apply({"params": {"scale": gamma, "bias": beta}}, x)


def from_nnx(x, gamma, beta):
    nnx = flax_nnx()
    module = nnx.LayerNorm(8, rngs=nnx.Rngs(0))
    module.scale[...], module.bias[...] = gamma, beta
    return module(x)


def equinox(module, vmaps):
    def run(x, gamma, beta):
        layer = eqx.tree_at(lambda m: (m.weight, m.bias), module, (gamma, beta))
        for _ in range(vmaps):
            layer = jax.vmap(layer)
        return layer(x)

    return run


def as_keras(x, gamma, beta):
    inverse = lax.rsqrt(x.var(-1, keepdims=True) + 1e-3) * gamma
    return x * inverse + (-x.mean(-1, keepdims=True) * inverse + beta)


def centred(x, axis=-1):
    return x - x.mean(axis, keepdims=True)


def standardized(x, axis=-1, **options):
    return centred(x, axis) / jnp.sqrt(x.var(axis, keepdims=True, **options) + 1e-5)


def as_pytorch_group_norm(x, gamma, beta):
    planes = conv(x, WEIGHTS).transpose(0, 3, 1, 2)
    normal = standardized(planes.reshape(len(x), 2, -1)).reshape(planes.shape)
    return (normal * gamma[:, None, None] + beta[:, None, None]).transpose(0, 2, 3, 1)


def mean_square(x):
    return (x * x).mean(-1, keepdims=True)


SPELLINGS = {
    "linen": (linen(nn.LayerNorm()), "layer norm"),
    "linen, two passes": (linen(nn.LayerNorm(use_fast_variance=False)), "layer norm"),
    "linen, whole images": (linen(nn.LayerNorm(reduction_axes=(1, 2, 3))), "group norm"),
    "linen rms": (linen(nn.RMSNorm()), "rms norm"),
    "linen group": (linen(nn.GroupNorm(2)), "group norm"),
    "linen instance": (linen(nn.InstanceNorm()), "instance norm"),
    "nnx": (from_nnx, "layer norm"),
    "equinox": (equinox(eqx.nn.LayerNorm(8), 3), "layer norm"),
    "equinox rms": (equinox(eqx.nn.RMSNorm(8), 3), "rms norm"),
    "keras": (as_keras, "layer norm"),
    "jax.nn": (lambda x, g, b: jax.nn.standardize(x) * g + b, "layer norm"),
    "division": (lambda x, g, b: g * standardized(x) + b, "layer norm"),
    "unbiased": (lambda x, g, b: standardized(x, ddof=1) * g - b, "layer norm"),
    "power": (lambda x, g, b: x * (mean_square(x) + 1e-6) ** -0.5 * (1 + g), "rms norm"),
    "unit length": (lambda x, g, b: x * lax.rsqrt((x**2).sum(-1)[..., None] + 1), "rms norm"),
    "several axes": (lambda x, g, b: standardized(x, (2, 3)), "layer norm"),
    "no gamma": (lambda x, g, b: standardized(x, (1, 2)), "instance norm"),
    "pytorch group": (as_pytorch_group_norm, "group norm"),
}


@cases(("function", "name"), SPELLINGS)
def test_spellings(function, name):
    layers, left = check(function, IMAGES, GAMMA, BETA)
    assert layers[-1] == name
    assert not left & {"reduce_sum", "transpose", name}


@cases(("function", "name"), SPELLINGS)
def test_written_gradients(function, name):
    def step(*args):
        result, pull_back = jax.vjp(lambda x, *rest: x + function(x, *rest), *args)
        return result, pull_back(jnp.cos(result))

    layers, left = check(step, IMAGES, GAMMA, BETA, gradient=False)
    assert {name, f"gradient of {name}"} <= set(layers)
    assert not left & {"rsqrt", "sqrt", "pow"}


def test_a_written_gradient_can_be_differentiated():
    layers, _ = check(with_gradient(linen(nn.GroupNorm(2))), IMAGES, GAMMA, BETA)
    assert layers == ["group norm", "gradient of group norm"]


def shifted_mean(x):
    mean = jnp.roll(x.mean(-1, keepdims=True), 1, 1)
    return (x - mean) * lax.rsqrt(mean_square(x) - mean**2 + 9)


NEAR_MISSES = {
    "epsilon outside the root": lambda x: centred(x) / (x.std(-1, keepdims=True) + 0.1),
    "not centred": lambda x: x / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5),
    "other axes": lambda x: centred(x, 2) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5),
    "wrong count": lambda x: (x - x.sum(-1)[..., None] / 7) / jnp.sqrt(x.var(-1)[..., None] + 1),
    "transposed": lambda x: centred(x) * lax.rsqrt(x.var(-1).swapaxes(1, 2)[..., None] + 1),
    "another row's mean": shifted_mean,
    "stopped": lambda x: centred(x) * lax.rsqrt(lax.stop_gradient(x.var(-1))[..., None] + 1),
    "floor": lambda x: centred(x) * lax.rsqrt(jnp.maximum(x.var(-1), 0.9)[..., None]),
    "negative epsilon": lambda x: x * lax.rsqrt(mean_square(x + 3) - 1),
    "rounded": lambda x: x * lax.rsqrt(mean_square(x).astype(jnp.bfloat16).astype("f4") + 1),
    "returned": lambda x: (x * (root := lax.rsqrt(mean_square(x) + 1)), root),
    "batch norm": lambda x: standardized(x, (0, 1, 2)),
}


@pytest.mark.parametrize("function", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses(function):
    layers, _ = check(function, random((2, 4, 4, 8)) + 1)
    assert not [name for name in layers if " norm" in name]


def test_a_wrong_gradient_keeps_its_own_values():
    def step(x, change):
        normal = x * (root := lax.rsqrt(mean_square(x) + 1))
        return normal, root * (change - 2 * normal * (change * normal).mean(-1, keepdims=True))

    assert check(step, IMAGES, random(IMAGES.shape, seed=4), gradient=False)[0] == []


def test_what_differs_between_samples_stays_after_the_norm():
    layers, left = check(
        lambda x, s: standardized(x) * s[:, None, None] + x, IMAGES, IMAGES[:, 0, 0]
    )
    assert (layers, left) == (["layer norm"], {"mul", "add"})


@pytest.mark.parametrize("activation", [jax.nn.silu, lambda x: jnp.maximum(x, 0)])
def test_the_residual_before_and_the_activation_after(activation, family):
    with acl.use_backend(family):
        norm = linen(nn.GroupNorm(4))
        layers, left = check(lambda x, y: activation(norm(x + y, GAMMA, BETA)), IMAGES, IMAGES**2)
    name = "silu" if activation is jax.nn.silu else "relu"
    assert family in ("xla", "cuda") or (layers, left) == (
        [f"residual, then group norm + {name}"],
        set(),
    )


def test_a_large_mean_is_more_accurate_than_the_model():
    x = random((4, 8)) + np.float32(3000)
    got = jax.jit(acl.accelerate(linen(nn.LayerNorm(1e-5))))(x, GAMMA, BETA)
    wide = np.float64(x)
    assert_close(got, centred(wide) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5) * GAMMA + BETA)


def test_bfloat16():
    function = linen(nn.LayerNorm(dtype=jnp.bfloat16))
    args = IMAGES.astype(jnp.bfloat16), GAMMA, BETA
    fast = acl.accelerate(function)
    assert [row.computes for row in acl.explain(fast, *args).layers] == ["layer norm"]
    got = jax.jit(fast)(*args)
    assert got.dtype == jnp.bfloat16
    assert_close(got, function(*args), 1e-2)


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(name, axis):
    layers, left = check(lambda x: getattr(jax.nn, name)(x, axis), IMAGES)
    assert (layers, left) == ([name.replace("_", " ")], set())


def test_explain_names_what_stays_in_xla(monkeypatch):
    def function(x):
        masked = jax.nn.softmax(x, where=np.arange(8) > 2)
        return masked, jax.nn.softmax(standardized(x)), jax.nn.softmax(x)

    monkeypatch.setattr(cost, "every_layer_pays", False)
    monkeypatch.setattr(cost, "CALL", 0)
    rows = acl.explain(function, random((300, 8))[:, :1].repeat(8, 1)).left
    assert ("softmax", "no kernel for this form of it") in {(r.primitive, r.reason) for r in rows}
    assert not {"sub", "div", "exp"} & {row.primitive for row in rows}
