"""Each recipe of the manual trains and serves as it does without acl_jax, on our kernels."""

import os
import re

import equinox as eqx
import haiku as hk
import jax
import numpy as np
import pytest

import acl_jax as acl
from tests.project.test_docs import Model
from tests.support import ROOT, assert_close, random
from tests.support.models import flax_nnx

os.environ["KERAS_BACKEND"] = "jax"
SHARED, *SECTIONS = (ROOT / "docs/recipes.md").read_text().split("\n## ")
RECIPES = dict(section.split("\n", 1) for section in SECTIONS)
IMAGES, KEY = random((4, 8, 8, 4)), jax.random.key(0)


def linen():
    return {"model": Model(), "variables": Model().init(KEY, IMAGES)}


def nnx():
    nnx = flax_nnx()
    rngs = nnx.Rngs(0)
    body = nnx.Conv(4, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, momentum=0.5, rngs=rngs), nnx.relu
    return {"model": nnx.Sequential(*body, lambda x: x.mean((1, 2)), nnx.Linear(8, 4, rngs=rngs))}


def equinox():
    def build():
        body = eqx.nn.Conv2d(8, 8, 3, key=KEY), eqx.nn.BatchNorm(8, "batch", mode="batch")
        pool = eqx.nn.Lambda(lambda x: jax.nn.relu(x).mean((1, 2)))
        return eqx.nn.Sequential([*body, pool, eqx.nn.Linear(8, 4, key=KEY)])

    return dict(zip(("model", "state"), eqx.nn.make_with_state(build)(), strict=True))


def haiku():
    @hk.transform_with_state
    def model(x, is_training):
        x = hk.BatchNorm(True, True, 0.5)(hk.Conv2D(8, 3)(x), is_training)
        return hk.Linear(4)(jax.nn.relu(x).mean((1, 2)))

    params, state = model.init(KEY, IMAGES, True)
    return {"model": model, "params": params, "state": state}


def keras():
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    body = layers.Conv2D(8, 3), layers.BatchNormalization(), layers.GlobalAveragePooling2D()
    head = layers.Dense(4, activation="softmax")
    return {"model": keras.Sequential([keras.Input(IMAGES.shape[1:]), *body, head])}


MODELS = {"Flax linen": linen, "Flax NNX": nnx, "Equinox": equinox, "Haiku": haiku, "Keras": keras}


def served_after_a_step(library):
    names = {"images": IMAGES, "labels": np.arange(4), **MODELS[library]()}
    for block in re.findall(r"```python\n(.*?)```", SHARED + RECIPES[library], re.S):
        exec(block, names)
    return names["serve"](IMAGES)


@pytest.mark.parametrize("library", RECIPES)
def test_the_recipe(library, cpu_kernels, monkeypatch):
    with acl.use_backend("cpu"):
        got = served_after_a_step(library)
    assert {"conv_weight_adjoint", "pack_panels"} <= set(cpu_kernels)
    for name in "accelerate", "accelerate_keras":
        monkeypatch.setattr(acl, name, lambda plain: plain)
    assert_close(got, served_after_a_step(library), 1e-4)
