"""Convolution layers of real networks, beside PyTorch, XLA and the machine's limits.

A layer is named by its input's shape, its window and stride, and its filters. PyTorch runs in
channels-last. Winograd can pass the FMA limit, since it does fewer multiplications. A depthwise
layer's limit is a copy of the same bytes.

Targets with constant weights: 3x3 at stride 1, 1.8x PyTorch; 1x1, strided and first layers, 1x
PyTorch and 85% of the FMA limit; depthwise, 1x PyTorch. With weights as arguments: 1x XLA, and 15x
for depthwise gradients. A `scan` may take 1.1 times as long as the unrolled loop.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import acl_jax as acl
from benchmarks.fma_limit import operations_per_second
from benchmarks.harness import (
    jitted,
    milliseconds,
    race,
    random,
    ratio,
    require_agreement,
    selected,
    torch_module,
)
from benchmarks.report import Table

torch = torch_module()


class Layer(NamedTuple):
    network: str
    size: int
    channels: int
    filters: int  # 0 for depthwise
    window: int
    stride: int = 1
    splits: int = 1  # the groups, unless it is depthwise

    @property
    def groups(self) -> int:
        return self.splits if self.filters else self.channels

    @property
    def padding(self) -> int:
        return self.window // 2 if self.window % 2 else 0

    def weights(self) -> np.ndarray:
        return random(
            (self.window,) * 2 + (self.channels // self.groups, self.filters or self.channels),
            seed=1,
        )

    def ours(self, x: Any, w: Any, layout: str = "NHWC") -> Any:
        return acl.conv2d(
            x, w, stride=self.stride, padding=self.padding, groups=self.groups, layout=layout
        )

    def xla(self, x: Any, w: Any, layout: str = "NHWC") -> Any:
        return lax.conv_general_dilated(
            x,
            w,
            (self.stride,) * 2,
            [(self.padding,) * 2] * 2,
            None,
            None,
            (layout, "HWIO", layout),
            self.groups,
        )


THREE_BY_THREE = [
    *[Layer("ResNet", 56 >> i, 64 << i, 64 << i, 3) for i in range(4)],
    Layer("U-Net", 128, 32, 32, 3),
    Layer("U-Net", 64, 256, 128, 3),
]
DIRECT = [
    Layer("ResNet", 224, 3, 64, 7, 2),
    Layer("ResNet", 56, 64, 256, 1),
    Layer("ResNet", 28, 512, 128, 1),
    Layer("ResNet", 14, 256, 1024, 1),
    Layer("ResNet", 7, 2048, 512, 1),
    Layer("ResNet", 56, 128, 128, 3, 2),
    Layer("ResNet", 14, 512, 512, 3, 2),
    Layer("ResNet", 28, 512, 1024, 1, 2),
    Layer("MobileNet", 224, 3, 32, 3, 2),
    Layer("MobileNet", 112, 16, 96, 1),
    Layer("MobileNet", 56, 144, 24, 1),
    Layer("MobileNet", 14, 96, 576, 1),
    Layer("ConvNeXt", 224, 3, 96, 4, 4),
    Layer("ConvNeXt", 14, 384, 1536, 1),
]
THIN = [
    Layer("Denoiser", 128, 64, 3, 3),
    Layer("Style transfer", 128, 32, 3, 9),
    Layer("Optical flow", 64, 192, 2, 3),
    Layer("U-Net", 128, 64, 1, 1),
]
GROUPED = [
    Layer("ResNeXt", 56, 128, 128, 3, splits=32),
    Layer("ResNeXt", 28, 256, 256, 3, splits=32),
    Layer("RegNet", 14, 152, 152, 3, splits=19),
    Layer("ResNeXt", 56, 64, 64, 3, splits=32),
]
DEPTHWISE = [
    Layer("MobileNet", 112, 32, 0, 3),
    Layer("MobileNet", 112, 96, 0, 3, 2),
    Layer("MobileNet", 56, 144, 0, 3),
    Layer("MobileNet", 14, 384, 0, 3),
    Layer("MobileNet", 7, 960, 0, 3),
    Layer("ConvNeXt", 56, 96, 0, 7),
    Layer("ConvNeXt", 14, 384, 0, 7),
]


def _cases(
    section: str, layers: list[Layer], batches: tuple[int, ...] = (1, 8)
) -> Iterator[tuple[str, Layer, np.ndarray]]:
    for layer in layers:
        for batch in batches:
            shape = (batch, layer.size, layer.size, layer.channels)
            name = f"{layer.network} {'x'.join(map(str, shape))}, "
            name += f"{layer.window}x{layer.window}/{layer.stride}"
            name += f" to {layer.filters}" if layer.filters else " depthwise"
            name += f" in {layer.splits} groups" if layer.splits > 1 else ""
            if selected(f"{section} {name}"):
                yield name, layer, random(shape)


def _constant_weights(section: str, layers: list[Layer]) -> None:
    limit = operations_per_second()
    share = "Copy limit" if section == "depthwise" else f"FMA limit ({limit / 1e9:.0f} GFLOP/s)"
    table = Table(f"Constant weights: {section}", ["Layer", "ms", "PyTorch", "XLA", share])
    for name, layer, x in _cases(section, layers):
        w = layer.weights()
        tensors = [
            torch.from_numpy(a).contiguous(memory_format=torch.channels_last)
            for a in (x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1))
        ]
        options = (None, layer.stride, layer.padding, 1, layer.groups)
        contenders = {
            "ours": jitted(lambda x, layer=layer, w=w: layer.ours(x, w), x),
            "XLA": jitted(lambda x, layer=layer, w=w: layer.xla(x, w), x),
            "PyTorch": lambda t=tensors, o=options: torch.nn.functional.conv2d(*t, *o),
        }
        ours = np.array(contenders["ours"]())
        require_agreement(name, ours, contenders["XLA"](), 1e-5)
        require_agreement(name, ours, contenders["PyTorch"]().permute(0, 2, 3, 1), 1e-5)
        if section == "depthwise":
            contenders["copy"] = torch.zeros((x.size + ours.size) // 2).clone
        times = race(contenders)
        least = times.get("copy", 2 * ours.size * w[..., 0].size / limit)
        table.row(
            name,
            milliseconds(times["ours"]),
            ratio(times, "PyTorch"),
            ratio(times, "XLA"),
            f"{least / times['ours']:.0%}",
        )


def _against_xla(name: str, use: Any, layer: Layer, *args: Any) -> str:
    """Races `use(conv, *args)` with our convolution and with XLA's."""
    contenders = {
        "ours": jitted(functools.partial(use, layer.ours), *args),
        "XLA": jitted(functools.partial(use, layer.xla), *args),
    }
    for got, want in zip(*(jax.tree.leaves(run()) for run in contenders.values()), strict=True):
        require_agreement(name, got, want, 1e-4)
    return ratio(race(contenders), "XLA")


