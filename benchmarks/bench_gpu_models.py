"""Whole models from host array to host array: OpenCL beside XLA with cuDNN in true float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import acl_jax as acl
from benchmarks.gpu_harness import gpu_backends, home
from benchmarks.harness import (
    Contender,
    Table,
    milliseconds,
    race,
    random,
    ratio,
    require_agreement,
    selected,
)

MODELS = ("ResNet-50", "ResNet-18", "MobileNetV2")
BATCHES = (1, 32)


def _host_to_host(function: Callable[..., Any], x: np.ndarray, backend: str) -> Contender:
    sharding = jax.sharding.SingleDeviceSharding(home(backend))
    with jax.default_matmul_precision("highest"), jax.default_device(home(backend)):
        compiled = jax.jit(function, in_shardings=sharding).lower(x).compile()
    return lambda: np.asarray(compiled(x))


def main() -> None:
    if gpu_backends() != ["opencl", "cuda"]:
        print("\nGPU models: these need a GPU that both OpenCL and JAX see.")
        return
    from benchmarks.bench_models import twins

    table = Table(
        "Whole models, host to host (target: ResNet-50 no slower than XLA)",
        ["Model", "Batch", "OpenCL ms", "float16 storage ms", "XLA ms", "Over XLA"],
    )
    for name in MODELS:
        for batch in (n for n in BATCHES if selected(f"{name} batch {n}")):
            _, model, variables = twins(name)
            predict, x = (
                functools.partial(model.apply, jax.device_get(variables)),
                random((batch, 224, 224, 3)),
            )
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
