"""Whole models on a GPU: through OpenCL from host to host, and on JAX's own CUDA arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import acl_jax as acl
from benchmarks.gpu_harness import gpu_backends, home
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

MODELS = ("ResNet-50", "ResNet-18", "MobileNetV2", "ViT-B/16")
BATCHES = (1, 32)


def _host_to_host(function: Callable[..., Any], x: np.ndarray, backend: str) -> Contender:
    sharding = jax.sharding.SingleDeviceSharding(home(backend))
    with jax.default_matmul_precision("highest"), jax.default_device(home(backend)):
        compiled = jax.jit(function, in_shardings=sharding).lower(x).compile()
    return lambda: np.asarray(compiled(x))


def _cases(suffix: str) -> Iterator[tuple[str, int, Callable[..., Any], np.ndarray]]:
    from benchmarks.bench_models import twins
    from examples.vit import ViT

    for name in MODELS:
        for batch in (n for n in BATCHES if selected(f"{name} batch {n} {suffix}")):
            if name == "ViT-B/16":
                model = ViT()
                variables = jax.jit(model.init)(jax.random.key(0), random((1, 224, 224, 3)))
            else:
                _, model, variables = twins(name)
            predict = functools.partial(model.apply, jax.device_get(variables))
            yield name, batch, predict, random((batch, 224, 224, 3))


def _on_cuda() -> None:
    table = Table(
        "Whole models on CUDA arrays, with JAX's default precision (target: no slower than XLA)",
        ["Model", "Batch", "ms", "XLA ms", "Over XLA"],
    )
    for name, batch, predict, x in _cases("cuda"):
        contenders = {"ours": jitted(acl.accelerate(predict), x), "XLA": jitted(predict, x)}
        require_agreement(name, contenders["ours"](), contenders["XLA"](), 1e-2)  # TF32
        times = race(contenders)
        table.row(name, batch, *map(milliseconds, times.values()), ratio(times, "XLA"))


def _on_opencl() -> None:
    table = Table(
        "Whole models, host to host (targets: ResNet-50 1x XLA, ViT-B/16 0.9x)",
        ["Model", "Batch", "OpenCL ms", "float16 storage ms", "XLA ms", "Over XLA"],
    )
    for name, batch, predict, x in _cases("opencl"):
        fast = functools.partial(acl.accelerate, predict, backend="opencl")
        contenders = {
            "ours": _host_to_host(fast(), x, "opencl"),
            "float16": _host_to_host(fast(storage="float16"), x, "opencl"),
            "XLA": _host_to_host(predict, x, "cuda"),
        }
        want = contenders["XLA"]()
        require_agreement(name, contenders["ours"](), want, 1e-4)
        require_agreement(f"{name} in float16", contenders["float16"](), want, 2e-2)
        times = race(contenders)
        table.row(name, batch, *map(milliseconds, times.values()), ratio(times, "XLA"))


def main() -> None:
    if gpu_backends() != ["opencl", "cuda"]:
        print("\nGPU models: these need a GPU that both OpenCL and JAX see.")
        return
    _on_opencl()
    _on_cuda()
