"""The layers for attention and its gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from acl_jax.core.choice import Choice
from acl_jax.graph import cost
from acl_jax.graph.layers.layer import Layer
from acl_jax.ops.matmul.attention import attend, attend_and_save, attention_gradients
from acl_jax.tensor.scores import Heads, Scoring
from acl_jax.tensor.view import SubTensor

_HEAD, _XLA_HEAD = 150.0, 100.0  # starting on one head of one sample
_SCORES = 3.0  # the softmax of one vector of scores, which never leave the cache
_XLA_SCORE, _XLA_ROW = 1.0, 10.0  # XLA's passes over one score, and its two reductions of a row
_XLA_CALLS = 4 * cost.CALL  # the products, the reductions and the loops between them


def _estimate(site: cost.Site) -> cost.Times:
    q, k, v = site.node.operands[:3]
    (queries, _, features), keys, lanes = q.shape[-3:], k.shape[-3], cost.lanes()
    heads, depth = site.count(q) // (queries * features), features + v.shape[-1]
    # Our vectors run along the queries, however few those are.
    vectors = math.ceil(queries / lanes)
    ours = _HEAD + cost.arithmetic(keys, depth, vectors * lanes) + _SCORES * keys * vectors
    xla = _XLA_HEAD + cost.arithmetic(queries, depth, keys)
    xla += queries * (_XLA_ROW + _XLA_SCORE * keys)
    return cost.Times(heads * ours, _XLA_CALLS + heads * xla)


@dataclasses.dataclass(frozen=True, eq=False)
class Attention(Layer):
    """The operator on q, k, v, a bias and a mask. With `saves`, it also gives row statistics."""

    scoring: Scoring
    heads: Heads | None = None
    saves: bool = False
    precision: str | None = None
    kind = "attention"
    has_weights = False

    def estimate(self, site: cost.Site) -> cost.Times:
        return _estimate(site)

    def describe(self) -> str:
        return "causal " * self.scoring.is_causal + "attention"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        backend = self.multiplying_on(backend)
        return attend(*_as_arrays(inputs), scoring=self.scoring, heads=self.heads, backend=backend)

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        if self.saves:
            return list(
                attend_and_save(_as_arrays(inputs), self.scoring, self.multiplying_on(backend))
            )
        return super().run(inputs, backend)


@dataclasses.dataclass(frozen=True, eq=False)
class AttentionGradients(Layer):
    """Those of the `wanted` operands, from an `Attention`'s inputs, its results and a cotangent."""

    scoring: Scoring
    wanted: tuple[int, ...]
    precision: str | None = None
    kind = "attention_gradient"
    has_weights = False

    def estimate(self, site: cost.Site) -> cost.Times:
        return _estimate(site)

    def describe(self) -> str:
        return "gradient of " + Attention(self.scoring).describe()

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        return attention_gradients(
            _as_arrays(inputs), self.wanted, self.scoring, self.multiplying_on(backend)
        )


def _as_arrays(inputs: Sequence[Any]) -> list[Any]:
    return [x if x is None else jax.numpy.asarray(x) for x in inputs]
