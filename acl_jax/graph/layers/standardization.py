"""The layers for the norms that take their own statistics, and for softmax."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from acl_jax.core.choice import Choice
from acl_jax.graph import cost
from acl_jax.graph.layers.layer import Layer, differentiate_as
from acl_jax.graph.nodes import Graph
from acl_jax.ops.activation import Activation, familiar_name
from acl_jax.ops.norm.softmax import softmax_along
from acl_jax.ops.norm.standardize import standardize, standardize_gradients
from acl_jax.tensor.statistics import Statistics
from acl_jax.tensor.view import SubTensor

_ROW, _XLA_ROW = 8.0, 6.0  # folding a row's lanes, and taking its root or reciprocal
_TILE_ROWS = 4  # fewer take as long
_LOGARITHM = 6.0
_CACHED_ROWS = 16  # of a softmax, if they are 1 KB or a multiple apart; more evict one another
_GROUPED_CHANNEL = 6.0  # merging the sums of one channel of one image
_XLA_STATISTICS = 2.0  # XLA's passes over the values, over ours
_EXPONENTIALS, _XLA_EXPONENTIALS = 3.0, 6.0  # of one vector, with the passes around them


def _idle_lanes(length: int) -> float:
    """How many times too long it takes, if vectors run along so few values."""
    return max(1, cost.lanes() / 2 / length)


@dataclasses.dataclass(frozen=True, eq=False)
class Standardization(Layer):
    """`activation(standardized(x + residual) * gamma + beta)`, in float32.

    The inputs are x, gamma, beta and the residual, and then the constants of
    `written_activation`, which supplies the derivative.
    """

    statistics: Statistics
    channels: int
    has_residual: bool = False
    activation: Activation | None = None
    written_activation: Graph | None = None
    xla_transposes_too = False

    @property
    def kind(self) -> str:
        if not self.statistics.centres:
            return "rms_norm"
        if self.statistics.pixel_axes == 0:
            return "layer_norm"
        return "instance_norm" if self.statistics.groups == self.channels else "group_norm"

    def estimate(self, site: cost.Site) -> cost.Times:
        x = site.node.operands[0]
        extents, moved = self.statistics.extents(x.shape), site.stream(x, x)
        rows = site.samples * extents.samples * extents.groups
        if extents.pixels == 1:
            ours = moved * _idle_lanes(extents.members) * max(1, _TILE_ROWS / rows) + _ROW * rows
        else:
            ours = 1.5 * moved * _idle_lanes(self.channels)
            ours += _GROUPED_CHANNEL * rows * extents.members + cost.CALL
        return cost.Times(ours, cost.CALL + _XLA_STATISTICS * moved + _XLA_ROW * rows)

    def describe(self) -> str:
        ending = [familiar_name(self.activation)] if self.activation else []
        name = "residual, then " * self.has_residual + self.kind.replace("_", " ")
        return " + ".join([name, *ending])

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        options: dict[str, Any] = {"statistics": self.statistics, "activation": self.activation}
        return standardize(*inputs[:4], **options, backend=backend)

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        written = self.written_activation
        if written is None:
            return super().run(inputs, backend)

        def run_unfused(operands: Sequence[Any]) -> jax.Array:
            plain = standardize(*operands[:4], statistics=self.statistics, backend=backend)
            return jnp.asarray(written.run([plain, *operands[4:]], backend)[0])

        return [differentiate_as(run_unfused, lambda given: self.apply(given, backend), inputs)]


@dataclasses.dataclass(frozen=True, eq=False)
class StandardizationGradients(Layer):
    """Those in x and gamma that are `wanted`, from x, gamma and a cotangent."""

    norm: Standardization
    wanted: tuple[int, ...]
    xla_transposes_too = False

    @property
    def kind(self) -> str:
        return f"{self.norm.kind}_gradient"

    def estimate(self, site: cost.Site) -> cost.Times:
        return cost.Times(*(2 * time for time in self.norm.estimate(site)))

    def describe(self) -> str:
        return f"gradient of {self.norm.describe()}"

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        x, gamma, cotangent = inputs
        if gamma is None and 1 in self.wanted:
            gamma = jnp.ones(self.norm.channels, jnp.float32)
        statistics = self.norm.statistics
        return standardize_gradients(x, gamma, cotangent, self.wanted, statistics, backend)


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax(Layer):
    axis: int
    is_log: bool
    kind = "softmax"
    has_weights = False

    def estimate(self, site: cost.Site) -> cost.Times:
        x = site.node.operands[0]
        length, inner = x.shape[self.axis], math.prod(x.shape[self.axis + 1 :])
        vectors, rows = site.count(x) / cost.lanes(), site.count(x) / length
        along = length if inner == 1 else inner
        ours = _EXPONENTIALS * vectors * max(1, cost.lanes() / along) + _ROW * rows * (inner == 1)
        ours *= 4 if inner > 1 and length > _CACHED_ROWS and inner % 256 == 0 else 1
        ours += _LOGARITHM * rows * self.is_log
        xla = cost.CALL + _XLA_EXPONENTIALS * vectors + _XLA_ROW * rows * (inner == 1)
        return cost.Times(ours + site.stream(x, x), xla + 2 * site.stream(x, x))

    def describe(self) -> str:
        return "log " * self.is_log + "softmax"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        return softmax_along(inputs[0], self.axis, log=self.is_log, backend=backend)
