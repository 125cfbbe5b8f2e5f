"""The Flax ViT of `examples/`, with its weights as arguments and in training."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import optax

import acl_jax as acl
from benchmarks.bench_models import jax_steps, pytorch_steps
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
from examples import vit
from tests.support.models import LEARNING_RATE

_NAMES = {
    "blocks": "encoder.layer",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn.proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "head": "classifier",
}


def twins(size: str) -> tuple[Any, vit.ViT, Any]:
    """timm's ViT with seeded weights, and a Flax module and variables that equal it."""
    import timm

    torch_module().manual_seed(0)
    module, state = timm.create_model(f"vit_{size}_patch16_224"), {}
    for name, value in module.state_dict().items():
        name = "layer" * name.startswith("norm.") + name
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        roles = ("query", "key", "value") if "qkv" in name else ("",)
        for role, part in zip(roles, np.split(value.numpy().copy(), len(roles)), strict=True):
            state[name.replace("attn.qkv", f"attention.attention.{role}")] = part
    return module, *vit.from_state_dict(state)


def training_step(apply: Any) -> Any:
    def loss(variables: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = apply(variables, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(variables: Any, images: jax.Array, labels: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(variables, images, labels)
        return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, variables, gradients), value

    return step


def _weights_as_arguments() -> None:
    table = Table("ViT-B/16 with weights as arguments (target: 1.05x)", ["Batch", "ms", "XLA"])
    for batch in (n for n in (1, 8) if selected(f"arguments batch {n}")):
        (_, model, variables), x = twins("base"), random((batch, 224, 224, 3))
        contenders = {
            "ours": jitted(acl.accelerate(model.apply), variables, x),
            "XLA": jitted(model.apply, variables, x),
        }
        require_agreement("ViT-B/16", contenders["ours"](), contenders["XLA"](), 1e-4)
        times = race(contenders)
        table.row(batch, milliseconds(times["ours"]), ratio(times, "XLA"))


def _training() -> None:
    columns = ["Batch", "What is accelerated", "ms", "PyTorch", "XLA"]
    table = Table("A training step of ViT-Ti/16 with SGD (target: 1.15x PyTorch)", columns)
    for batch in (n for n in (1, 8) if selected(f"training batch {n}")):
        twin, model, variables = twins("tiny")
        x, labels = random((batch, 224, 224, 3)), np.arange(batch)
        steps = {
            "the model": training_step(acl.accelerate(model.apply)),
            "the step": acl.accelerate(training_step(model.apply)),
            "XLA": training_step(model.apply),
        }
        contenders = {name: jax_steps(step, variables, x, labels) for name, step in steps.items()}
        contenders["PyTorch"] = pytorch_steps(twin, x, labels)["NCHW"]
        losses = {name: [run(), run()] for name, run in contenders.items()}
        for name in steps:  # the second loss depends on the first step's gradients
            require_agreement(f"training {name}", losses[name], losses["PyTorch"], 1e-2)
        times = race(contenders)
        for name in "the model", "the step":
            ratios = (ratio(times | {"ours": times[name]}, peer) for peer in ("PyTorch", "XLA"))
            table.row(batch, name, milliseconds(times[name]), *ratios)


def main() -> None:
    _weights_as_arguments()
    _training()
