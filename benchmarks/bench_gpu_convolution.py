"""Convolution kernels on a GPU: dense against the multiply-add limit, depthwise against a copy."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

import acl_jax as acl
from acl_jax.backends.opencl import devices
from benchmarks.gpu_harness import copy_bandwidth, gpu_backends, home, kernel_seconds
from benchmarks.harness import milliseconds, random, require_agreement, selected
from benchmarks.report import Table

# batch, side, channels, filters, window, stride
DENSE = [
    (32, 64, 256, 256, 3, 1),
    (32, 56, 64, 64, 3, 1),
    (32, 28, 128, 128, 3, 1),
    (32, 14, 256, 256, 3, 1),
    (32, 7, 512, 512, 3, 1),
    (32, 28, 512, 256, 1, 1),
    (8, 100, 96, 200, 5, 2),
    (32, 224, 3, 64, 7, 2),
]
# batch, side, channels, window, stride
DEPTHWISE = [
    (32, 224, 64, 3, 1),
    (32, 224, 64, 3, 2),
    (32, 112, 96, 3, 1),
    (32, 112, 96, 3, 2),
    (32, 56, 144, 3, 1),
    (32, 112, 96, 5, 1),
    (32, 112, 96, 5, 2),
    (32, 56, 192, 7, 1),
]


def fma_limit() -> float:
    """Floating-point operations per second."""
    session, rounds = devices.session("0"), 64
    cl, items = session.cl, 8192 * session.target.units
    queue = cl.CommandQueue(
        session.context, properties=cl.command_queue_properties.PROFILING_ENABLE
    )
    source = Path(__file__).with_name("fma_limit.cl").read_text()
    spin = cl.Kernel(cl.Program(session.context, source).build(), "spin")
    arguments = (
        cl.Buffer(session.context, cl.mem_flags.WRITE_ONLY, 4 * items),
        np.float32(0.5),
        np.int32(rounds),
    )
    events = [spin(queue, (items,), None, *arguments) for _ in range(5)]
    queue.finish()
    return 2e9 * 4096 * rounds * items / min(e.profile.end - e.profile.start for e in events)


def _seconds(
    op: Any, x: tuple[int, ...], w: tuple[int, ...], stride: int
) -> tuple[list[float], int]:
    """The kernel time on each back end, and the size of the result."""
    layer = functools.partial(op, stride=stride, padding="SAME", activation="relu")
    image, weights = random((1, *x[1:])), (random(w, seed=1), random(w[-1:], seed=2))
    with jax.default_device(home("cpu")):
        want = np.asarray(layer(image, *weights, backend="cpu"))
    times = []
    for backend in gpu_backends():
        with jax.default_device(home(backend)):
            require_agreement(backend, layer(image, *weights, backend=backend), want, 1e-4)
        times.append(kernel_seconds(backend, layer, jax.ShapeDtypeStruct(x, np.float32), *weights))
    return times, x[0] * want.size


def main() -> None:
    if "opencl" not in gpu_backends():
        print("\nGPU convolution: there is no GPU.")
        return
    columns = [f"{name} {what}" for name in gpu_backends() for what in ("ms", "share")]
    limit = fma_limit()
    table = Table(
        f"Dense convolution (target: 50% of {limit / 1e12:.1f} TFLOP/s)", ["Layer", *columns]
    )
    for n, side, channels, filters, k, stride in DENSE:
        if selected(name := f"{k}x{k}/{stride} {n}x{side}x{side}x{channels} to {filters}"):
            times, size = _seconds(
                acl.conv2d, (n, side, side, channels), (k, k, channels, filters), stride
            )
            table.row(name, *_cells(times, 2 * size * k * k * channels / limit))
    copy = copy_bandwidth()
    table = Table(
        f"Depthwise convolution (target: 80% of {copy / 1e12:.2f} TB/s)", ["Layer", *columns]
    )
    for n, side, channels, k, stride in DEPTHWISE:
        if selected(name := f"depthwise {k}x{k}/{stride} {n}x{side}x{side}x{channels}"):
            times, size = _seconds(
                acl.depthwise_conv2d, (n, side, side, channels), (k, k, channels), stride
            )
            table.row(name, *_cells(times, 4 * (size + n * side * side * channels) / copy))


def _cells(times: list[float], floor: float) -> list[str]:
    return [cell for time in times for cell in (milliseconds(time), f"{floor / time:.0%}")]
