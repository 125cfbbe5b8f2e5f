"""Moves shards between the two ways of splitting a batch that holds several runs of images.

`space_to_batch` lays out `runs` copies of the batch one after another. The device that owns some
images computes their part of *every* run, but a sharded array gives it one contiguous range.
Both are made of the same chunks, so one all-to-all converts between them.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def regroup(
    shard: jax.Array, axis: int, runs: int, mesh_axes: tuple[str, ...], devices: int, to_runs: bool
) -> jax.Array:
    """From a contiguous range to a part of every run if `to_runs`, otherwise back."""
    if runs == 1:
        return shard
    chunk = np.arange(runs * devices)
    contiguous, by_run = (chunk // runs, chunk % runs), (chunk % devices, chunk // devices)
    source, target = (contiguous, by_run) if to_runs else (by_run, contiguous)

    width = -(-runs // devices)  # the most chunks that one device sends to another
    send = np.zeros((devices, devices, width), np.int32)
    receive = np.zeros((devices, runs), np.int32)
    sent = np.zeros((devices, devices), int)
    for sender, slot, receiver, place in zip(*source, *target, strict=True):
        send[sender, receiver, sent[sender, receiver]] = slot
        receive[receiver, place] = sender * width + sent[sender, receiver]
        sent[sender, receiver] += 1

    me = lax.axis_index(mesh_axes)
    front = jnp.moveaxis(shard, axis, 0)
    chunks = front.reshape(runs, -1)
    arrived = lax.all_to_all(chunks[jnp.asarray(send)[me]], mesh_axes, 0, 0)
    ordered = arrived.reshape(devices * width, -1)[jnp.asarray(receive)[me]]
    return jnp.moveaxis(ordered.reshape(front.shape), 0, axis)
