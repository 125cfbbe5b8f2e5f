"""Which way of using `accelerate` is faster, and `accelerate_keras` beside plain Keras."""

from __future__ import annotations

import functools
import os
from typing import Any

import jax
import numpy as np

import acl_jax as acl
from benchmarks.bench_models import jax_steps, twins
from benchmarks.harness import (
    Contender,
    jitted,
    milliseconds,
    race,
    random,
    ratio,
    require_agreement,
    selected,
)
from benchmarks.report import Table
from tests.support import models

LIBRARIES = {"resnet": "Flax linen", "convnext": "Flax NNX", "unet": "Equinox"}
BATCH = 8


def _compare(table: Table, name: str, runs: dict[str, Contender], tolerance: float = 1e-3) -> None:
    ours, *others = (jax.tree.leaves(run())[0] for run in runs.values())
    for theirs in others:
        require_agreement(name, ours, theirs, tolerance)
    times = race(runs)
    table.row(name, milliseconds(times["ours"]), *(ratio(times, key) for key in list(runs)[1:]))


def _gradient(apply: Any) -> Any:
    return jax.value_and_grad(lambda weights, x: (apply(weights, x) ** 2).mean())


def _serving() -> None:
    table = Table("Serving at batch 1, weights closed over", ["Model", "ms", "As arguments"])
    for name in filter(selected, LIBRARIES):
        model = models.MODELS[name](full=True)
        x = model.batch(1)
        runs = {
            "ours": jitted(acl.accelerate(functools.partial(model.apply, model.weights)), x),
            "arguments": jitted(acl.accelerate(model.apply), model.weights, x),
        }
        _compare(table, f"{name}, {LIBRARIES[name]}", runs)


def _training() -> None:
    title = f"Training at batch {BATCH}, with the model accelerated"
    table = Table(title, ["Model", "ms", "The whole step accelerated"])
    for name in filter(selected, ("ResNet-18", "MobileNetV2")):
        _, module, variables = twins(name)
        batch = random((BATCH, 224, 224, 3)), np.arange(BATCH)
        steps = {
            "ours": models.training_step(acl.accelerate(module.apply)),
            "whole": acl.accelerate(models.training_step(module.apply)),
        }
        runs = {key: jax_steps(step, variables, *batch) for key, step in steps.items()}
        _compare(table, f"{name}, with batch norm", runs)
    for name in filter(selected, ("convnext", "unet")):
        model = models.MODELS[name](full=True)
        arguments = model.weights, model.batch(BATCH)
        runs = {
            "ours": jitted(_gradient(acl.accelerate(model.apply)), *arguments),
            "whole": jitted(acl.accelerate(_gradient(model.apply)), *arguments),
        }
        _compare(table, f"{name}, {LIBRARIES[name]}", runs)


def _keras() -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    title = f"Keras, {BATCH} images (target: predict within 1.3x of closing over the weights)"
    table = Table(title, ["Work", "ms", "Plain Keras", "Closed over"])
    x, labels = random((BATCH, 224, 224, 3)), np.arange(BATCH)
    for name in filter(selected, ("ResNet50", "MobileNetV2")):
        fast, plain = (getattr(keras.applications, name)(weights=None) for _ in range(2))
        fast.set_weights(plain.get_weights())
        pair = {"ours": acl.accelerate_keras(fast), "plain": plain}
        runs = {k: functools.partial(m.predict, x, verbose=0) for k, m in pair.items()}
        runs["closed"] = jitted(acl.accelerate(functools.partial(plain, training=False)), x)
        _compare(table, f"{name}, predict", runs)
        for model in pair.values():
            model.compile("sgd", "sparse_categorical_crossentropy")
        runs = {k: functools.partial(m.train_on_batch, x, labels) for k, m in pair.items()}
        _compare(table, f"{name}, a step of fit", runs)


def main() -> None:
    _serving()
    _training()
    _keras()
