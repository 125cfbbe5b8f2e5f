"""Transformers, diffusion, mobile and 3-D models, beside ONNX Runtime and OpenVINO.

All contenders run one ONNX file, which `onnx_port.py` writes as plain JAX for ours and for XLA.
"""

from __future__ import annotations

import functools
import warnings

import acl_jax as acl
from benchmarks import zoo
from benchmarks.bench_models import export_onnx, onnx_runners
from benchmarks.harness import jitted, milliseconds, race, ratio, require_agreement, selected
from benchmarks.onnx_port import port
from benchmarks.report import Table

TARGETS = dict.fromkeys(zoo.MODELS, 1.05) | {
    "DETR": 1.15,
    "Diffusion U-Net": 1.3,
    "DenseNet-121": 1.15,
    "3-D U-Net": 1.3,
    "R3D-18": 1.5,
}
TOLERANCE = 5e-4


def main() -> None:
    peers = "XLA", "ONNX Runtime", "OpenVINO"
    columns = ["Model", "ms", *peers, "The faster of those two", "Target"]
    table = Table("Inference, float32, batch 1, weights closed over", columns)
    for name in filter(selected, zoo.MODELS):
        with warnings.catch_warnings(action="ignore"):  # that tracing fixes the shapes
            model, x = zoo.build(name)
            exported = export_onnx(model, x)
        predict = port(exported)
        contenders = {"ours": jitted(acl.accelerate(predict), x), "XLA": jitted(predict, x)}
        runners = onnx_runners(exported)
        contenders |= {peer: functools.partial(run, x) for peer, run in runners.items()}
        for peer in peers:
            ours, theirs = contenders["ours"](), contenders[peer]()
            require_agreement(f"{name} against {peer}", ours, theirs, TOLERANCE)
        times = race(contenders)
        ratios = [ratio(times, peer) for peer in (*peers, min(runners, key=times.__getitem__))]
        table.row(name, milliseconds(times["ours"]), *ratios, f"{TARGETS[name]}x")
