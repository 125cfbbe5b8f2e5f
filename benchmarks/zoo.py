"""Other people's PyTorch models with seeded weights, each with an input of batch 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import random, torch_module

torch = torch_module()
nn = torch.nn
IMAGE = 1, 3, 224, 224


class _Calling(nn.Module):
    """A model of one tensor, which gives one tensor."""

    def __init__(self, model: Any, call: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Any) -> Any:
        return self.call(self.model, x)


def _torchvision(name: str, shape: tuple[int, ...] = IMAGE) -> tuple[Any, np.ndarray]:
    import torchvision

    return torchvision.models.get_model(name), random(shape)


def _timm(name: str, shape: tuple[int, ...] = IMAGE) -> tuple[Any, np.ndarray]:
    import timm

    return timm.create_model(name), random(shape)


def _transformer(name: str, x: np.ndarray, part: str = "", **config: Any) -> tuple[Any, np.ndarray]:
    import transformers

    settings = getattr(transformers, f"{name}Config")(attn_implementation="eager", **config)
    model = getattr(transformers, f"{name}Model")(settings)
    return _Calling(getattr(model, part) if part else model, lambda m, x: m(x)[0]), x


def _detr() -> tuple[Any, np.ndarray]:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    return _transformer("Detr", random((1, 3, 480, 640)), backbone_config=backbone)


def _diffusion_u_net() -> tuple[Any, np.ndarray]:
    """Stable Diffusion 1's blocks at half its width, which keeps the file under ONNX's 2 GB."""
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(160, 320, 640, 640), cross_attention_dim=768
    )
    prompt, step = torch.from_numpy(random((1, 77, 768), seed=1)), torch.tensor([500.0])
    return _Calling(model, lambda m, x: m(x, step, prompt)[0]), random((1, 4, 64, 64))


class _UNet3d(nn.Module):
    """In nnU-Net's style: two convolutions with instance norm at each of four levels."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def level(*channels: int) -> Any:
            layers = (
                (
                    nn.Conv3d(n, channels[-1], 3, padding=1),
                    nn.InstanceNorm3d(channels[-1], affine=True),
                )
                for n in channels
            )
            return nn.Sequential(*(nn.Sequential(*pair, nn.LeakyReLU()) for pair in layers))

        self.down = nn.ModuleList(map(level, (1, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(level(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: Any) -> Any:
        skips = []
        for level in self.down:
            skips.append(x := level(nn.functional.max_pool3d(x, 2) if skips else x))
        for widen, level, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = level(torch.cat([widen(x), skip], 1))
        return self.head(x)


_SMALL = {"hidden_size": 384, "num_attention_heads": 6}
MODELS: dict[str, Callable[[], tuple[Any, np.ndarray]]] = {
    "ViT-B/16": lambda: _timm("vit_base_patch16_224"),
    "Swin-T": lambda: _timm("swin_tiny_patch4_window7_224"),
    "BERT, 6 layers of 384": lambda: _transformer(
        "Bert",
        np.arange(128, dtype=np.int32)[None] * 97,
        num_hidden_layers=6,
        intermediate_size=1536,
        **_SMALL,
    ),
    "DINOv2-S at 518": lambda: _transformer(
        "Dinov2", random((1, 3, 518, 518)), image_size=518, **_SMALL
    ),
    "Whisper-tiny's encoder": lambda: _transformer("Whisper", random((1, 80, 3000)), "encoder"),
    "DETR": _detr,
    "Diffusion U-Net": _diffusion_u_net,
    "DenseNet-121": lambda: _torchvision("densenet121"),
    "MobileNetV2": lambda: _torchvision("mobilenet_v2"),
    "MobileNetV3": lambda: _torchvision("mobilenet_v3_large"),
    "Xception": lambda: _timm("legacy_xception", (1, 3, 299, 299)),
    "3-D U-Net": lambda: (_UNet3d(), random((1, 1, 64, 64, 64))),
    "R3D-18": lambda: _torchvision("r3d_18", (1, 3, 16, 112, 112)),
}
_BATCH_NORMS = nn.BatchNorm2d, nn.BatchNorm3d


def build(name: str) -> tuple[Any, np.ndarray]:
    """The model for inference. Its vectors are disturbed, or the exporter would share them."""
    torch.manual_seed(0)
    model, x = MODELS[name]()
    with torch.no_grad():
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector += 0.05 * torch.randn_like(vector)
        norms = [layer for layer in model.eval().modules() if isinstance(layer, _BATCH_NORMS)]
        for layer in norms:  # statistics that fit the weights keep activations near one
            layer.train().momentum = 1.0
        if norms:
            model(torch.from_numpy(x))
    return model.eval(), x