def _traced_weights() -> None:
    columns = ["Layer", "NHWC", "NCHW", "Both gradients"]
    table = Table("Weights as arguments: our speed over XLA's", columns)
    for name, layer, x in _cases("traced", THREE_BY_THREE + DIRECT + GROUPED + DEPTHWISE):
        w, nchw = layer.weights(), x.transpose(0, 3, 1, 2).copy()
        cotangent = random(jax.eval_shape(layer.xla, x, w).shape, seed=2)
        table.row(
            name,
            _against_xla(name, lambda conv, x, w: conv(x, w), layer, x, w),
            _against_xla(name, lambda conv, x, w: conv(x, w, "NCHW"), layer, nchw, w),
            _against_xla(
                name, lambda conv, x, w, c: jax.vjp(conv, x, w)[1](c), layer, x, w, cotangent
            ),
        )


def _stack_gradient(conv: Any, unroll: bool) -> Any:
    def loss(x: Any, weights: Any) -> Any:
        y, _ = lax.scan(lambda x, w: (jnp.tanh(conv(x, w)), None), x, weights, unroll=unroll)
        return jnp.sum(y**2)

    return jax.grad(loss, (0, 1))


def _scan() -> None:
    columns = ["Layer", "scan, ms", "unrolled, ms", "scan / unrolled", "XLA's scan"]
    table = Table("The gradient of four layers", columns)
    for name, layer, x in _cases("scan", [THREE_BY_THREE[1], DEPTHWISE[3]]):
        weights = np.stack([0.03 * layer.weights()] * 4)
        contenders = {
            "ours": jitted(_stack_gradient(layer.ours, False), x, weights),
            "unrolled": jitted(_stack_gradient(layer.ours, True), x, weights),
            "XLA": jitted(_stack_gradient(layer.xla, False), x, weights),
        }
        require_agreement(name, contenders["ours"]()[1], contenders["XLA"]()[1], 1e-4)
        times = race(contenders)
        durations = milliseconds(times["ours"]), milliseconds(times["unrolled"])
        table.row(name, *durations, f"{times['ours'] / times['unrolled']:.2f}", ratio(times, "XLA"))


def main() -> None:
    _constant_weights("3x3", THREE_BY_THREE)
    _constant_weights("direct", DIRECT)
    _constant_weights("thin", THIN)
    _constant_weights("grouped", GROUPED)
    _constant_weights("depthwise", DEPTHWISE)
    _traced_weights()
    _scan()
