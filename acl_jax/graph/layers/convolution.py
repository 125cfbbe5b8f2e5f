"""The layers that stand for convolutions and dense layers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from acl_jax.core.backend import is_for_cpu
from acl_jax.core.choice import Choice
from acl_jax.core.geometry import Geometry
from acl_jax.graph import cost
from acl_jax.graph.layers.images import Pad
from acl_jax.graph.layers.layer import Layer, deal_inputs, differentiate_as, format_size
from acl_jax.graph.nodes import Graph, Node, Shape
from acl_jax.ops.activation import Activation
from acl_jax.ops.conv.chain import convolve_chain
from acl_jax.ops.conv.convolution import convolve, multiply_by_transpose, weight_gradient
from acl_jax.ops.movement.patches import Patching, extract_patches
from acl_jax.ops.norm.smooth_activation import SMOOTH_ACTIVATIONS, activate
from acl_jax.tensor.arguments import Pair
from acl_jax.tensor.view import SubTensor

_SMOOTH_STEPS = {
    *("add", "sub", "mul", "div", "neg", "square", "integer_pow", "copy", "convert_element_type"),
    *("exp", "logistic", "tanh", "erf", "erfc"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Convolution(Layer):
    """`activation(conv(x, w) + bias + residual)` in float32, with the channels last.

    The inputs are these four, then the constants of `written_activation`. That graph is the
    activation as the user wrote it, and supplies the derivative, which may be a custom one.
    """

    geometry: Geometry
    window: Shape
    is_dense: bool = False
    is_projection: bool = False  # a dense layer that calibrations of version 1 do not know
    declared_dtype: DTypeLike = np.float32  # the dtype of the user's convolution
    absorbed: tuple[str, ...] = ()  # what was folded or fused, in order
    activation: Activation | None = None
    written_activation: Graph | None = None
    is_exact: bool = False  # whether it must sum its products as they are, without Winograd
    precision: str | None = None
    reads_views = True

    @property
    def kind(self) -> str:
        return "dense" if self.is_dense else "conv"

    @property
    def series(self) -> str:
        if self.geometry.rank == 3:
            return "volume"
        return "projection" if self.is_projection else self.kind

    @property
    def writes_views(self) -> bool:
        return True

    @property
    def xla_transposes_too(self) -> bool:
        return not self.is_dense

    def estimate(self, site: cost.Site) -> cost.Times:
        if (
            self.geometry.reads_single_pixels(self.window)
            and max(*self.geometry.stride, self.geometry.groups) == 1
        ):
            return cost.dense(site, has_epilogue=bool(self.absorbed))
        x, result = site.node.operands[0], site.node.output
        return cost.convolution(site, x, result, self.window, self.geometry)

    def describe(self) -> str:
        stride, _, dilation, input_dilation, groups = self.geometry
        steps = {"stride": stride, "dilation": dilation, "transposed by": input_dilation}
        words = [self.kind] if self.is_dense else [self.kind, format_size(self.window)]
        words += [f"{name} {format_size(step)}" for name, step in steps.items() if max(step) > 1]
        words += [f"in {groups} groups"] * (groups > 1)
        return " + ".join([" ".join(words), *self.absorbed])

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        return self._convolve(inputs, activation=self.activation, out=out, backend=backend)

    def _convolve(self, inputs: Sequence[Any], backend: Choice, **options: Any) -> jax.Array:
        winograd, options["backend"] = (
            False if self.is_exact else None,
            self.multiplying_on(backend),
        )
        return convolve(*inputs[:4], geometry=self.geometry, winograd=winograd, **options)

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        written = self.written_activation
        if written is None:
            return super().run(inputs, backend)

        def run_unfused(operands: Sequence[Any]) -> jax.Array:
            total = self._convolve(operands, backend=backend)
            if (
                self.activation
                and is_for_cpu(backend)
                and _has_plain_slope(self.activation, written)
            ):
                return activate(total, self.activation, backend)
            given = total.astype(written.inputs[0].dtype).reshape(written.inputs[0].shape)
            (result,) = written.run([given, *operands[4:]], backend)
            return jnp.asarray(result, total.dtype).reshape(total.shape)

        return [differentiate_as(run_unfused, lambda given: self.apply(given, backend), inputs)]


def _has_plain_slope(activation: Activation, written: Graph) -> bool:
    """Whether the derivative of what was written is that of the function that it equals."""
    return activation.name in SMOOTH_ACTIVATIONS and all(
        node.kind in _SMOOTH_STEPS and node.output.dtype == np.float32 for node in written.nodes
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Layer):
    """A dense layer that reads traced weights in the order that they have. XLA does its ending.

    It takes NHWC rows, and weights as `[1, 1, inputs, outputs]` or else transposed.
    """

    is_transposed: bool
    series: str = "product"
    precision: str | None = None
    kind = "product"
    xla_transposes_too = False

    def estimate(self, site: cost.Site) -> cost.Times:
        return cost.dense(site)

    def describe(self) -> str:
        return "dense" + " with transposed weights" * self.is_transposed

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        if math.prod(inputs[0].shape[:-1]) > 1:
            return super().run(inputs, backend)

        # One row's gradient in the weights is an outer product, which XLA fuses with its users.
        def in_xla(operands: Sequence[Any]) -> jax.Array:
            x, w = operands[0], jnp.squeeze(operands[1], (0, 1))
            product = w @ x.ravel() if self.is_transposed else x.ravel() @ w
            return jnp.reshape(product, (*x.shape[:-1], -1))

        return [differentiate_as(in_xla, lambda given: self.apply(given, backend), inputs)]

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        (x, w), backend = inputs, self.multiplying_on(backend)
        if self.is_transposed:
            return multiply_by_transpose(x, w, backend)
        return convolve(x, w, geometry=Geometry(), backend=backend)


@dataclasses.dataclass(frozen=True, eq=False)
class Patches(Layer):
    """A convolution whose one-hot filters copy each window of a padded image into channels."""

    patching: Patching
    widths: tuple[Pair, ...]
    kind = "patches"
    series = "conv"

    def estimate(self, site: cost.Site) -> cost.Times:
        ours = site.stream(site.node.operands[0], site.node.output)
        return cost.Times(ours, cost.CALL + ours * math.prod(self.patching.window))

    def describe(self) -> str:
        return f"{format_size(self.patching.window)} patches"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        x = (
            Pad(self.widths, "constant").apply(inputs, backend)
            if np.any(self.widths)
            else inputs[0]
        )
        return extract_patches(x, self.patching, backend)


@dataclasses.dataclass(frozen=True, eq=False)
class WeightGradient(Layer):
    """A convolution's gradient in its HWIO weights, from its NHWC input and its cotangent."""

    geometry: Geometry
    window: Shape
    precision: str | None = None
    kind = "conv_gradient"

    def estimate(self, site: cost.Site) -> cost.Times:
        x, cotangent = site.node.operands
        return cost.convolution(site, x, cotangent, self.window, self.geometry)

    def describe(self) -> str:
        return f"weight gradient of conv {format_size(self.window)}"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        (x, cotangent), backend = map(jnp.asarray, inputs), self.multiplying_on(backend)
        return weight_gradient(x, cotangent, self.window, geometry=self.geometry, backend=backend)


@dataclasses.dataclass(frozen=True, eq=False)
class Chain(Layer):
    """Convolutions that each feed only the next. The inputs are `x`, then the rest of theirs."""

    links: tuple[Node, ...]
    kind = "chain"

    @property
    def label(self) -> str:
        return "+".join(link.name for link in self.links)

    def describe(self) -> str:
        return ", ".join(link.name for link in self.links) + " together, a band of rows at a time"

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        def one_by_one(operands: Sequence[Any]) -> jax.Array:
            x = operands[0]
            for link, own in deal_inputs(self.links, operands, skip=1):
                (x,) = link.op.run([x, *own], backend)
            return x

        return [differentiate_as(one_by_one, lambda given: self.apply(given, backend), inputs)]

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        dealt = [own for _, own in deal_inputs(self.links, inputs, skip=1)]
        weights = [operand for own in dealt for operand in own[:2]]
        layers = [link.op_as(Convolution) for link in self.links]
        links = tuple((layer.geometry, layer.activation) for layer in layers)
        return convolve_chain(inputs[0], dealt[-1][2], weights, links, backend)
