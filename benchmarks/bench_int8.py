"""8-bit layers beside our own float32 ones. `ACL_JAX_ISA=avx2` shows them without VNNI."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

import acl_jax as acl
from acl_jax.core.geometry import Geometry
from acl_jax.ops.quantized.convolution import convolve_quantized
from benchmarks.bench_convolution import DEPTHWISE, DIRECT, THREE_BY_THREE, Layer
from benchmarks.harness import (
    jitted,
    milliseconds,
    race,
    random,
    ratio,
    require_agreement,
    selected,
)
from benchmarks.report import Table

UNSIGNED = acl.QuantizationInfo(1 / 32, 128, np.uint8)


def _quantize_weights(w: np.ndarray) -> acl.QTensor:
    scales = np.abs(w).reshape(-1, w.shape[-1]).max(0) / 127
    return acl.quantize(w, acl.QuantizationInfo(scales, 0, np.int8, -1))


def _layer(table: Table, name: str, layer: Layer, batch: int) -> None:
    x = acl.quantize(random((batch, layer.size, layer.size, layer.channels)), UNSIGNED)
    w = _quantize_weights(layer.weights())
    geometry = Geometry((layer.stride,) * 2, ((layer.padding,) * 2,) * 2, groups=layer.groups)
    real_weights = acl.dequantize(w)
    contenders = {"float32": jitted(lambda x: layer.ours(x, real_weights), acl.dequantize(x))}
    want = np.asarray(contenders["float32"]())
    result = acl.QuantizationInfo(np.abs(want).max() / 127, 128, np.uint8)
    run = functools.partial(
        convolve_quantized, w=w, geometry=geometry, out_quantization=result, backend="cpu"
    )
    for contender, single_rounding in ("ours", True), ("exact", False):
        contenders[contender] = jitted(functools.partial(run, single_rounding=single_rounding), x)
        require_agreement(name, acl.dequantize(contenders[contender]()), want, 1 / 127)
    times = race(contenders)
    products = want.size * np.prod(w.shape[:3])
    table.row(
        name,
        milliseconds(times["ours"]),
        f"{2 * products / times['ours'] / 1e9:.0f}",
        ratio(times, "float32"),
        f"{times['float32'] / times['exact']:.2f}x",
    )


def _layers() -> None:
    table = Table(
        "Constant weights", ["Layer", "ms", "GOP/s", "Over float32", "With ACL's rounding"]
    )
    for layer in [*THREE_BY_THREE, *DIRECT, *DEPTHWISE]:
        for batch in 1, 8:
            name = f"{layer.network} {batch}x{layer.size}x{layer.size}x{layer.channels}, "
            name += f"{layer.window}x{layer.window}/{layer.stride}"
            name += f" to {layer.filters}" if layer.filters else " depthwise"
            if selected(name):
                _layer(table, name, layer, batch)


def _against_xla(table: Table, name: str, function: Any, *args: Any) -> None:
    if not selected(name):
        return
    contenders = {
        contender: jitted(functools.partial(function, backend=backend), *args)
        for contender, backend in (("ours", "cpu"), ("XLA", "xla"))
    }
    require_agreement(name, *(jax.tree.leaves(run())[0] for run in contenders.values()))
    times = race(contenders)
    table.row(name, milliseconds(times["ours"]), ratio(times, "XLA"))


def _others() -> None:
    table = Table("Traced operands", ["Operator", "ms", "XLA"])
    for rows, depth, columns in (1, 2048, 1000), (196, 384, 1536), (1024, 1024, 1024):
        a, b = random((rows, depth), np.uint8), random((depth, columns), np.int8)
        product = functools.partial(acl.gemmlowp, a_zero_point=131, b_zero_point=-3)
        _against_xla(table, f"gemmlowp {rows}x{depth}x{columns}", product, a, b)
    x = acl.QTensor(random((8, 56, 56, 96), np.uint8), UNSIGNED)
    function = functools.partial(acl.activation, activation="silu", out_quantization=UNSIGNED)
    _against_xla(table, "activation 8x56x56x96, silu", function, x)


def main() -> None:
    _layers()
    _others()
