"""Recognizes the one-hot filters with which `lax.conv_general_dilated_patches` copies windows."""

from __future__ import annotations

import itertools

import numpy as np

from acl_jax.core.geometry import Geometry
from acl_jax.graph.constants import evaluate_constant
from acl_jax.graph.nodes import Value


def find_patch_order(weights: Value, geometry: Geometry) -> str | None:
    """If HWIO `weights` copy each element of a window to a channel: `Patching.order`."""
    rows, columns, group_channels, filters = weights.shape
    lengths = {"y": rows, "x": columns, "c": group_channels * geometry.groups}
    if not weights.known or rows * columns == 1 or filters != rows * columns * lengths["c"]:
        return None
    if geometry.input_dilation != (1, 1) or np.min(geometry.padding) < 0:
        return None
    values = evaluate_constant(weights)
    if np.count_nonzero(values) != filters:
        return None
    numbers = np.arange(filters)
    first_channels = numbers // (filters // geometry.groups) * group_channels
    for order in itertools.permutations("cyx"):
        places = np.unravel_index(numbers, [lengths[axis] for axis in order])
        y, x, channel = (places[order.index(axis)] for axis in "yxc")
        own = channel - first_channels
        if np.all((own >= 0) & (own < group_channels)) and np.all(values[y, x, own, numbers] == 1):
            return "".join(order)
    return None
