"""`vmap` for every operator.

A mapped image simply gains a batch axis. Any other mapped operand adds a *vmap axis*, which
the operator never sees, and which lowering turns into a loop: XLA's, or the back end's own.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from acl_jax.core.invocation import Constant, Invocation
from acl_jax.core.labels import argument_labels


def batching_rule(
    args: Sequence[jax.Array], axes: Sequence[int | None], *, invocation: Invocation
) -> tuple[list[jax.Array], list[int]]:
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    mapped = [axis is not None for axis in axes]
    starred = [label == "*" for label in argument_labels(invocation, len(args))]
    if _is_one_more_batch_axis(invocation, mapped, starred):
        mapped = starred
        if invocation.result_shape is not None:
            invocation = invocation.replace(result_shape=(size, *invocation.result_shape))
        size = 1 if invocation.batch.broadcasts else size
    else:
        if invocation.parent is not None:
            mapped[invocation.parent] = True
        invocation = invocation.replace(vmap_axes=(tuple(mapped), *invocation.vmap_axes))
    moved = [
        _at_front(arg, axis, size) if wanted else arg
        for arg, axis, wanted in zip(args, axes, mapped, strict=True)
    ]
    results = invocation.operator.apply(invocation, moved)
    return results, [0] * len(results)


def _is_one_more_batch_axis(
    invocation: Invocation, mapped: Sequence[bool], starred: Sequence[bool]
) -> bool:
    batch = invocation.batch
    held = zip(invocation.slots, batch.operands, strict=False)
    return (
        not invocation.vmap_axes
        and all(label == "*" for label in batch.results)
        and all(star for star, has_axis in zip(starred, mapped, strict=True) if has_axis)
        and not any(isinstance(slot, Constant) and label == "*" for slot, label in held)
    )


def _at_front(array: jax.Array, axis: int | None, size: int) -> jax.Array:
    if axis is None:
        return jnp.broadcast_to(array, (size, *array.shape))
    return jnp.moveaxis(array, axis, 0)
