"""Whole models under `acl.accelerate`, beside XLA, PyTorch, ONNX Runtime and OpenVINO.

`python -m benchmarks.bench_models --chart models.png` also draws them.
"""

from __future__ import annotations

import argparse
import copy
import functools
import io
import json
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import acl_jax as acl
from benchmarks.chart import draw
from benchmarks.harness import (
    THREADS,
    Contender,
    jitted,
    milliseconds,
    race,
    random,
    ratio,
    require_agreement,
    selected,
    torch_module,
)
from benchmarks.report import Table, record
from examples import resnet
from tests.support import models

torch = torch_module()

PEERS = ("XLA", "PyTorch", "ONNX Runtime", "OpenVINO")
TARGETS = {"ResNet-18": 1.4, "ResNet-50": 1.15, "MobileNetV2": 1.05}  # times the fastest peer
BATCHES = (1, 8)
TOLERANCE = 1e-4

Results = dict[tuple[str, int], dict[str, float]]


def _batches(row: str) -> list[int]:
    return [batch for batch in BATCHES if selected(f"{row} batch {batch}")]


@functools.cache
def twins(name: str) -> tuple[Any, Any, Any]:
    """torchvision's model with seeded weights, and a Flax module and variables that equal it."""
    import torchvision

    torch.manual_seed(0)
    known_as = {"ResNet-18": "resnet18", "ResNet-50": "resnet50", "MobileNetV2": "mobilenet_v2"}
    module = torchvision.models.get_model(known_as[name])
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.3, 0.8)
            torch.nn.init.uniform_(layer.bias, 0.0, 0.5)
    with torch.no_grad():  # statistics that fit the weights keep activations near one
        module(torch.randn(2, 3, 128, 128))
    if name == "MobileNetV2":
        return module.eval(), models.MobileNetV2(), _variables_in_order(module)
    state = {key: value.numpy().copy() for key, value in module.state_dict().items()}
    return module.eval(), *resnet.from_state_dict(state)


def _variables_in_order(module: Any) -> Any:
    """For a linen module whose layers are numbered in the order of the torch module's."""

    def each(kind: type) -> Any:
        found = (layer for layer in module.modules() if isinstance(layer, kind))
        return enumerate({k: v.numpy().copy() for k, v in f.state_dict().items()} for f in found)

    params, statistics = {}, {}
    for index, state in each(torch.nn.Conv2d):
        params[f"Conv_{index}"] = {"kernel": state["weight"].transpose(2, 3, 1, 0)}
    for index, state in each(torch.nn.Linear):
        params[f"Dense_{index}"] = {"kernel": state["weight"].T, "bias": state["bias"]}
    for index, state in each(torch.nn.BatchNorm2d):
        params[f"BatchNorm_{index}"] = {"scale": state["weight"], "bias": state["bias"]}
        statistics[f"BatchNorm_{index}"] = {key: state[f"running_{key}"] for key in ("mean", "var")}
    return jax.device_put({"params": params, "batch_stats": statistics})


def frozen_pytorch(module: Any, channels_last: np.ndarray, dtype: Any = None) -> Contender:
    """Frozen TorchScript in channels-last, which folds batch norm."""
    x = torch.from_numpy(channels_last).movedim(-1, 1).to(dtype=dtype)
    order = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    with torch.no_grad():
        frozen = torch.jit.freeze(torch.jit.trace(module.to(x.dtype, memory_format=order), x))
    run = torch.inference_mode()(lambda: frozen(x).float())
    run(), run()  # TorchScript optimizes on its second call
    return run


def export_onnx(module: Any, nchw: np.ndarray) -> bytes:
    file = io.BytesIO()
    torch.onnx.export(
        module, (torch.from_numpy(nchw),), file, input_names=["x"], opset_version=17, dynamo=False
    )
    return file.getvalue()


def _onnx_peers(module: Any, nchw: np.ndarray) -> dict[str, Contender]:
    runners = onnx_runners(export_onnx(module, nchw))
    return {name: functools.partial(run, nchw) for name, run in runners.items()}


def openvino_module() -> Any:
    for name in "openvino.tools.ovc", "openvino_telemetry":
        sys.modules[name] = None  # type: ignore[assignment]  # they send telemetry
    import openvino

    return openvino


def openvino_runner(model: Any, precision: str | None) -> Callable[[np.ndarray], np.ndarray]:
    """`model` is ONNX's bytes or OpenVINO's own.

    With no `precision` OpenVINO chooses, and takes bfloat16 where the processor has it.
    """
    settings = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    settings |= {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
        "ENABLE_HYPER_THREADING": True,
    }
    core = openvino_module().Core()
    read = core.read_model(model) if isinstance(model, bytes) else model
    request = core.compile_model(read, "CPU", settings).create_infer_request()
    return lambda nchw: request.infer([nchw], share_inputs=True)[0]


