"""Trained ResNets in int8, beside our float32 and the int8 of ONNX Runtime and OpenVINO.

All are calibrated on the same eight photographs and judged on eight views of four others. Both
peers run the model that ONNX Runtime's quantizer makes.
"""

from __future__ import annotations

import functools
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

import acl_jax as acl
from benchmarks.bench_models import BATCHES, export_onnx, onnx_runners
from benchmarks.harness import jitted, milliseconds, race, selected
from benchmarks.report import Table, note, record
from examples import photos, resnet

MODELS = {"ResNet-18": "resnet18", "ResNet-50": "resnet50"}
CONFIDENT = 1.0  # the lead of the first logit over the second, in float32


def _judged_images() -> np.ndarray:
    images = [photos.load(name) for name in photos.SAMPLES]
    closer = [photos.preprocess(image[:, ::-1], crop=0.75) for image in images]
    return np.concatenate([*map(photos.preprocess, images), *closer])


def _in_batches(images: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(images, len(images) // size)


def _nchw(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2))


def _torch_twin(known_as: str, source: str) -> Any:
    import torchvision
    from safetensors.torch import load_file

    module = torchvision.models.get_model(known_as)
    module.load_state_dict(load_file(resnet.find_weights(source)))
    return module.eval()


def quantize_onnx(model: bytes, batches: list[np.ndarray] | None) -> bytes:
    """Per-channel int8 weights and uint8 activations, which is the fast form on x86.

    With no `batches`, the activations' ranges are found at run time.
    """
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(batches or ())

        def get_next(self) -> Any:
            return next(({"x": batch} for batch in self.remaining), None)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        plain, prepared, quantized = (Path(folder, f"{step}.onnx") for step in range(3))
        plain.write_bytes(model)
        quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
        if batches:
            options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
            quantization.quantize_static(prepared, quantized, Reader(), **options)
        else:
            quantization.quantize_dynamic(prepared, quantized, ["MatMul"], per_channel=True)
        return quantized.read_bytes()


def _quality(logits: np.ndarray, expected: np.ndarray) -> list[str]:
    errors = np.sqrt(np.mean((logits - expected) ** 2, 1)) / expected.std(1)
    second, first = np.sort(expected)[:, -2:].T
    kept = (logits.argmax(1) == expected.argmax(1))[first - second > CONFIDENT]
    return [f"{errors.mean():.1%}", f"{errors.max():.1%}", f"{kept.sum()} of {len(kept)}"]


def _compare(table: Table, name: str, sizes: list[int]) -> None:
    source = f"timm/{MODELS[name]}.a1_in1k"
    model, variables = resnet.load(source)
    predict, twin = functools.partial(model.apply, variables), _torch_twin(MODELS[name], source)
    seen = np.concatenate([photos.preprocess(image) for image in photos.for_calibration()])
    calibration, judged = acl.calibrate(predict, [seen], progress=False), _judged_images()
    ours = {
        "ours, int8": jax.jit(acl.accelerate(predict, calibration=calibration)),
        "ours, float32": jax.jit(acl.accelerate(predict)),
    }
    expected = np.asarray(jax.jit(predict)(judged))
    for size in sizes:
        batches = _in_batches(_nchw(seen), size)
        peers = onnx_runners(quantize_onnx(export_onnx(twin, batches[0]), batches))
        inputs = {key: _in_batches(judged, size) for key in ours}
        inputs |= {key: _in_batches(_nchw(judged), size) for key in peers}
        times = race(
            {key: jitted(run, inputs[key][0]) for key, run in ours.items()}
            | {key: functools.partial(run, inputs[key][0]) for key, run in peers.items()}
        )
        for key, run in (ours | peers).items():
            logits = np.concatenate([np.array(run(batch)) for batch in inputs[key]])
            speed = milliseconds(times[key]), f"{times[key] / times['ours, int8']:.2f}x"
            table.row(name, size, key, *speed, *_quality(logits, expected))


def main() -> None:
    columns = ["Model", "Batch", "Run by", "ms", "Over our int8", "Mean error", "Worst error"]
    table = Table(
        "int8 (targets: errors under 15%; float32 over our int8 1.2x on AVX2 and 2x with VNNI, "
        "where the peers' are at least 1x)",
        [*columns, "Confident classes kept"],
    )
    for name in MODELS:
        if sizes := [size for size in BATCHES if selected(f"int8 {name} batch {size}")]:
            try:
                _compare(table, name, sizes)
            except resnet.WeightsUnavailable as error:
                note(f"Skipping {name}: {error}\n")


if __name__ == "__main__":
    record("int8_models", main)
