"""An ordinary Flax ResNet, and a loader for timm's trained weights. Nothing here uses acl_jax.

model, variables = load("timm/resnet18.a1_in1k")
logits = model.apply(variables, images)                       # [N, 1000]
features = model.apply(variables, images, method="features")  # [N, H / 32, W / 32, C]
kernel, bias = classifier(variables)                          # [C, 1000] and [1000]
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

DEFAULT_WEIGHTS = "timm/resnet18.a1_in1k"
_LABEL_SOURCE = "microsoft/resnet-50"  # timm's repositories do not name their classes


class WeightsError(Exception):
    """The weights could not be fetched or read. The message says what to do."""


class WeightsUnavailable(WeightsError):
    """The hub could not be reached, and its cache has no copy."""


def _conv(width: int, size: int, stride: int, name: str) -> nn.Conv:
    return nn.Conv(width, (size, size), stride, padding=size // 2, use_bias=False, name=name)


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for number, layer in enumerate(layers, 1):
            y = norm(name=f"bn{number}")(_conv(*layer, f"conv{number}")(y))
            if number < len(layers):
                y = nn.relu(y)
        if self.stride != 1 or x.shape[-1] != y.shape[-1]:
            x = norm(name="downsample_1")(_conv(y.shape[-1], 1, self.stride, "downsample_0")(x))
        return nn.relu(y + x)


class ResNet(nn.Module):
    """Takes NHWC images of any size."""

    depths: Sequence[int] = (2, 2, 2, 2)
    bottleneck: bool = False
    classes: int = 1000
    width: int = 64

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False, head: bool = True) -> jax.Array:
        x = _conv(self.width, 7, 2, "conv1")(x)
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9, name="bn1")(x))
        x = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                name = f"layer{stage + 1}_{index}"
                x = Block(self.width << stage, stride, self.bottleneck, name=name)(x, train)
        return nn.Dense(self.classes, name="fc")(x.mean(axis=(-3, -2))) if head else x

    def features(self, x: jax.Array) -> jax.Array:
        """The last feature map, before the global average."""
        return self(x, head=False)


ResNet18 = functools.partial(ResNet, (2, 2, 2, 2), False)
ResNet50 = functools.partial(ResNet, (3, 4, 6, 3), True)


def load(source: str = DEFAULT_WEIGHTS) -> tuple[ResNet, dict[str, Any]]:
    """A model and its variables, from a hub name, a folder or a `.safetensors` file."""
    return from_state_dict(read_state(source))


def read_state(source: str) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    path = find_weights(source)
    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError) as error:
        raise WeightsError(f"cannot read {path} as safetensors: {error}") from None


def from_state_dict(state: Mapping[str, np.ndarray]) -> tuple[ResNet, dict[str, Any]]:
    """A model and its variables, from arrays with timm's or torchvision's names."""
    mismatch = WeightsError(f"these are not the weights of a plain ResNet like {DEFAULT_WEIGHTS}")
    if "conv1.weight" not in state or "fc.weight" not in state:
        raise mismatch
    depths = tuple(
        len({name.split(".")[1] for name in state if name.startswith(f"layer{stage}.")})
        for stage in range(1, 5)
    )
    bottleneck = "layer1.0.conv3.weight" in state
    model = ResNet(depths, bottleneck, len(state["fc.weight"]), len(state["conv1.weight"]))
    found = dict(
        _in_flax_form(name, value)
        for name, value in state.items()
        if not name.endswith("num_batches_tracked")
    )
    expected = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    shapes = {path: leaf.shape for path, leaf in traverse_util.flatten_dict(expected).items()}
    if shapes != {path: value.shape for path, value in found.items()}:
        raise mismatch
    return model, jax.device_put(traverse_util.unflatten_dict(found))


def _in_flax_form(name: str, value: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    *modules, leaf = name.split(".")
    path: list[str] = []
    for part in modules:
        path.append(f"{path.pop()}_{part}" if path and part.isdigit() else part)
    value = np.asarray(value, np.float32)
    if leaf.startswith("running_"):
        return ("batch_stats", *path, leaf.removeprefix("running_")), value
    if leaf == "weight":
        leaf = "scale" if value.ndim == 1 else "kernel"
        value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
    return ("params", *path, leaf), np.ascontiguousarray(value)


def find_weights(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "model.safetensors"
        if not path.is_file():
            raise WeightsError(f"the folder {source} has no model.safetensors")
    if path.is_file():
        return path
    if source.count("/") != 1 or source[0] in "./~" or path.suffix == ".safetensors":
        raise WeightsError(f"{source} is not a file, a folder or a hub name like {DEFAULT_WEIGHTS}")
    return _download(source, "model.safetensors")


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise WeightsUnavailable(
            f"cannot fetch {name} of {repository} from Hugging Face ({reason}). "
            "Check the name and the connection, or name a folder that holds the file."
        ) from None


def names_of_classes(source: str) -> dict[int, str]:
    """Those in the `config.json` beside a model's weights, or none."""
    path = Path(source).expanduser()
    folder = path.parent if path.is_file() else path
    try:
        config = folder / "config.json" if path.exists() else _download(source, "config.json")
        names = json.loads(config.read_bytes())["id2label"]
        return {int(index): name.split(",")[0] for index, name in names.items()}
    except (WeightsUnavailable, OSError, KeyError, ValueError):
        return {}


def labels(classes: int = 1000) -> list[str]:
    """ImageNet's class names from the hub, or "class 0", "class 1", ... without them."""
    names = names_of_classes(_LABEL_SOURCE) if classes == 1000 else {}
    return [names.get(index, f"class {index}") for index in range(classes)]
