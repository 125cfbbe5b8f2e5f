"""The mean of each channel over a whole image. `accelerate` emits it."""

from __future__ import annotations

import jax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.derivatives import jvp_of_definition
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator


def channel_means(x: jax.Array, divisor: float, *, backend: str | Choice | None) -> jax.Array:
    """The sums of float32, channels-last images over `divisor`, as `[..., 1, 1, channels]`."""
    result: jax.Array = _channel_means.bind(x, backend=backend, divisor=divisor)
    return result


def channel_means_in_lax(x: jax.Array, *, divisor: float) -> jax.Array:
    return x.sum((-3, -2), keepdims=True) / divisor


_channel_means = Operator(
    "channel_means",
    lambda x, divisor: Struct((*x.shape[:-3], 1, 1, x.shape[-1]), x.dtype),
    channel_means_in_lax,
    Batch("*->*"),
    jvp=jvp_of_definition(channel_means_in_lax),
)
