"""ViT-B and ResNet-50 below float32, beside three peers, each with its error.

The error is the largest difference from our float32 result, over that result's largest value.
The weights are seeded. `taskset` chooses the threads.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import acl_jax as acl
from acl_jax.backends.cpu import isa, matrix_units
from benchmarks import zoo
from benchmarks.bench_int8_models import quantize_onnx
from benchmarks.bench_models import (
    BATCHES,
    export_onnx,
    frozen_pytorch,
    jax_steps,
    onnx_runtime_runner,
    openvino_module,
    openvino_runner,
)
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

TOLERANCES = {"float32": 1e-4, "bfloat16_3x": 1e-4, "bfloat16": 5e-2, "int8": 0.3}
Contenders = Iterator[tuple[tuple[str, str], Contender]]  # by who runs it, and in what precision
torch = torch_module()


def _resnet50() -> Any:
    import torchvision

    torch.manual_seed(0)
    module = torchvision.models.resnet50()
    for name, values in module.named_parameters():
        if name.endswith("bias"):  # equal ones are exported as one, which a quantizer then skips
            torch.nn.init.normal_(values, std=0.1)
    return module


MODELS = {"ViT-B/16": lambda: twins("base")[0], "ResNet-50": _resnet50}


def _float_contenders(module: Any, model: bytes, x: np.ndarray) -> Contenders:
    for precision in "float32", "bfloat16_3x", "bfloat16":
        yield ("ours", precision), jitted(acl.accelerate(port(model), precision=precision), x)
    for precision, short in ("float32", "f32"), ("bfloat16", "bf16"):
        own, dtype = copy.deepcopy(module), getattr(torch, precision)
        yield ("PyTorch", precision), frozen_pytorch(own, x.transpose(0, 2, 3, 1).copy(), dtype)
        yield ("OpenVINO", precision), functools.partial(openvino_runner(model, short), x)
    yield ("ONNX Runtime", "float32"), functools.partial(onnx_runtime_runner(model), x)


def _our_int8(model: bytes, seen: np.ndarray, is_transformer: bool) -> Any:
    """What is not in int8 may run in bfloat16, as OpenVINO has it by default."""
    predict = port(model)
    calibration = acl.calibrate(predict, [seen], progress=False, max_error=100)
    if is_transformer:  # as for the trained model, whose outliers seeded weights lack
        dense = tuple(name for name in calibration.layers if name.startswith("dense"))
        choices = dataclasses.replace(calibration.choices, by_row=dense)
        calibration = dataclasses.replace(calibration, choices=choices)
    return acl.accelerate(predict, calibration=calibration, precision="bfloat16")


def _quantize_for_openvino(model: bytes, seen: np.ndarray, is_transformer: bool) -> Any:
    openvino = openvino_module()
    import nncf

    # On seeded weights SmoothQuant gains no speed, and makes the error ten times as large.
    unsmoothed = nncf.AdvancedSmoothQuantParameters(convolution=-1, matmul=-1)
    with contextlib.redirect_stdout(io.StringIO()):  # progress bars
        return nncf.quantize(
            openvino.Core().read_model(model),
            nncf.Dataset([seen]),
            subset_size=1,
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(smooth_quant_alphas=unsmoothed),
        )


def _int8_contenders(model: bytes, x: np.ndarray, is_transformer: bool) -> Contenders:
    """Each by its own quantizer. ONNX Runtime's advice for transformers is the dynamic one."""
    seen = random(x.shape, seed=1)
    yield ("ours", "int8"), jitted(_our_int8(model, seen, is_transformer), x)
    run = openvino_runner(_quantize_for_openvino(model, seen, is_transformer), None)
    yield ("OpenVINO", "int8"), functools.partial(run, x)
    run = onnx_runtime_runner(quantize_onnx(model, None if is_transformer else [seen]))
    yield ("ONNX Runtime", "int8"), functools.partial(run, x)


def _inference(table: Table, name: str, batch: int) -> None:
    module, x = MODELS[name]().eval(), random((batch, *zoo.IMAGE[1:]))
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        model = export_onnx(module, x)
        runs = dict(_float_contenders(module, model, x))
    runs.update(_int8_contenders(model, x, name.startswith("ViT")))
    _compare(table, name, batch, runs)


def _compare(table: Table, name: str, batch: int, runs: Mapping[Any, Contender]) -> None:
    results = {key: np.asarray(run(), np.float32) for key, run in runs.items()}
    want = results["ours", "float32"]
    for (who, precision), got in results.items():
        require_agreement(f"{name}, {who}, {precision}", got, want, TOLERANCES[precision])
    times = race(runs)
    for key, got in results.items():
        error = np.abs(got - want).max() / np.abs(want).max()
        slower = times[key] / times["ours", key[1]]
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
        'training; "bfloat16_3x" 1.5x the fastest in float32; int8 1x the faster peer. With '
        "AVX-512 BF16 alone: ViT-B 1.4x our float32)",
        ["Model", "Batch", "Run by", "Precision", "ms", "Over ours", "Error"],
    )
    for batch in BATCHES:
        for name in (name for name in MODELS if selected(f"{name} batch {batch}")):
            _inference(table, name, batch)
        if selected(f"training batch {batch}"):
            _training(table, batch)
