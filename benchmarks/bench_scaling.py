"""How compiling, running and memory grow when the work is ten times the usual, and ten times that.

Each size is measured in a process of its own, so that its peak memory is its own.
"""

from __future__ import annotations

import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax

import acl_jax as acl
from benchmarks.harness import milliseconds, random, random_rois, selected
from benchmarks.report import Table

Problem = tuple[Any, ...]  # a function and its arguments
STEPS = acl.QuantizationInfo(0.1)


def _image(scale: int, channels: int = 64, dtype: Any = np.float32) -> np.ndarray:
    """Grows along both sides, since tables have a row for each."""
    height, width = {1: (1, 1), 10: (2, 5), 100: (10, 10)}[scale]
    return random((1, 224 * height, 224 * width, channels), dtype)


def _on_image(function: Callable[..., Any], *kind: Any) -> Callable[[int], Problem]:
    return lambda scale: (function, _image(scale, *kind))


def _on_rois(operator: Callable[..., Any]) -> Callable[[int], Problem]:
    def problem(scale: int) -> Problem:
        rois = random_rois(1000 * scale, 1, 50, 50)
        return lambda x, rois: operator(x, rois, 7), random((1, 50, 50, 256)), rois

    return problem


def _nms(scale: int) -> Problem:
    boxes, scores = random_rois(6000 * scale, 1, 800, 800)[:, 1:], random([6000 * scale])
    return lambda *arrays: acl.nms(*arrays, 0.7, max_output=300), boxes, scores


def _int8_convolution(x: jax.Array) -> Any:
    w = acl.QTensor(random((3, 3, 64, 64), np.int8), STEPS)
    return acl.conv2d(acl.QTensor(x, STEPS), w, out_quantization=acl.QuantizationInfo(9.0))


def _deep_model(scale: int) -> Problem:
    weights = [random((3, 3, 32, 32), seed=seed) / 200 for seed in range(50 * scale)]

    def model(x: jax.Array) -> jax.Array:
        for w in weights:
            y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(0.5 * y + w[0, 0, 0] + x)
        return x

    return acl.accelerate(model), random((1, 28, 28, 32))


PROBLEMS: dict[str, Callable[[int], Problem]] = {
    "XLA's x + 1, for comparison": _on_image(lambda x: x + 1),
    "pad": _on_image(lambda x: acl.pad(x, {1: 3, 2: 3}, "reflect")),
    "space_to_batch": _on_image(lambda x: acl.space_to_batch(x, 2)),
    "pool2d": _on_image(lambda x: acl.pool2d(x, "avg", 3, stride=2, padding=1)),
    "resize": _on_image(lambda x: acl.resize(x, (x.shape[1] * 4 // 3, x.shape[2] * 4 // 3))),
    "local_response_norm": _on_image(acl.local_response_norm),
    "conv2d": _on_image(lambda x: acl.conv2d(x, random((3, 3, 64, 64)))),
    "conv2d, gradient": _on_image(
        jax.grad(lambda x: (acl.conv2d(x, random((3, 3, 64, 64)), stride=2) ** 2).sum())
    ),
    "conv2d, int8": _on_image(_int8_convolution, 64, np.int8),
    "depthwise_conv2d": _on_image(lambda x: acl.depthwise_conv2d(x, random((3, 3, 64)))),
    "roi_pool": _on_rois(acl.roi_pool),
    "roi_align": _on_rois(acl.roi_align),
    "nms": _nms,
    "accelerate, 50 layers": _deep_model,
}


def _resident_bytes(field: str) -> int:
    """Linux only. `getrusage` would count the peak of the process that started this one."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _cpu_seconds(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def _measure(name: str, scale: int) -> tuple[float, float, int]:
    acl.pad(np.ones(1), 1).block_until_ready()  # starts XLA
    before = _resident_bytes("VmRSS")
    function, *arrays = jax.tree.map(
        lambda x: x if callable(x) else jax.device_put(x), PROBLEMS[name](scale)
    )
    compiling, executable = _cpu_seconds(lambda: jax.jit(function).lower(*arrays).compile())
    runs = [_cpu_seconds(lambda: jax.block_until_ready(executable(*arrays)))[0] for _ in range(7)]
    return compiling, min(runs), _resident_bytes("VmHWM") - before


def main() -> None:
    columns = "trace, plan and compile, CPU ms", "one call, CPU ms", "peak memory, MB"
    table = Table("At the usual size, and the growth with each tenfold step", ["", *columns])
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in filter(selected, PROBLEMS):
            sizes = [pool.apply(_measure, (name, scale)) for scale in (1, 10, 100)]
            shown = milliseconds, milliseconds, lambda size: f"{size / 1e6:.0f}"
            cells = zip(shown, *sizes, strict=True)
            table.row(name, *(f"{show(a)}, {b / a:.1f}x, {c / b:.1f}x" for show, a, b, c in cells))
