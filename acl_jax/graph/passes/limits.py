"""Which arrays are handed to our kernels."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from acl_jax.graph.nodes import Node, Value

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def why_unsupported(value: Value, axes: Sequence[int] = (), *, empty: bool = False) -> str:
    """Why a kernel that acts on `axes`, and the axes after them, should not get this value."""
    if value.dtype not in _DTYPES:
        return f"it is {value.dtype}; kernels take float32, bfloat16 and float16"
    if value.size == 0 and not empty:
        return "it is empty"
    if axes and any(axis >= min(axes) for axis in value.sharded):
        return "it is explicitly sharded along an axis other than the batch"
    return ""


def suits_kernels(value: Value, axes: Sequence[int] = (), *, empty: bool = False) -> bool:
    return not why_unsupported(value, axes, empty=empty)


def has_own_algorithm(product: Node) -> bool:
    """Whether a convolution or a `dot_general` says how its numbers are to be multiplied."""
    return isinstance(product.params["precision"], (lax.DotAlgorithm, lax.DotAlgorithmPreset))
