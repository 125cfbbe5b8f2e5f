"""Plans the gradient of a convolution in its weights."""

from __future__ import annotations

from typing import Any

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU, isa_of, launch, scratch, threads
from acl_jax.backends.cpu.conv.problem import Problem, block_columns, pieces_for_threads
from acl_jax.backends.cpu.conv.weights import group_vectors
from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand

_SUMS = 48 << 10  # float32 values of the gradient that an item keeps adding to, in cache
_SLAB_SUMS = 2 << 20  # float32 values in the sums of all slabs
_CHUNK_ENTRIES = 256 << 10  # pointers or copied values through which a chunk of pixels is read


def _why_unsupported(call: Call) -> str | None:
    geometry = call.options["geometry"]
    if geometry.stride != (1, 1) != geometry.input_dilation:
        return "its kernel takes a stride or an input dilation, but not both"
    return unless_dtype(*FLOATS)(call)


@CPU.implements("conv2d_weight_adjoint", why_unsupported=_why_unsupported, views="none", widen=True)
def plan_weight_adjoint(call: Call) -> Any:
    (x, cotangent), geometry = call.operands[:2], call.options["geometry"]
    height, width, channels, total = call.result.shape
    if geometry.input_dilation == (1, 1):
        return _gradient(call, x, cotangent, call.result, geometry)
    # The transposed convolution has a stride instead, and the same weights rearranged.
    groups, filters = geometry.groups, total // geometry.groups
    geometry = geometry.transposed(x.shape[-3:-1], cotangent.shape[-3:-1], (height, width))
    result = Operand.fresh((height, width, filters, groups * channels), call.result.dtype)
    flipped = _gradient(call, cotangent, x, result, geometry)[::-1, ::-1]
    split = flipped.reshape(height, width, filters, groups, channels)
    return split.transpose(0, 1, 4, 3, 2).reshape(call.result.shape)


def _gradient(call: Call, x: Operand, cotangent: Operand, result: Operand, geometry: Any) -> Any:
    filter = FilterBank.of(result.shape, geometry.groups)
    problem = Problem(Image.of(x), Image.of(cotangent), filter, geometry).flattened()
    plan: dict[str, Any]
    if filter.is_depthwise:
        wanted = pieces_for_threads(8 * problem.pixels * result.size, threads())
        slabs = min(wanted, problem.output.n * problem.output.h, max(1, _SLAB_SUMS // result.size))
        kernel, plan = "depthwise_weight_adjoint", {"input": problem.input, "slabs": slabs}
    elif vectors := group_vectors(filter, isa_of(call).lanes):
        kernel, plan = "narrow_weight_adjoint", _narrow(problem, vectors, result.size)
    else:
        kernel, plan = "conv_weight_adjoint", _dense(call, problem, result.size)
    sums = scratch((plan["slabs"] - 1) * result.nbytes)
    inputs = [x.array, cotangent.array, problem.phase_table()]
    return launch(call, kernel, plan, inputs, [result, sums])[0]


def _slabs(problem: Problem, wanted: int, size: int) -> int:
    return max(1, min(wanted, problem.pixels // 128, _SLAB_SUMS // size))


def _narrow(problem: Problem, vectors: int, size: int) -> dict[str, Any]:
    wanted = pieces_for_threads(4 * problem.pixels * size, threads())
    slabs = _slabs(problem, wanted, size)
    return {
        "input": problem.input,
        "filter": problem.filter,
        "chunk_pixels": max(1, min(64, _CHUNK_ENTRIES // (problem.filter.h * problem.filter.w))),
        "slabs": slabs,
        "block_pieces": min(vectors, ceil_div(wanted, slabs)),
    }


def _dense(call: Call, problem: Problem, size: int) -> dict[str, Any]:
    filter = problem.filter
    width = block_columns(filter.filters, isa_of(call))
    blocks = filter.groups * ceil_div(filter.filters, width)
    depth = filter.channels * (filter.w if problem.merges_row else 1)
    segments = filter.depth // depth

    # Items are about square: each reads its share of the input and of the cotangent once.
    depth_pieces = ceil_div(depth, max(48, 288 // segments))
    rows = ceil_div(depth, depth_pieces) * segments
    block_pieces = ceil_div(blocks, max(1, _SUMS // (rows * width)))
    wanted = pieces_for_threads(problem.pixels * size, threads())
    slabs = _slabs(problem, ceil_div(wanted, depth_pieces * block_pieces), size)
    return {
        "input": problem.input,
        "filter": filter,
        "merges_row": problem.merges_row,
        "block_columns": width,
        "chunk_pixels": max(
            1, min(128, _CHUNK_ENTRIES // (filter.depth if problem.merges_row else segments))
        ),
        "slabs": slabs,
        "depth_pieces": depth_pieces,
        "block_pieces": min(blocks, max(block_pieces, ceil_div(wanted, slabs * depth_pieces))),
    }
