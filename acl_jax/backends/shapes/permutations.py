"""The operators that only reorder elements, as the loops that every back end plans."""

from __future__ import annotations

import math

from acl_jax.backends.shapes.image import Image, source_and_result
from acl_jax.core.call import Call

Loop = tuple[int, int, int]  # a length, its stride in the result, and its stride in the source


def _between(call: Call, space: Image, depth: Image) -> list[Loop]:
    block_height, block_width = call.options["block"]
    phase_stride = space.c * depth.c_stride
    return [
        (space.n, depth.n_stride, space.n_stride),
        (depth.h, depth.h_stride, block_height * space.h_stride),
        (depth.w, depth.w_stride, block_width * space.w_stride),
        (block_height, block_width * phase_stride, space.h_stride),
        (block_width, phase_stride, space.w_stride),
        (space.c, depth.c_stride, space.c_stride),
    ]


def _to_depth(call: Call) -> list[Loop]:
    return _between(call, *source_and_result(call))


def _to_space(call: Call) -> list[Loop]:
    depth, space = source_and_result(call)
    return [(n, src, dst) for n, dst, src in _between(call, space, depth)]


def _shuffled(call: Call) -> list[Loop]:
    source, result = source_and_result(call)
    groups, members = call.options["groups"], source.c // call.options["groups"]
    if call.name == "channel_shuffle_adjoint":
        groups, members = members, groups
    return [
        (source.n, result.n_stride, source.n_stride),
        (source.h, result.h_stride, source.h_stride),
        (source.w, result.w_stride, source.w_stride),
        (members, groups * result.c_stride, source.c_stride),
        (groups, result.c_stride, members * source.c_stride),
    ]


RESHUFFLES = {
    "space_to_depth": _to_depth,
    "depth_to_space_adjoint": _to_depth,
    "depth_to_space": _to_space,
    "space_to_depth_adjoint": _to_space,
    "channel_shuffle": _shuffled,
    "channel_shuffle_adjoint": _shuffled,
}


SPACE_BATCH = (
    *("space_to_batch", "batch_to_space_adjoint"),
    *("batch_to_space", "space_to_batch_adjoint"),
)
TRACED_SPACE_BATCH = tuple(f"traced_{name}" for name in SPACE_BATCH)


def matrices(call: Call) -> tuple[int, int, int]:
    """`relayout` transposes a matrix for each image: how many there are, their rows and columns."""
    *batch, a, b, c = call.operands[0].shape
    from_planes = (call.options["to"] == "NHWC") == (call.name == "relayout")
    return (math.prod(batch), a, b * c) if from_planes else (math.prod(batch), a * b, c)


def space_and_blocks(call: Call) -> tuple[Image, Image, bool]:
    """The two sides of one of `SPACE_BATCH`, traced or not, and whether it goes to the blocks."""
    source, result = source_and_result(call)
    if call.name.removeprefix("traced_") in SPACE_BATCH[:2]:
        return source, result, True
    return result, source, False
