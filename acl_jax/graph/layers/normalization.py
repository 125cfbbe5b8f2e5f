"""The layer for batch norm in training."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from acl_jax.core.choice import Choice
from acl_jax.graph import cost
from acl_jax.graph.layers.layer import Layer
from acl_jax.ops.activation import Activation
from acl_jax.ops.norm.normalize import normalize
from acl_jax.tensor.view import SubTensor


@dataclasses.dataclass(frozen=True, eq=False)
class Normalization(Layer):
    """`clamp((x - centre) * scale + shift + residual)`, which takes these five, channels last."""

    clamp: Activation | None
    absorbed: tuple[str, ...]
    kind = "norm"

    def estimate(self, site: cost.Site) -> cost.Times:
        x = site.node.operands[0]
        moved = site.stream(x, site.node.output)
        # Our vectors run along the channels, however few those are.
        return cost.Times(moved * max(1, cost.lanes() / 2 / x.shape[-1]), cost.XLA_NORM * moved)

    def describe(self) -> str:
        return " + ".join(["normalization by batch statistics", *self.absorbed])

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        return normalize(*inputs, clamp=self.clamp, backend=backend)
