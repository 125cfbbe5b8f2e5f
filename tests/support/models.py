"""Ordinary models in Flax linen, Flax NNX, Equinox and plain lax, with seeded weights.

Each function returns a `Model`: a small one for tests, or with `full=True` one to benchmark.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from acl_jax.compat import OLDEST_JAXLIB
from examples.resnet import ResNet

LEARNING_RATE = 0.01


class Model(NamedTuple):
    apply: Callable[..., Any]  # of the weights and a batch
    weights: Any
    image: tuple[int, ...]

    def batch(self, size, seed=0):
        return np.random.default_rng(seed).standard_normal((size, *self.image), np.float32)


def seeded(shapes, outputs_axis=-1):
    """Weights that keep activations near one. Some scales are negative, as trained ones are."""
    rng = np.random.default_rng(0)

    def fill(path, leaf):
        name = jax.tree_util.keystr(path)
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        values = rng.standard_normal(leaf.shape, np.float32)
        if "var" in name:
            values = 0.5 + np.abs(values)
        elif "bias" in name or "mean" in name:
            values *= 0.1
        elif leaf.ndim == 1:
            values = np.where(values < -0.8, -1, 1) * (0.8 + 0.1 * values)
        else:
            values *= (leaf.size / leaf.shape[outputs_axis]) ** -0.5
        return jnp.asarray(np.asarray(values, leaf.dtype))

    return jax.tree_util.tree_map_with_path(fill, shapes)


def from_linen(module, image):
    shapes = jax.eval_shape(module.init, jax.random.key(0), jnp.zeros((1, *image)))
    return Model(module.apply, seeded(shapes), image)


def resnet(full=False, **options):
    module = ResNet(**options) if full else ResNet((1, 1), classes=10, width=8, **options)
    return from_linen(module, (224, 224, 3) if full else (18, 22, 3))


class MobileNetV2(nn.Module):
    # Expansion, width, blocks and stride of each stage.
    stages: tuple = (
        *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
        *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
    )
    features: int = 1280
    classes: int = 1000
    dtype: Any = None

    @nn.compact
    def __call__(self, x, train=False):
        def unit(x, width, size=1, stride=1, groups=1):
            options = {"feature_group_count": groups, "use_bias": False, "dtype": self.dtype}
            x = nn.Conv(width, (size, size), stride, size // 2, **options)(x)
            return nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype)(x)

        x = nn.relu6(unit(x, 32, 3, 2))
        for expansion, width, blocks, stride in self.stages:
            for index in range(blocks):
                wide = x.shape[-1] * expansion
                y = nn.relu6(unit(x, wide)) if expansion > 1 else x
                y = unit(nn.relu6(unit(y, wide, 3, 1 if index else stride, wide)), width)
                x = x + y if index else y
        x = nn.relu6(unit(x, self.features))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))


def mobilenet(full=False, **options):
    if full:
        return from_linen(MobileNetV2(**options), (224, 224, 3))
    return from_linen(MobileNetV2(((1, 8, 1, 1), (3, 8, 2, 2)), 16, 10, **options), (16, 16, 3))


def flax_nnx():
    """NNX, or a skip if it asks for a name that a JAX newer than our oldest no longer has.

    NNX uses JAX's private names, so it can be broken for a while after a release of JAX.
    """
    try:
        from flax import nnx
    except ImportError as error:
        if jax.__version__ == OLDEST_JAXLIB or (error.name or "").partition(".")[0] != "jax":
            raise
        reason = f"Flax {flax.__version__} does not support JAX {jax.__version__}: {error}"
        pytest.skip(reason, allow_module_level=True)
    return nnx


def convnext(full=False):
    nnx = flax_nnx()
    from tests.support.nnx_models import ConvNeXt

    sizes = ((48, 96, 192, 384), (2, 2, 6, 2)) if full else ((6, 8), (1, 1))
    structure, shapes = nnx.split(nnx.eval_shape(lambda: ConvNeXt(*sizes, nnx.Rngs(0))))
    image = (224, 224, 3) if full else (24, 24, 3)
    return Model(lambda state, x: nnx.merge(structure, state)(x), seeded(shapes), image)


class UNet(eqx.Module):
    """Takes one CHW image. One level goes up by a transposed convolution and one by a resize."""

    convs: list
    norm: eqx.nn.GroupNorm
    up: eqx.nn.ConvTranspose2d
    activation: Callable

    def __init__(self, n, key):
        sizes = (3, n), (n, 2 * n), (2 * n, 4 * n), (4 * n, 2 * n), (3 * n, n)
        self.convs = [eqx.nn.Conv2d(*size, 3, padding=1, key=key) for size in sizes]
        self.convs += [eqx.nn.Conv2d(n, 2, 3, padding=1, padding_mode="REFLECT", key=key)]
        self.norm = eqx.nn.GroupNorm(2, 4 * n)
        self.up = eqx.nn.ConvTranspose2d(4 * n, 2 * n, 2, 2, key=key)
        self.activation = jax.nn.relu

    def __call__(self, x):
        fine = self.activation(self.convs[0](x))
        middle = self.activation(self.convs[1](eqx.nn.MaxPool2d(2, 2)(fine)))
        coarse = jax.nn.silu(self.norm(self.convs[2](eqx.nn.AvgPool2d(2, 2)(middle))))
        x = self.activation(self.convs[3](jnp.concatenate([middle, self.up(coarse)])))
        x = jax.image.resize(x, (len(x), *fine.shape[1:]), "bilinear")
        return self.convs[5](self.activation(self.convs[4](jnp.concatenate([x, fine]))))


def from_equinox(shapes, apply, image):
    weights, static = eqx.partition(seeded(shapes, outputs_axis=0), eqx.is_array)
    return Model(lambda weights, x: apply(eqx.combine(weights, static), x), weights, image)


def unet(full=False):
    shapes = eqx.filter_eval_shape(UNet, 32 if full else 4, jax.random.key(0))
    image = (3, 128, 128) if full else (3, 8, 12)
    return from_equinox(shapes, lambda model, x: jax.vmap(model)(x), image)


class Excited(eqx.Module):
    """Residual blocks with batch norm and squeeze-and-excite, on one CHW image."""

    stem: eqx.nn.Conv2d
    blocks: list
    head: eqx.nn.Linear

    def __init__(self, n, depth, key):
        self.stem = eqx.nn.Conv2d(3, n, 3, 2, "SAME", key=key)
        self.blocks = [
            (
                eqx.nn.Conv2d(n, n, 3, padding=1, use_bias=False, key=key),
                eqx.nn.BatchNorm(n, "batch", mode="ema", inference=True),
                eqx.nn.Linear(n, n, key=key),
            )
            for _ in range(depth)
        ]
        self.head = eqx.nn.Linear(n, 10, key=key)

    def __call__(self, x, state):
        x = eqx.nn.MaxPool2d(3, 2, 1)(jax.nn.hard_swish(self.stem(x)))
        for conv, norm, excite in self.blocks:
            y = jax.nn.leaky_relu(norm(conv(x), state)[0], 0.1)
            x = x + y * jax.nn.sigmoid(excite(y.mean((1, 2))))[:, None, None]
        return self.head(eqx.nn.AdaptiveAvgPool2d(1)(x).ravel())


def excited(full=False):
    sizes = (64, 4) if full else (5, 1)
    module, state = eqx.nn.make_with_state(Excited)(*sizes, jax.random.key(0))
    state = jax.tree.map(lambda x: x + 0.5 if x.dtype == jnp.float32 else x, state)

    def apply(model, x):
        return jax.vmap(lambda image: model(image, state), axis_name="batch")(x)

    shapes = eqx.filter_eval_shape(lambda: module)
    return from_equinox(shapes, apply, (3, 224, 224) if full else (3, 20, 20))


def _shapes(**sizes):
    return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in sizes.items()}


def dilated_head(full=False):
    """DeepLab's head, in NCHW."""
    wide, n, side = (256, 64, 33) if full else (6, 4, 6)
    rates = (1, 6, 12) if full else (1, 2, 3)

    def apply(weights, x):
        def unit(x, name, rate=1):
            y = lax.conv_general_dilated(x, weights[name], (1, 1), "SAME", None, (rate, rate))
            return jnp.maximum(y + weights["bias"][:, None, None], 0)

        branches = [unit(x, f"rate{i}", rate) for i, rate in enumerate(rates)]
        context = unit(x.mean((2, 3), keepdims=True), "context")
        branches.append(jnp.broadcast_to(context, branches[0].shape))
        y = unit(jnp.concatenate(branches, 1), "merge")
        return jax.image.resize(y, (len(x), n, 4 * side, 4 * side), "bilinear")

    kernels = {f"rate{i}": (n, wide, 3, 3) for i in range(3)}
    shapes = _shapes(**kernels, context=(n, wide, 1, 1), merge=(n, 4 * n, 1, 1), bias=(n,))
    return Model(apply, seeded(shapes, outputs_axis=0), (wide, side, side))


