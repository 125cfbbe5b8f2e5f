"""The small layers between a network's convolutions: norms with given statistics, gates and means.

Their derivatives are XLA's, which fuses those with the rest of a gradient.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from acl_jax.core.choice import Choice
from acl_jax.core.invocation import materialize
from acl_jax.graph import cost
from acl_jax.graph.layers.convolution import Convolution
from acl_jax.graph.layers.layer import Layer, deal_inputs, differentiate_as
from acl_jax.graph.nodes import Graph, Node
from acl_jax.ops.activation import Activation
from acl_jax.ops.conv.rescaled import convolve_rescaled
from acl_jax.ops.norm.rescale import rescale, rescale_in_lax
from acl_jax.ops.sampling.channel_means import channel_means, channel_means_in_lax
from acl_jax.tensor.view import SubTensor

_XLA_SUM = 3.0  # XLA's time for a sum over the pixels, over that of reading them


@dataclasses.dataclass(frozen=True, eq=False)
class Rescale(Layer):
    """`activation((x - centre) * scale + shift + residual)`, channels last.

    The inputs are these five, of which all but `x` may be None, and then the constants of
    `written_activation`, which supplies the derivative. A gate has a scale for each image.
    """

    absorbed: tuple[str, ...]
    is_gate: bool = False
    activation: Activation | None = None
    written_activation: Graph | None = None
    kind = "rescale"
    reads_views = True

    @property
    def writes_views(self) -> bool:
        return True

    def estimate(self, site: cost.Site) -> cost.Times:
        moved = site.stream(site.node.operands[0], site.node.inputs[4], site.node.output)
        return cost.Times(moved, cost.XLA_NORM * moved)

    def describe(self) -> str:
        return " + ".join(self.absorbed)

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        options: dict[str, Any] = {"activation": self.activation, "is_gate": self.is_gate}
        return rescale(inputs[0], inputs[1:4], inputs[4], out=out, backend=backend, **options)

    def run_in_xla(self, inputs: Sequence[Any], backend: Choice) -> jax.Array:
        total, written = rescale_in_lax(*map(materialize, inputs[:5])), self.written_activation
        return written.run([total, *inputs[5:]], backend)[0] if written else total

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        in_xla = functools.partial(self.run_in_xla, backend=backend)
        return [differentiate_as(in_xla, lambda given: self.apply(given, backend), inputs)]


@dataclasses.dataclass(frozen=True, eq=False)
class RescaledConvolution(Layer):
    """A `Convolution` with the `Rescale` before it, after it or both.

    The inputs are the first one's `x`, then the rest of the convolution's, and of the other two's.
    """

    convolution: Node
    before: Node | None
    after: Node | None
    reads_views = True

    @property
    def kind(self) -> str:
        return self.convolution.kind

    @property
    def writes_views(self) -> bool:
        return True

    @property
    def members(self) -> list[Node]:
        """In the order of the inputs."""
        return [node for node in (self.convolution, self.before, self.after) if node]

    def describe(self) -> str:
        first = f"{self.before.op_as(Rescale).describe()}, then " if self.before else ""
        ending = [self.after.op_as(Rescale).describe()] if self.after else []
        return first + " + ".join([self.convolution.op_as(Convolution).describe(), *ending])

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        def one_by_one(operands: Sequence[Any]) -> jax.Array:
            x, own = operands[0], dict(deal_inputs(self.members, operands, skip=1))
            if self.before:
                x = self.before.op_as(Rescale).run_in_xla([x, *own[self.before]], backend)
            (x,) = self.convolution.op.run([x, *own[self.convolution]], backend)
            if self.after:
                x = self.after.op_as(Rescale).run_in_xla([x, *own[self.after]], backend)
            return x

        return [differentiate_as(one_by_one, lambda given: self.apply(given, backend), inputs)]

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        layer = self.convolution.op_as(Convolution)
        own = dict(deal_inputs(self.members, inputs, skip=1))
        w, bias, residual = own[self.convolution][:3]
        options: dict[str, Any] = {"geometry": layer.geometry, "activation": layer.activation}
        if self.before:
            first = self.before.op_as(Rescale)
            options |= {"input_activation": first.activation, "is_gate": first.is_gate}
            options["before"] = own[self.before][:3]
        if self.after:
            _, scale, shift, residual = own[self.after][:4]
            options |= {"after": (scale, shift), "activation": self.after.op_as(Rescale).activation}
        options["winograd"] = False if layer.is_exact else None
        backend = layer.multiplying_on(backend)
        return convolve_rescaled(inputs[0], w, bias, residual, out=out, backend=backend, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class GlobalMean(Layer):
    """The sum of each channel of NHWC images over `divisor`, as images of one pixel."""

    divisor: float
    kind = "mean"

    def estimate(self, site: cost.Site) -> cost.Times:
        read = site.stream(site.node.operands[0])
        return cost.Times(read, _XLA_SUM * read)

    def describe(self) -> str:
        return "global mean"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        return channel_means(inputs[0], self.divisor, backend=backend)

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        def in_xla(operands: Sequence[Any]) -> jax.Array:
            return channel_means_in_lax(operands[0], divisor=self.divisor)

        return [differentiate_as(in_xla, lambda given: self.apply(given, backend), inputs)]