def onnx_runtime_runner(model: bytes) -> Callable[[np.ndarray], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda nchw: session.run(None, {"x": nchw})[0]


def onnx_runners(model: bytes) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    return {"ONNX Runtime": onnx_runtime_runner(model), "OpenVINO": openvino_runner(model, "f32")}


def inference() -> Results:
    columns = ["Model", "Batch", "ms", *PEERS, "Fastest peer", "Target"]
    table, results = Table("Inference, float32, weights closed over", columns), {}
    for name, target in TARGETS.items():
        for batch in _batches(f"inference {name}"):
            twin, module, variables = twins(name)
            x, predict = random((batch, 224, 224, 3)), functools.partial(module.apply, variables)
            with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
                contenders = {
                    "ours": jitted(acl.accelerate(predict), x),
                    "XLA": jitted(predict, x),
                    **_onnx_peers(twin, x.transpose(0, 3, 1, 2).copy()),
                    "PyTorch": frozen_pytorch(twin, x),
                }
            for peer in PEERS:
                ours, theirs = contenders["ours"](), contenders[peer]()
                require_agreement(f"{name} against {peer}", ours, theirs, TOLERANCE)
            times = results[name, batch] = race(contenders)
            ratios = [ratio(times, peer) for peer in (*PEERS, min(PEERS, key=times.__getitem__))]
            table.row(name, batch, milliseconds(times["ours"]), *ratios, f"{target}x")
    return results


def weights_as_arguments() -> None:
    table = Table("Weights as arguments (target: 1.2x)", ["Model", "Batch", "ms", "XLA"])
    for name, build in models.MODELS.items():
        for batch in _batches(f"arguments {name}"):
            model = build(full=True)
            arguments = model.weights, model.batch(batch)
            contenders = {
                "ours": jitted(acl.accelerate(model.apply), *arguments),
                "XLA": jitted(model.apply, *arguments),
            }
            for ours, theirs in zip(
                *(jax.tree.leaves(f()) for f in contenders.values()), strict=True
            ):
                require_agreement(name, ours, theirs, TOLERANCE)
            times = race(contenders)
            table.row(name, batch, milliseconds(times["ours"]), ratio(times, "XLA"))


def pytorch_steps(module: Any, nhwc: np.ndarray, labels: np.ndarray) -> dict[str, Contender]:
    def stepper(memory_format: Any) -> Contender:
        own = copy.deepcopy(module).train().to(memory_format=memory_format)
        x = torch.from_numpy(nhwc).permute(0, 3, 1, 2).contiguous(memory_format=memory_format)
        optimizer = torch.optim.SGD(own.parameters(), models.LEARNING_RATE)

        def step() -> float:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(own(x), torch.from_numpy(labels))
            loss.backward()
            optimizer.step()
            return float(loss.detach())

        return step

    return {"NCHW": stepper(torch.contiguous_format), "NHWC": stepper(torch.channels_last)}


def jax_steps(step: Any, variables: Any, *batch: Any) -> Contender:
    compiled, batch = jax.jit(step, donate_argnums=0), jax.device_put(batch)
    state = [jax.tree.map(lambda array: array.copy(), variables)]

    def run() -> float:
        state[0], loss = jax.block_until_ready(compiled(state[0], *batch))
        return float(loss)

    return run


def training() -> None:
    columns = ["Model", "Batch", "ms", "PyTorch, the faster layout"]
    table = Table("A training step: batch statistics, gradients and SGD (target: 1x)", columns)
    for name in "ResNet-18", "MobileNetV2":
        for batch in _batches(f"training {name}"):
            twin, module, variables = twins(name)
            x, labels = random((batch, 224, 224, 3)), np.arange(batch)
            step = models.training_step(acl.accelerate(module.apply))
            contenders = {
                "ours": jax_steps(step, variables, x, labels),
                **pytorch_steps(twin, x, labels),
            }
            # The second loss depends on the first step's gradients.
            losses = {key: [run(), run()] for key, run in contenders.items()}
            require_agreement(f"training {name}", losses["ours"], losses["NHWC"], 1e-2)
            times = race(contenders)
            faster = min("NCHW", "NHWC", key=times.__getitem__)
            table.row(name, batch, milliseconds(times["ours"]), ratio(times, faster))


_FOOTPRINT = """
import gc, json, time, jax, numpy as np, psutil
import acl_jax as acl
from tests.support import models

x = jax.jit(lambda x: x + 1)(np.zeros((1, 224, 224, 3), np.float32))
before = psutil.Process().memory_info().rss
model = models.resnet(full=True, depths=(3, 4, 6, 3), bottleneck=True)
start = time.perf_counter()
fast = jax.jit(acl.accelerate(lambda x: model.apply(model.weights, x)))
fast(x).block_until_ready()
seconds = time.perf_counter() - start
gc.collect()
held = psutil.Process().memory_info().rss - before
print(json.dumps([seconds, held, sum(w.nbytes for w in jax.tree.leaves(model.weights))]))
"""


def footprint() -> None:
    if not selected("footprint"):
        return
    command, root = [sys.executable, "-c", _FOOTPRINT], Path(__file__).parents[1]
    seconds, held, weights = json.loads(subprocess.check_output(command, cwd=root))
    table = Table("ResNet-50's first call, in a new process", ["", "Measured", "Target"])
    table.row("Tracing and compiling", f"{seconds:.1f} s", "under 8 s")
    memory = f"{held / 1e6:.0f} MB, {held / weights:.1f}x the weights"
    table.row("Memory held, with the weights themselves", memory, "under 4x")


def main(chart: Path | None = None) -> None:
    results = inference()
    if chart and not results:
        raise SystemExit("there is nothing to draw: BENCH_FILTER left out every inference row")
    if chart:
        batch = min(size for _, size in results)
        panels = {name: times for (name, size), times in results.items() if size == batch}
        draw(panels, batch, chart)
    weights_as_arguments()
    training()
    footprint()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="where to save a chart of the inference times")
    record("models", functools.partial(main, parser.parse_args().chart))
