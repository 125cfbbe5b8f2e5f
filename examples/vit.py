"""An ordinary Flax vision transformer, for trained weights like google/vit-base-patch16-224.

Nothing here uses acl_jax.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

HEAD_FEATURES = 64  # in every size that Google published, except "huge"
PIXEL_MEAN = PIXEL_STD = 0.5
_EPSILON = 1e-12


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        attend = nn.MultiHeadDotProductAttention(width // HEAD_FEATURES, name="attention")
        x += attend(nn.LayerNorm(_EPSILON, name="before")(x))
        hidden = nn.Dense(4 * width, name="widen")(nn.LayerNorm(_EPSILON, name="after")(x))
        return x + nn.Dense(width, name="narrow")(nn.gelu(hidden, approximate=False))


class ViT(nn.Module):
    """Takes NHWC images. The defaults are those of ViT-B/16."""

    width: int = 768
    depth: int = 12
    patch: int = 16
    classes: int = 1000

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        window = self.patch, self.patch
        patches = nn.Conv(self.width, window, window, "VALID", name="patches")(images)
        x = patches.reshape(len(images), -1, self.width)
        token = self.param("token", nn.initializers.normal(0.02), (1, 1, self.width))
        x = jnp.concatenate([jnp.broadcast_to(token, (len(x), 1, self.width)), x], 1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for index in range(self.depth):
            x = Block(name=f"block{index}")(x)
        return nn.Dense(self.classes, name="head")(nn.LayerNorm(_EPSILON, name="norm")(x)[:, 0])


def is_vit(state: Mapping[str, np.ndarray]) -> bool:
    return "vit.embeddings.cls_token" in state and "classifier.weight" in state


def image_size(model: ViT, variables: Mapping[str, Any]) -> int:
    return model.patch * math.isqrt(variables["params"]["positions"].shape[1] - 1)


def from_state_dict(state: Mapping[str, np.ndarray]) -> tuple[ViT, dict[str, Any]]:
    """A model and its variables, from arrays with the names that `transformers` saves."""
    state = {name.removeprefix("vit."): np.float32(value) for name, value in state.items()}
    patches = "embeddings.patch_embeddings.projection"
    width, _, patch, _ = state[f"{patches}.weight"].shape
    depth = sum(name.endswith("layernorm_before.bias") for name in state)

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": state[f"{name}.weight"], "bias": state[f"{name}.bias"]}

    def dense(name: str, inputs: Any = (-1,), outputs: Any = ()) -> dict[str, np.ndarray]:
        bias = state[f"{name}.bias"].reshape(outputs or -1)
        return {"kernel": state[f"{name}.weight"].T.reshape(*inputs, *bias.shape), "bias": bias}

    def block(name: str) -> dict[str, Any]:
        heads, roles = (width // HEAD_FEATURES, HEAD_FEATURES), ("query", "key", "value")
        attention = {r: dense(f"{name}.attention.attention.{r}", outputs=heads) for r in roles}
        return {
            "before": norm(f"{name}.layernorm_before"),
            "attention": attention | {"out": dense(f"{name}.attention.output.dense", heads)},
            "after": norm(f"{name}.layernorm_after"),
            "widen": dense(f"{name}.intermediate.dense"),
            "narrow": dense(f"{name}.output.dense"),
        }

    params = {
        "patches": {
            "kernel": state[f"{patches}.weight"].transpose(2, 3, 1, 0),
            "bias": state[f"{patches}.bias"],
        },
        "token": state["embeddings.cls_token"],
        "positions": state["embeddings.position_embeddings"],
        **{f"block{index}": block(f"encoder.layer.{index}") for index in range(depth)},
        "norm": norm("layernorm"),
        "head": dense("classifier"),
    }
    return ViT(width, depth, patch, len(state["classifier.bias"])), jax.device_put(
        {"params": params}
    )
