"""The operations that run on our kernels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from acl_jax.core.choice import Choice
from acl_jax.core.fused import call_fused
from acl_jax.core.geometry import Geometry
from acl_jax.core.invocation import Constant, overlay
from acl_jax.graph import cost
from acl_jax.graph.nodes import Graph, Node, Op, Shape
from acl_jax.ops.activation import Activation
from acl_jax.ops.conv.chain import convolve_chain
from acl_jax.ops.conv.convolution import convolve, multiply_by_transpose, weight_gradient
from acl_jax.ops.movement.pad import copy_into, pad
from acl_jax.ops.movement.patches import Patching, extract_patches
from acl_jax.ops.norm.normalize import normalize
from acl_jax.ops.sampling.lax_pool import pool_as_lax
from acl_jax.ops.sampling.resample import resample
from acl_jax.tensor.arguments import Pair
from acl_jax.tensor.taps import Taps
from acl_jax.tensor.view import SubTensor, sub_tensor


class Layer(Op):
    """An operation on our kernels, with one result. If `writes_views`, `apply` takes `out`."""

    is_ours = True
    has_weights: ClassVar[bool] = True  # whether a `vmap` over its second input makes a loop of it
    # The fields with one entry for each axis, and the entry that leaves an axis alone.
    per_axis: ClassVar[dict[str, Any]] = {}

    @property
    def writes_views(self) -> bool:
        return False

    @property
    def series(self) -> str:
        """What its name starts with. The layers of a series are numbered together."""
        return self.kind

    @property
    def xla_transposes_too(self) -> bool:
        """Whether XLA would need the transposes around it as well, which then cost nothing."""
        return True

    def estimate(self, site: cost.Site) -> cost.Times:
        """Its time on the CPU, and XLA's for what it replaces."""
        raise NotImplementedError

    def describe(self) -> str:
        return self.kind

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        raise NotImplementedError

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        return [self.apply(inputs, backend)]

    @property
    def axes(self) -> list[int]:
        """The axes that the fields in `per_axis` act on."""
        return active_axes(vars(self), self.per_axis)


def active_axes(fields: Any, neutral: dict[str, Any]) -> list[int]:
    entries = ((name, *item) for name in neutral for item in enumerate(fields.get(name) or ()))
    return sorted({axis for name, axis, entry in entries if entry != neutral[name]})


def has_layers(graph: Graph) -> bool:
    return any(node.op.is_ours for node in graph.walk())


