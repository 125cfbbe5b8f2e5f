"""A CNN, a mobile net, a transformer and a 3-D net, and the README's chart of them.

Run it on the newest JAX, which is the fastest to compare with.
"""

from __future__ import annotations

import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import acl_jax as acl
from benchmarks import bench_models, bench_vit, zoo
from benchmarks.bench_models import export_onnx, frozen_pytorch, onnx_runners, openvino_runner
from benchmarks.chart import draw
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
from benchmarks.onnx_port import port
from benchmarks.report import Table

MODELS = "ResNet-50", "MobileNetV2", "ViT-B/16", "R3D-18"
LOWER = "ours, bfloat16", "OpenVINO, its default"
CHART = Path(__file__).parents[1] / "docs/models.png"


def _build(name: str) -> tuple[Any, np.ndarray, Any]:
    """A PyTorch module, its input, and a JAX function with its own input."""
    if name == "R3D-18":
        twin, x = zoo.build(name)
        return twin, x, (port(export_onnx(twin, x)), x)
    twin, model, variables = (
        bench_vit.twins("base") if name == "ViT-B/16" else bench_models.twins(name)
    )
    x = random((1, 224, 224, 3))
    return twin.eval(), np.moveaxis(x, -1, 1).copy(), (functools.partial(model.apply, variables), x)


def _contenders(name: str) -> dict[str, Contender]:
    twin, planes, (predict, x) = _build(name)
    exported = export_onnx(twin, planes)
    return {
        "ours": jitted(acl.accelerate(predict), x),
        "XLA": jitted(predict, x),
        "PyTorch": frozen_pytorch(twin, np.moveaxis(planes, 1, -1).copy()),
        **{key: functools.partial(run, planes) for key, run in onnx_runners(exported).items()},
        LOWER[0]: jitted(acl.accelerate(predict, precision="bfloat16"), x),
        LOWER[1]: functools.partial(openvino_runner(exported, None), planes),
    }


def main() -> None:
    panels, errors = {}, {}
    table = Table("Float32, batch 1, weights closed over", ["Model", "ms", *bench_models.PEERS])
    for name in filter(selected, MODELS):
        with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
            runs = _contenders(name)
        want = np.asarray(runs["XLA"]())
        for key, run in runs.items():
            got = np.asarray(run())
            require_agreement(f"{name}, {key}", got, want, 0.1 if key in LOWER else 5e-4)
            errors[name, key] = np.abs(got - want).max() / np.abs(want).max()
        times = panels[name] = race(runs)
        table.row(name, milliseconds(times["ours"]), *(ratio(times, p) for p in bench_models.PEERS))

    columns = ["Model", "Our bfloat16, ms", "Error", "OpenVINO's default, ms", "Error"]
    table = Table("Below float32", [*columns, "Our float32 over that", "Our bfloat16 over that"])
    for name, times in panels.items():
        cells = [c for key in LOWER for c in (milliseconds(times[key]), f"{errors[name, key]:.1e}")]
        table.row(name, *cells, *(f"{times[LOWER[1]] / times[k]:.2f}x" for k in ("ours", LOWER[0])))
    if len(panels) == len(MODELS):
        draw(panels, 1, CHART)
