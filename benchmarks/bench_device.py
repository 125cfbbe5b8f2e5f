"""Unchanged programs on the OpenCL device, beside XLA on the same GPU through CUDA."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import acl_jax as acl
from benchmarks.gpu_harness import gpu_backends
from benchmarks.harness import (
    Contender,
    milliseconds,
    race,
    random,
    ratio,
    require_agreement,
    selected,
)
from benchmarks.report import Table
from examples.resnet import ResNet18, ResNet50
from examples.vit import ViT
from tests.support.models import MobileNetV2, seeded

BATCH, STREAM = 32, 1000
TRAINED = {
    "ResNet-18": (ResNet18, "0.8x"),
    "ResNet-50": (ResNet50, "0.8x"),
    "ViT-S/16": (functools.partial(ViT, 384), "0.8x"),
    "MobileNetV2": (MobileNetV2, "1x"),
}
INFERRED = {"ResNet-50": ResNet50, "ViT-B/16": ViT}
_OPTIMIZER = optax.adam(1e-4)
_COLUMNS = ["ms", "XLA ms", "Over XLA", "Over XLA at its default precision", "Target"]


def start(model: Any) -> tuple[Any, Any]:
    """Seeded variables and the optimizer's state, on the host."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), random((1, 224, 224, 3)))
    variables = jax.device_get(seeded(shapes))
    state = jax.eval_shape(_OPTIMIZER.init, shapes["params"])
    return variables, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state)


def adam_step(model: Any) -> Callable[..., Any]:
    def step(variables: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        def loss(params: Any) -> Any:
            training = {"train": True} if "batch_stats" in variables else {}
            logits, statistics = model.apply(
                variables | {"params": params}, images, mutable="batch_stats", **training
            )
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, labels
            ).mean(), statistics

        (value, statistics), gradient = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, state = _OPTIMIZER.update(gradient, state)
        return (
            {"params": optax.apply_updates(variables["params"], updates), **statistics},
            state,
            value,
        )

    return jax.jit(step, donate_argnums=(0, 1))


def _compile(function: Any, device: Any, precision: str, *args: Any) -> tuple[Any, list[Any]]:
    arrays = jax.device_put(list(args), device)
    with jax.default_matmul_precision(precision):
        return function.lower(*arrays).compile(), arrays


def _training(model: Any, device: Any, precision: str) -> Contender:
    batch = random((BATCH, 224, 224, 3)), np.arange(BATCH, dtype=np.int32)
    step, arrays = _compile(adam_step(model), device, precision, *start(model), *batch)

    def run() -> Any:
        *arrays[:2], loss = step(*arrays)
        jax.block_until_ready(jax.tree.leaves(arrays[0])[0])
        return loss

    return run


def _inference(model: Any, batch: int, device: Any, precision: str) -> Contender:
    given = start(model)[0], random((batch, 224, 224, 3))
    predict, arrays = _compile(jax.jit(model.apply), device, precision, *given)
    return lambda: predict(*arrays).block_until_ready()


def _compare(table: Table, name: str, make: Callable[[Any, str], Contender], target: str) -> None:
    cuda = jax.devices("cuda")[0]
    contenders = {
        "ours": make(acl.jax_device(), "highest"),
        "XLA": make(cuda, "highest"),
        "default": make(cuda, "default"),
    }
    twice = ([np.asarray(contenders[each]()) for _ in range(2)] for each in ("ours", "XLA"))
    require_agreement(name, *twice, 1e-2)  # a second loss depends on the first step's gradients
    times = race(contenders)
    ratios = ratio(times, "XLA"), ratio(times, "default")
    table.row(name, milliseconds(times["ours"]), milliseconds(times["XLA"]), *ratios, target)


def _stream(device: Any) -> Contender:
    add, first = jax.jit(lambda x: x + 1), jax.device_put(np.zeros(16, np.float32), device)
    return lambda: functools.reduce(lambda x, _: add(x), range(STREAM), first).block_until_ready()


def first_step() -> None:
    """Prints the seconds from `init` to the end of ResNet-18's first step."""
    model, images = ResNet18(), random((BATCH, 224, 224, 3))
    with jax.default_device(acl.jax_device()):
        began = time.perf_counter()
        variables = model.init(jax.random.key(0), images)
        state = _OPTIMIZER.init(variables["params"])
        jax.block_until_ready(adam_step(model)(variables, state, images, np.arange(BATCH)))
    print(time.perf_counter() - began)


def _time_first_steps(table: Table) -> None:
    command = [sys.executable, "-c", "from benchmarks.bench_device import *; first_step()"]
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("ACL_JAX_CACHE_DIR", "CUDA_CACHE_PATH"), folder)
        for cache, target in ("empty", "45 s"), ("warm", "8 s"):
            seconds = subprocess.check_output(
                command, env=os.environ | caches | {"JAX_PLATFORMS": "cpu"}
            )
            table.row(f"ResNet-18's first step, {cache} cache", f"{float(seconds):.1f} s", target)


def main() -> None:
    if gpu_backends() != ["opencl", "cuda"]:
        print("\nThe OpenCL device: this needs a GPU that both OpenCL and JAX see.")
        return
    table = Table(
        f"A step of Adam at batch {BATCH}, beside XLA in true float32", ["Model", *_COLUMNS]
    )
    for name, (model, target) in TRAINED.items():
        if selected(f"training {name}"):
            _compare(table, name, functools.partial(_training, model()), target)
    table = Table("Inference, with the weights as arguments", ["Model", *_COLUMNS])
    for name, inferred in INFERRED.items():
        for batch in (n for n in (1, BATCH) if selected(f"inference {name} batch {n}")):
            _compare(
                table,
                f"{name}, batch {batch}",
                functools.partial(_inference, inferred(), batch),
                "1x",
            )
    table = Table("Overheads", ["Work", "Time", "Target"])
    if selected("stream"):
        seconds = race({"ours": _stream(acl.jax_device())})["ours"] / STREAM
        table.row("A jitted `x + 1`, in a stream", f"{seconds * 1e6:.1f} µs", "50 µs")
    if selected("first step"):
        _time_first_steps(table)