def _format_size(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


@dataclasses.dataclass(frozen=True, eq=False)
class Convolution(Layer):
    """`activation(conv(x, w) + bias + residual)` in float32, with NHWC `x` and HWIO `w`.

    The inputs are these four, then the constants of `written_activation`. That graph is the
    activation as the user wrote it, and supplies the derivative, which may be a custom one.
    """

    geometry: Geometry
    window: Pair
    is_dense: bool = False
    declared_dtype: DTypeLike = np.float32  # the dtype of the user's convolution
    absorbed: tuple[str, ...] = ()  # what was folded or fused, in order
    activation: Activation | None = None
    written_activation: Graph | None = None
    is_exact: bool = False  # whether it must sum its products as they are, without Winograd

    @property
    def kind(self) -> str:
        return "dense" if self.is_dense else "conv"

    @property
    def writes_views(self) -> bool:
        return True

    @property
    def xla_transposes_too(self) -> bool:
        return not self.is_dense

    def estimate(self, site: cost.Site) -> cost.Times:
        if self.window == (1, 1) and self.geometry == Geometry():
            return cost.dense(site, has_epilogue=bool(self.absorbed))
        x, result = site.node.operands[0], site.node.output
        return cost.convolution(site, x, result, self.window, self.geometry)

    def describe(self) -> str:
        stride, _, dilation, input_dilation, groups = self.geometry
        steps = {"stride": stride, "dilation": dilation, "transposed by": input_dilation}
        words = [self.kind] if self.is_dense else [self.kind, _format_size(self.window)]
        words += [f"{name} {_format_size(step)}" for name, step in steps.items() if max(step) > 1]
        words += [f"in {groups} groups"] * (groups > 1)
        return " + ".join([" ".join(words), *self.absorbed])

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        return self._convolve(inputs, activation=self.activation, out=out, backend=backend)

    def _convolve(self, inputs: Sequence[Any], **options: Any) -> jax.Array:
        winograd = False if self.is_exact else None
        return convolve(*inputs[:4], geometry=self.geometry, winograd=winograd, **options)

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        written = self.written_activation
        if written is None:
            return super().run(inputs, backend)

        def run_unfused(operands: Sequence[Any]) -> jax.Array:
            total = self._convolve(operands, backend=backend)
            arguments = [total.astype(written.inputs[0].dtype), *operands[4:]]
            return jnp.asarray(written.run(arguments, backend)[0], total.dtype)

        return [_differentiate_as(run_unfused, lambda given: self.apply(given, backend), inputs)]


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Layer):
    """A dense layer that reads traced weights in the order that they have. XLA does its ending.

    It takes NHWC rows, and weights as `[1, 1, inputs, outputs]` or else transposed.
    """

    is_transposed: bool
    series: str = "product"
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

        return [_differentiate_as(in_xla, lambda given: self.apply(given, backend), inputs)]

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        x, w = inputs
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
        return f"{_format_size(self.patching.window)} patches"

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


@dataclasses.dataclass(frozen=True, eq=False)
class WeightGradient(Layer):
    """A convolution's gradient in its HWIO weights, from its NHWC input and its cotangent."""

    geometry: Geometry
    window: Pair
    kind = "conv_gradient"

    def estimate(self, site: cost.Site) -> cost.Times:
        x, cotangent = site.node.operands
        return cost.convolution(site, x, cotangent, self.window, self.geometry)

    def describe(self) -> str:
        return f"weight gradient of conv {_format_size(self.window)}"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        x, cotangent = map(jnp.asarray, inputs)
        return weight_gradient(x, cotangent, self.window, geometry=self.geometry, backend=backend)


@dataclasses.dataclass(frozen=True, eq=False)
class Pad(Layer):
    widths: tuple[Pair, ...]
    mode: str
    fill: float = 0.0
    kind = "padding"
    per_axis: ClassVar[dict[str, Any]] = {"widths": (0, 0)}

    @property
    def writes_views(self) -> bool:
        return True

    def estimate(self, site: cost.Site) -> cost.Times:
        if self.mode == "constant" or len(self.axes) == 1:
            return cost.copy(site, self.axes, self.mode == "constant")
        moved = site.stream(site.node.operands[0], site.node.output)
        return cost.Times(moved, moved * len(self.axes))  # XLA concatenates along each in turn

    def describe(self) -> str:
        return f"{self.mode} pad"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        options: dict[str, Any] = {"constant_values": self.fill, "out": out, "backend": backend}
        return pad(inputs[0], self.widths, self.mode, **options)


class _ImageLayer(Layer):
    """Acts on one or two axes of an array of any rank, which it presents to a kernel as images."""

    @property
    def writes_views(self) -> bool:
        rank = len(vars(self)[next(iter(self.per_axis))])
        return self.axes == [rank - 3, rank - 2]

    def on_images(self, image: jax.Array, **options: Any) -> jax.Array:
        raise NotImplementedError

    def rows_and_columns(self, field: str) -> tuple[Any, Any]:
        entries = [self.per_axis[field], *(vars(self)[field][axis] for axis in self.axes)]
        return entries[-2], entries[-1]

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        x, axes = jnp.asarray(inputs[0]), self.axes
        if out is not None:
            return self.on_images(x, layout="NHWC", backend=backend, out=out)
        first, end = axes[0], axes[0] + len(axes)
        together = jnp.moveaxis(x, axes[-1], end - 1)
        batch, after = together.shape[:first], together.shape[end:]
        size = (1, *together.shape[first:end])[-2:]
        if math.prod(after) > 1 or not batch:
            images = together.reshape(*batch, *size, math.prod(after))
            result = self.on_images(images, layout="NHWC", backend=backend)
            size = result.shape[-3:-1]
        else:  # planes; a unit channel axis is added where the only other axis is the batch
            images = together.reshape(*batch, *[1] * (first == 1), *size)
            result = self.on_images(images, layout="NCHW", backend=backend)
            size = result.shape[-2:]
        return jnp.moveaxis(result.reshape(*batch, *size[-len(axes) :], *after), end - 1, axes[-1])


