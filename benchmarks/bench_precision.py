"""ViT-B and ResNet-50 below float32, beside PyTorch and OpenVINO, each with its error.

The error is the largest difference from our float32 result, over that result's largest value.
`taskset` chooses the threads.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import acl_jax as acl
from acl_jax.backends.cpu import isa, matrix_units
from benchmarks import zoo
from benchmarks.bench_models import BATCHES, export_onnx, jax_steps, openvino_runner
from benchmarks.bench_vit import training_step, twins
from benchmarks.harness import (
    Contender,
    jitted,
    milliseconds,
    race,
    random,
    require_agreement,
    selected,
    torch_module,
)
from benchmarks.onnx_port import port
from benchmarks.report import Table, note
from tests.support.models import LEARNING_RATE

TOLERANCES = {"float32": 1e-4, "bfloat16_3x": 1e-4, "bfloat16": 5e-2}
torch = torch_module()


def _resnet50() -> Any:
    import torchvision

    torch.manual_seed(0)
    return torchvision.models.resnet50()


MODELS = {"ViT-B/16": lambda: twins("base")[0], "ResNet-50": _resnet50}


def _pytorch(module: Any, x: np.ndarray, dtype: Any) -> Contender:
    own = copy.deepcopy(module).to(dtype, memory_format=torch.channels_last)
    images = torch.from_numpy(x).to(dtype, memory_format=torch.channels_last)
    return torch.inference_mode()(lambda: own(images).float().numpy())


def _contenders(module: Any, x: np.ndarray) -> Iterator[tuple[tuple[str, str], Contender]]:
    model = export_onnx(module, x)
    for precision in TOLERANCES:
        yield ("ours", precision), jitted(acl.accelerate(port(model), precision=precision), x)
    for precision, short in ("float32", "f32"), ("bfloat16", "bf16"):
        yield ("PyTorch", precision), _pytorch(module, x, getattr(torch, precision))
        if importlib.util.find_spec("openvino"):
            yield ("OpenVINO", precision), functools.partial(openvino_runner(model, short), x)


def _compare(table: Table, name: str, batch: int, runs: Mapping[Any, Contender]) -> None:
    results = {key: np.asarray(run(), np.float32) for key, run in runs.items()}
    want = results["ours", "float32"]
    for (who, precision), got in results.items():
        require_agreement(f"{name}, {who}, {precision}", got, want, TOLERANCES[precision])
    times = race(runs)
    for key, got in results.items():
        error = np.abs(got - want).max() / np.abs(want).max()
        slower = times[key] / times["ours", "bfloat16"]
        table.row(name, batch, *key, milliseconds(times[key]), f"{slower:.2f}x", f"{error:.1e}")


def _autocast_steps(module: Any, x: np.ndarray, labels: np.ndarray) -> Contender:
    optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE)
    images, wanted = torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(labels)

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(module(images), wanted)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _training(table: Table, batch: int) -> None:
    twin, model, variables = twins("small")
    x, labels = random((batch, 224, 224, 3)), np.arange(batch)
    runs = {("PyTorch", "bfloat16"): _autocast_steps(twin, x, labels)}
    for precision in "float32", "bfloat16":
        step = training_step(acl.accelerate(model.apply, precision=precision))
        runs["ours", precision] = jax_steps(step, variables, x, labels)
    _compare(table, "ViT-S training step", batch, runs)


def main() -> None:
    note("; ".join(matrix_units.summary(isa.load(isa.resolve("")))) + ".\n")
    table = Table(
        'Below float32 (targets with AMX: "bfloat16" 1.1x the faster peer in bfloat16, and 1x in '
        'training; "bfloat16_3x" 1.5x the fastest in float32. With AVX-512 BF16 alone: ViT-B 1.4x '
        "our float32)",
        ["Model", "Batch", "Run by", "Precision", "ms", "Over our bfloat16", "Error"],
    )
    for batch in BATCHES:
        for name in (name for name in MODELS if selected(f"{name} batch {batch}")):
            x = random((batch, *zoo.IMAGE[1:]))
            _compare(table, name, batch, dict(_contenders(MODELS[name]().eval(), x)))
        if selected(f"training batch {batch}"):
            _training(table, batch)
