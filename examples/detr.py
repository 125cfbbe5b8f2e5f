"""An ordinary Flax DETR, for trained weights like facebook/detr-resnet-50.

Nothing here uses acl_jax.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

HEADS = 8
_BACKBONE = "model.backbone.conv_encoder.model."
_norm = functools.partial(nn.LayerNorm, 1e-5)


def positions(height: int, width: int, features: int) -> np.ndarray:
    """For each cell: sines and cosines of its row in half of the features, then of its column."""
    wavelengths = 10000 ** (np.arange(0, features // 2, 2) / (features // 2))
    places = np.indices((height, width)).reshape(2, -1).T + 1
    angles = 2 * np.pi * (places / (height, width))[..., None] / wavelengths
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(1, -1, features).astype("f4")


class Layer(nn.Module):
    """One of the encoder's, or with `memory` and its positions, of the decoder's."""

    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array, where: Any, memory: tuple[Any, Any] | None = None) -> Any:
        attend = functools.partial(nn.MultiHeadDotProductAttention, HEADS)
        x += attend(name="self_attn")(x + where, x + where, x)
        x = _norm(name="self_attn_layer_norm")(x)
        if memory is not None:
            x += attend(name="encoder_attn")(x + where, memory[0] + memory[1], memory[0])
            x = _norm(name="encoder_attn_layer_norm")(x)
        x += nn.Dense(x.shape[-1], name="fc2")(nn.relu(nn.Dense(self.hidden, name="fc1")(x)))
        return _norm(name="final_layer_norm")(x)


class Detr(nn.Module):
    """Takes a backbone's NHWC features. Gives each query's logits, and its box's centre and size.

    The last class stands for no object, and boxes are in fractions of the image.
    """

    classes: int = 92
    queries: int = 100
    width: int = 256
    hidden: int = 2048
    depth: int = 6

    @nn.compact
    def __call__(self, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        where = positions(*features.shape[1:3], self.width)
        x = nn.Conv(self.width, (1, 1), name="input_projection")(features)
        x = x.reshape(len(x), -1, self.width)
        for index in range(self.depth):
            x = Layer(self.hidden, name=f"encoder{index}")(x, where)
        queries = self.param("queries", nn.initializers.normal(1), (1, self.queries, self.width))
        y = jnp.zeros((len(x), self.queries, self.width))
        for index in range(self.depth):
            y = Layer(self.hidden, name=f"decoder{index}")(y, queries, (x, where))
        y = boxes = _norm(name="norm")(y)
        for index in range(2):
            boxes = nn.relu(nn.Dense(self.width, name=f"box{index}")(boxes))
        boxes = nn.sigmoid(nn.Dense(4, name="box2")(boxes))
        return nn.Dense(self.classes, name="classifier")(y), boxes


def is_detr(state: Mapping[str, np.ndarray]) -> bool:
    return "model.query_position_embeddings.weight" in state


def backbone_state(state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The ResNet's arrays under timm's names, with a classifier that is never used."""
    own = {name.removeprefix(_BACKBONE): x for name, x in state.items() if _BACKBONE in name}
    features = state["model.input_projection.weight"].shape[1]
    return own | {"fc.weight": np.zeros((1, features)), "fc.bias": np.zeros(1)}


def from_state_dict(state: Mapping[str, np.ndarray]) -> tuple[Detr, dict[str, Any]]:
    """The part after the backbone, and its variables, from what `transformers` saves."""
    state = {name.removeprefix("model."): np.float32(value) for name, value in state.items()}
    queries = state["query_position_embeddings.weight"]
    heads = HEADS, queries.shape[1] // HEADS
    depth = sum(name.startswith("encoder.") and name.endswith("fc1.bias") for name in state)

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": state[f"{name}.weight"], "bias": state[f"{name}.bias"]}

    def dense(name: str, inputs: Any = (-1,), outputs: Any = -1) -> dict[str, np.ndarray]:
        bias = state[f"{name}.bias"].reshape(outputs)
        return {"kernel": state[f"{name}.weight"].T.reshape(*inputs, *bias.shape), "bias": bias}

    def layer(name: str, *attentions: str) -> dict[str, Any]:
        params: dict[str, Any] = {part: dense(f"{name}.{part}") for part in ("fc1", "fc2")}
        for part in attentions:
            roles = "query", "key", "value"
            params[part] = {r: dense(f"{name}.{part}.{r[0]}_proj", outputs=heads) for r in roles}
            params[part]["out"] = dense(f"{name}.{part}.out_proj", heads)
        return params | {
            f"{p}_layer_norm": norm(f"{name}.{p}_layer_norm") for p in (*attentions, "final")
        }

    params = {
        "input_projection": dense("input_projection", (1, 1, -1)),
        "queries": queries[None],
        "norm": norm("decoder.layernorm"),
        "classifier": dense("class_labels_classifier"),
        **{f"box{i}": dense(f"bbox_predictor.layers.{i}") for i in range(3)},
    }
    for index in range(depth):
        params[f"encoder{index}"] = layer(f"encoder.layers.{index}", "self_attn")
        params[f"decoder{index}"] = layer(f"decoder.layers.{index}", "self_attn", "encoder_attn")
    classes, hidden = (
        len(state["class_labels_classifier.bias"]),
        len(params["encoder0"]["fc1"]["bias"]),
    )
    return Detr(classes, *queries.shape, hidden, depth), jax.device_put({"params": params})
