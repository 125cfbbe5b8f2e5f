"""Plans `space_to_batch` and `batch_to_space`."""

from __future__ import annotations

from acl_jax.backends.abi.plan import ceil_div, fill_pattern
from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.movement.gather import Axis, Run, plan_gather, whole_axis
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.permutations import SPACE_BATCH, TRACED_SPACE_BATCH, space_and_blocks
from acl_jax.backends.shapes.refusals import unless_whole_bytes
from acl_jax.core.call import Call
from acl_jax.tensor.layout import in_layout


@CPU.implements(*SPACE_BATCH, why_unsupported=unless_whole_bytes)
def plan_static(call: Call) -> Launches:
    space, blocks, to_batch = space_and_blocks(call)
    axes = _to_batch(call, space, blocks)
    return [plan_gather(call, axes if to_batch else list(map(_reverse, axes)))]


def _reverse(axis: Axis) -> Axis:
    return [Run(r.length, r.src, r.src_step, r.dst, r.dst_step) for r in axis if not r.fills]


def _to_batch(call: Call, space: Image, blocks: Image) -> list[Axis]:
    block_height, block_width = call.options["block"]
    (top, _), (left, _) = call.options["margins"]
    phase_stride = space.n * blocks.n_stride
    rows = _phases(
        block_height,
        top,
        (space.h, space.h_stride),
        (blocks.h, blocks.h_stride),
        phase_stride * block_width,
    )
    columns = _phases(
        block_width, left, (space.w, space.w_stride), (blocks.w, blocks.w_stride), phase_stride
    )
    channels = whole_axis(space.c, blocks.c_stride, space.c_stride)
    images = whole_axis(space.n, blocks.n_stride, space.n_stride)
    ordered = in_layout(rows, columns, [channels], call.options["layout"])
    return [images, *(axis for axes in ordered for axis in axes)]


def _phases(
    block: int, before: int, space: tuple[int, int], blocks: tuple[int, int], phase_stride: int
) -> list[Axis]:
    """One spatial axis, whose every `block`-th pixel goes to the same part of the batch."""
    (length, src_stride), (count, dst_stride) = space, blocks
    if block > 1 and before % block == length % block == 0:
        # With no partial blocks, the phase is an axis of its own and the image is walked in order.
        whole = _phases(1, before // block, (length // block, block * src_stride), blocks, 0)
        return [*whole, whole_axis(block, phase_stride, src_stride)]
    runs = []
    for phase in range(block):
        first, end = (min(ceil_div(n - phase, block), count) for n in (before, before + length))
        dst, src = phase * phase_stride, (first * block + phase - before) * src_stride
        runs += [
            Run(first, dst, dst_stride, fills=True),
            Run(end - first, dst + first * dst_stride, dst_stride, src, block * src_stride),
            Run(count - end, dst + end * dst_stride, dst_stride, fills=True),
        ]
    return [runs]


@CPU.implements(*TRACED_SPACE_BATCH, why_unsupported=unless_whole_bytes)
def plan_traced(call: Call) -> Launches:
    (source, geometry), (space, blocks, to_batch) = call.operands, space_and_blocks(call)
    plan = {
        "space": space,
        "blocks": blocks,
        "to_batch": to_batch,
        "element_bytes": source.dtype.itemsize,
        "fill": fill_pattern(call.options["fill"]),
    }
    return [Launch("traced_space_batch", plan, [source, geometry, call.result])]
