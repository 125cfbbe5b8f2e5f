"""The layer for a product of two traced operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from acl_jax.core.choice import Choice
from acl_jax.graph import cost
from acl_jax.graph.layers.layer import Layer
from acl_jax.ops.matmul.matmul import multiply
from acl_jax.tensor.factors import Factors
from acl_jax.tensor.view import SubTensor


@dataclasses.dataclass(frozen=True, eq=False)
class Matmul(Layer):
    factors: Factors
    precision: str | None = None
    kind = "matmul"
    has_weights = False

    def estimate(self, site: cost.Site) -> cost.Times:
        a, result = site.node.operands[0], site.node.output
        rows = result.size // result.shape[-1]
        return cost.product(site, site.samples * rows, a.size // rows, result.shape[-1])

    def describe(self) -> str:
        return {"batched": "batched product", "dense": "product"}.get(
            self.factors.form, "weight gradient of dense"
        )

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        a, b = map(jnp.asarray, inputs)
        return multiply(a, b, factors=self.factors, backend=self.multiplying_on(backend))
