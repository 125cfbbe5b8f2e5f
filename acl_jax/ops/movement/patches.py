"""Copies each window of an image into the channels of one pixel, as PyTorch's `unfold` does."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.tensor.arguments import Pair


class Patching(NamedTuple):
    """Which windows are copied, and where to."""

    window: Pair
    stride: Pair
    dilation: Pair
    axes: str  # of the image and of the result: "hwc" or "chw"
    order: str  # of the result's channels: of "c" and the window's "y" and "x", outermost first

    def lengths(self, shape: tuple[int, ...]) -> dict[str, int]:
        """For an image of this shape, the length of each of the result's axes, by its letter."""
        image = dict(zip(self.axes, shape[-3:], strict=True))
        sides = zip("hw", self.window, self.stride, self.dilation, strict=True)
        outputs = {a: (image[a] - (k - 1) * gap - 1) // step + 1 for a, k, step, gap in sides}
        return {"c": image["c"], "y": self.window[0], "x": self.window[1], **outputs}

    @property
    def result_axes(self) -> str:
        """The result's axes, with its channels split up."""
        return self.axes.replace("c", self.order)


def extract_patches(x: jax.Array, patching: Patching, backend: Choice) -> jax.Array:
    """The windows that lie wholly inside `x`."""
    patches: jax.Array = _patches.bind(x, backend=backend, patching=patching)
    return patches


def _shape(x: Struct, *, patching: Patching) -> Struct:
    lengths = patching.lengths(x.shape)
    lengths["c"] *= lengths["y"] * lengths["x"]
    return Struct((*x.shape[:-3], *(lengths[axis] for axis in patching.axes)), x.dtype)


def _definition(x: jax.Array, *, patching: Patching) -> jax.Array:
    lengths, axes, taken = patching.lengths(x.shape), patching.axes, x
    for axis, tap, stride, gap in zip("hw", "yx", patching.stride, patching.dilation, strict=True):
        table = np.add.outer(gap * np.arange(lengths[tap]), stride * np.arange(lengths[axis]))
        taken = jnp.take(taken, table, axes.index(axis) - len(axes), mode="clip")
        axes = axes.replace(axis, tap + axis)
    moved = jnp.moveaxis(taken, [axes.index(a) - 5 for a in patching.result_axes], range(-5, 0))
    return moved.reshape(_shape(Struct(x.shape, x.dtype), patching=patching).shape)


_patches = Operator("patches", _shape, _definition, Batch("*->*"), linear={0: "patches_adjoint"})
