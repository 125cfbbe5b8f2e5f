"""The layers that pad, pool and resize images."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.choice import Choice
from acl_jax.graph import cost
from acl_jax.graph.layers.layer import Layer, differentiate_as, format_size
from acl_jax.graph.nodes import Op, Shape
from acl_jax.ops.movement.pad import pad
from acl_jax.ops.sampling.lax_pool import pool_as_lax
from acl_jax.ops.sampling.resample import resample
from acl_jax.tensor.arguments import Pair
from acl_jax.tensor.taps import Taps
from acl_jax.tensor.view import SubTensor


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
            [*(vars(self)[field][axis] for axis in self.axes[:-2]), *self.rows_and_columns(field)]
            for field in ("window", "stride")
        )
        steps = f" stride {format_size(stride)}" * (max(stride) > 1)
        return f"{self.reduction} pool {format_size(window)}{steps}"

    def apply(
        self, inputs: Sequence[Any], backend: Choice, out: SubTensor | None = None
    ) -> jax.Array:
        if len(self.axes) < 3:
            return super().apply(inputs, backend, out)
        # In this order, the first of equal maxima is the window's first.
        planes = self._along(self.axes[1:]).apply(inputs, backend)
        return self._along(self.axes[:1]).apply([planes], backend)

    def _along(self, axes: Sequence[int]) -> Pool:
        window, stride, padding = (
            tuple(entry if axis in axes else neutral for axis, entry in enumerate(vars(self)[name]))
            for name, neutral in self.per_axis.items()
        )
        return Pool(self.reduction, window, stride, padding)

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

        return [differentiate_as(as_written, lambda given: self.apply(given, backend), inputs)]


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
