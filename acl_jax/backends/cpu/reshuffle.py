"""Plans `space_to_depth`, `depth_to_space` and `channel_shuffle` as gathers."""

from __future__ import annotations

from typing import Any

from acl_jax.backends.cpu.gather import gather, whole_axis
from acl_jax.backends.cpu.launch import CPU
from acl_jax.backends.plan import Image
from acl_jax.backends.refusals import unless_whole_bytes
from acl_jax.core.call import Call

Loop = tuple[int, int, int]  # a length, its stride in the result, and its stride in the source


def _images(call: Call) -> tuple[Image, Image]:
    layout = call.options["layout"]
    return Image.of(call.operands[0], layout), Image.of(call.result, layout)


def _permuted(call: Call, loops: list[Loop]) -> Any:
    """Nests the loops so that the result is written in order."""
    return gather(call, [whole_axis(*loop) for loop in sorted(loops, key=lambda loop: -loop[1])])


def _to_depth(call: Call, space: Image, depth: Image) -> list[Loop]:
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


@CPU.implements("space_to_depth", "depth_to_space_adjoint", refuses=unless_whole_bytes)
def plan_space_to_depth(call: Call) -> Any:
    return _permuted(call, _to_depth(call, *_images(call)))


@CPU.implements("depth_to_space", "space_to_depth_adjoint", refuses=unless_whole_bytes)
def plan_depth_to_space(call: Call) -> Any:
    depth, space = _images(call)
    return _permuted(call, [(n, src, dst) for n, dst, src in _to_depth(call, space, depth)])


@CPU.implements("channel_shuffle", "channel_shuffle_adjoint", refuses=unless_whole_bytes)
def plan_channel_shuffle(call: Call) -> Any:
    source, result = _images(call)
    groups, members = call.options["groups"], source.c // call.options["groups"]
    if call.name == "channel_shuffle_adjoint":
        groups, members = members, groups
    loops = [
        (source.n, result.n_stride, source.n_stride),
        (source.h, result.h_stride, source.h_stride),
        (source.w, result.w_stride, source.w_stride),
        (members, groups * result.c_stride, source.c_stride),
        (groups, result.c_stride, members * source.c_stride),
    ]
    return _permuted(call, loops)
