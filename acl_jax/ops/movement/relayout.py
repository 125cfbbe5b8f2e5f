"""Converts images between NHWC and NCHW, for kernels that take only the first.

XLA's own transposes are fused into scalar loops on the CPU, and can take longer than the layer.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from acl_jax.core.axes import Batch
from acl_jax.core.backend import choose
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator


def relayout(x: jax.Array, to: str, backend: str | Choice | None) -> jax.Array:
    """Converts `x` to the layout `to` from the other one."""
    converted: jax.Array = _relayout.bind(x, backend=choose(backend).lenient(), to=to)
    return converted


def channels_last(x: jax.Array, layout: str, backend: str | Choice | None) -> jax.Array:
    """Images or volumes that are in `layout`, with their channels last."""
    if layout.endswith("C"):
        return x
    if layout == "NCHW":
        return relayout(x, "NHWC", backend)
    *batch, channels, depth, height, width = x.shape
    moved = relayout(x.reshape(*batch, channels, depth, height * width), "NHWC", backend)
    return moved.reshape(*batch, depth, height, width, channels)


def channels_first(x: jax.Array, layout: str, backend: str | Choice | None) -> jax.Array:
    """The inverse of `channels_last`."""
    if layout.endswith("C"):
        return x
    if layout == "NCHW":
        return relayout(x, "NCHW", backend)
    *batch, depth, height, width, channels = x.shape
    moved = relayout(x.reshape(*batch, depth, height * width, channels), "NCHW", backend)
    return moved.reshape(*batch, channels, depth, height, width)


def _shape(x: Struct, *, to: str) -> Struct:
    *batch, a, b, c = x.shape
    return Struct((*batch, *((b, c, a) if to == "NHWC" else (c, a, b))), x.dtype)


def _definition(x: jax.Array, *, to: str) -> jax.Array:
    return jnp.moveaxis(x, *((-3, -1) if to == "NHWC" else (-1, -3)))


_relayout = Operator("relayout", _shape, _definition, Batch("*->*"), linear={0: "relayout_adjoint"})