def scanned(full=False):
    """Separable blocks whose weights are stacked, under `scan` and `checkpoint`."""
    depth, n, side = (6, 64, 56) if full else (2, 5, 5)
    conv = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    @jax.checkpoint
    def block(x, w):
        y = conv(x, w["depthwise"], (1, 1), "SAME", feature_group_count=n)
        y = conv(jax.nn.gelu(y + w["bias"]), w["pointwise"], (1, 1), "SAME")
        return x + y, y[:, 0, 0]

    shapes = _shapes(depthwise=(depth, 3, 3, 1, n), pointwise=(depth, 1, 1, n, n), bias=(depth, n))
    return Model(lambda weights, x: lax.scan(block, x, weights), seeded(shapes), (side, side, n))


MODELS = {
    model.__name__: model
    for model in (resnet, mobilenet, convnext, unet, excited, dilated_head, scanned)
}


def training_step(apply):
    """One step of SGD for a linen classifier with batch norm: the new variables and the loss."""

    def loss(params, statistics, x, labels):
        variables = {"params": params, "batch_stats": statistics}
        logits, updates = apply(variables, x, train=True, mutable=("batch_stats",))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updates

    def step(variables, x, labels):
        params = variables["params"]
        differentiated = jax.value_and_grad(loss, has_aux=True)
        (value, updates), gradients = differentiated(params, variables["batch_stats"], x, labels)
        params = jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients)
        return {"params": params, **updates}, value

    return step


def quick_and_slow(*quick):
    """The names of all models as a test's parameters, of which `make test` runs only these."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in MODELS]
