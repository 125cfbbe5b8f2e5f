"""The operators that only reorder elements, as the loops that every back end plans."""

from __future__ import annotations

import math

from acl_jax.backends.plan import Image
from acl_jax.core.call import Call

Loop = tuple[int, int, int]  # a length, its stride in the result, and its stride in the source


def _images(call: Call) -> tuple[Image, Image]:
    layout = call.options["layout"]
    return Image.of(call.operands[0], layout), Image.of(call.result, layout)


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
    return _between(call, *_images(call))


def _to_space(call: Call) -> list[Loop]:
    depth, space = _images(call)
    return [(n, src, dst) for n, dst, src in _between(call, space, depth)]


def _shuffled(call: Call) -> list[Loop]:
    source, result = _images(call)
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


def matrices(call: Call) -> tuple[int, int, int]:
    """`relayout` transposes a matrix for each image: how many there are, their rows and columns."""
    *batch, a, b, c = call.operands[0].shape
    from_planes = (call.options["to"] == "NHWC") == (call.name == "relayout")
    return (math.prod(batch), a, b * c) if from_planes else (math.prod(batch), a * b, c)