@dataclasses.dataclass(frozen=True, eq=False)
class Pool(_ImageLayer):
    reduction: str  # "max", "sum" or "avg"
    window: Shape
    stride: Shape
    padding: tuple[Pair, ...]
    exclude_padding: bool = False
    kind = "pool"
    per_axis: ClassVar[dict[str, Any]] = {"window": 1, "stride": 1, "padding": (0, 0)}

    def estimate(self, site: cost.Site) -> cost.Times:
        return cost.windows(site, site.node.output, self.window, self.stride)

    def describe(self) -> str:
        window, stride = (
            _format_size(self.rows_and_columns(field)) for field in ("window", "stride")
        )
        return f"{self.reduction} pool {window}" + f" stride {stride}" * (stride != "1x1")

    def on_images(self, image: jax.Array, **options: Any) -> jax.Array:
        options |= {field: self.rows_and_columns(field) for field in self.per_axis}
        return pool_as_lax(image, self.reduction, exclude_padding=self.exclude_padding, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class MaximumFrom(Pool):
    """A max pool with its own reducer, from the image and any starting value but minus infinity.

    Its derivative is that of `written`, which shares a tangent out among equal maxima.
    """

    written: Op = dataclasses.field(kw_only=True)

    @property
    def writes_views(self) -> bool:
        return False

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        maxima = super().apply(inputs, backend)
        return jax.lax.max(maxima, inputs[1]) if inputs[1:] else maxima

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        if not jnp.issubdtype(inputs[0].dtype, jnp.floating):  # the bytes of an int8 model
            return super().run(inputs, backend)

        def as_written(operands: Sequence[Any]) -> jax.Array:
            start = operands[1:] or [np.asarray(-np.inf, operands[0].dtype)]
            return self.written.run([operands[0], *start], backend)[0]

        return [_differentiate_as(as_written, lambda given: self.apply(given, backend), inputs)]


@dataclasses.dataclass(frozen=True, eq=False)
class PoolGradient(Layer):
    """A pool's gradient, from the cotangent of its result and its input."""

    pool: Pool
    kind = "pool_gradient"

    def estimate(self, site: cost.Site) -> cost.Times:
        return cost.windows(site, site.node.operands[0], self.pool.window, self.pool.stride)

    def describe(self) -> str:
        return f"gradient of {self.pool.describe()}"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        cotangent, x = map(jnp.asarray, inputs)
        return jax.vjp(lambda image: self.pool.apply([image], backend), x)[1](cotangent)[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Resample(_ImageLayer):
    taps: tuple[Taps | None, ...]
    kind = "resize"
    per_axis: ClassVar[dict[str, Any]] = {"taps": None}

    def estimate(self, site: cost.Site) -> cost.Times:
        if site.written.kind != "dot_general":  # a gather, or a broadcast and a reshape
            return cost.copy(site, self.axes, is_simple=site.written.kind != "gather")
        return cost.banded_products(site, {a: taps for a, taps in enumerate(self.taps) if taps})

    def describe(self) -> str:
        width = max(taps.width for taps in self.taps if taps)
        return "nearest resize" if width == 1 else f"resize with {width} taps"

    def on_images(self, image: jax.Array, **options: Any) -> Any:
        rows, columns = self.rows_and_columns("taps")
        return resample(image, rows or Taps.identity(1), columns, **options)


class Copy(Layer):
    """A part of a concatenation that was computed elsewhere."""

    kind = "copy"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        return inputs[0] if out is None else copy_into(inputs[0], out, backend=backend)


@dataclasses.dataclass(frozen=True, eq=False)
class Concatenation(Layer):
    """Joins `branches`, which write straight into the result. The inputs are theirs, in order."""

    branches: tuple[Node, ...]
    axis: int
    kind = "concat"

    def estimate(self, site: cost.Site) -> cost.Times:
        copied = [node.output for node in self.branches if isinstance(node.op, Copy)]
        return cost.concatenation(site, copied, self.axis)

    def describe(self) -> str:
        return "concatenation of " + ", ".join(node.name or "a copy" for node in self.branches)

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        def join(operands: Sequence[Any]) -> jax.Array:
            dealt = _deal_inputs(self.branches, operands)
            parts = [node.op.run(own, backend)[0] for node, own in dealt]
            return jnp.concatenate(parts, self.axis)

        return [_differentiate_as(join, lambda given: self.apply(given, backend), inputs)]

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        first = self.branches[0].output
        shape, corner = list(first.shape), [0] * first.ndim
        shape[self.axis] = sum(node.output.shape[self.axis] for node in self.branches)
        whole = jax.lax.empty(tuple(shape), first.dtype)
        for node, own in _deal_inputs(self.branches, inputs):
            assert isinstance(node.op, Layer)
            whole = node.op.apply(own, backend, sub_tensor(whole, corner, node.output.shape))
            corner[self.axis] += node.output.shape[self.axis]
        return whole


@dataclasses.dataclass(frozen=True, eq=False)
class Chain(Layer):
    """Convolutions that each feed only the next. The inputs are `x`, then the rest of theirs."""

    links: tuple[Node, ...]
    kind = "chain"

    def describe(self) -> str:
        return ", ".join(link.name for link in self.links) + " together, a band of rows at a time"

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        def one_by_one(operands: Sequence[Any]) -> jax.Array:
            x = operands[0]
            for link, own in _deal_inputs(self.links, operands, skip=1):
                (x,) = link.op.run([x, *own], backend)
            return x

        return [_differentiate_as(one_by_one, lambda given: self.apply(given, backend), inputs)]

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        dealt = [own for _, own in _deal_inputs(self.links, inputs, skip=1)]
        weights = [operand for own in dealt for operand in own[:2]]
        layers = [link.op_as(Convolution) for link in self.links]
        links = tuple((layer.geometry, layer.activation) for layer in layers)
        return convolve_chain(inputs[0], dealt[-1][2], weights, links, backend)


def _deal_inputs(
    nodes: Sequence[Node], inputs: Sequence[Any], skip: int = 0
) -> list[tuple[Node, list[Any]]]:
    """Deals `inputs` out to the nodes. The first `skip` of all, and of each, are not dealt."""
    remaining = iter(inputs[skip:])
    return [(node, [next(remaining) for _ in node.inputs[skip:]]) for node in nodes]


def _differentiate_as(
    plain: Callable[[Sequence[Any]], Any], fused: Callable[[Sequence[Any]], Any], inputs: Any
) -> Any:
    """`fused(inputs)`, except that derivatives, `checkify` and the like see `plain(inputs)`."""
    traced = [i for i, x in enumerate(inputs) if x is not None and not isinstance(x, Constant)]
    fixed = [None if i in traced else x for i, x in enumerate(inputs)]
    return call_fused(
        lambda *arrays: fused(overlay(fixed, traced, arrays)),
        lambda *arrays: plain(overlay(fixed, traced, arrays)),
        *[inputs[i] for i in traced],
    )
