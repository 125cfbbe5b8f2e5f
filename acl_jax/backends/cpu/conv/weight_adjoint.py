"""Plans the gradient of a convolution in its weights."""

from __future__ import annotations

import math
from typing import Any

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU, isa_of, threads
from acl_jax.backends.cpu.conv.problem import Problem, block_columns, pieces_for_threads
from acl_jax.backends.cpu.conv.weights import group_vectors
from acl_jax.backends.cpu.launch import Launch, Launches, Memory
from acl_jax.backends.cpu.matrix_units import FLOAT32, fastest_arithmetic
from acl_jax.backends.cpu.movement.gather import plan_permutation
from acl_jax.backends.cpu.movement.relayout import plan_transposition
from acl_jax.backends.shapes.conv import FilterBank, Planes
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.core.geometry import Geometry
from acl_jax.core.job import Buffer

_SUMS = 48 << 10  # float32 values of the gradient that an item keeps adding to, in cache
_SLAB_SUMS = 2 << 20  # float32 values in the sums of all slabs
_CHUNK_ENTRIES = 256 << 10  # pointers or copied values through which a chunk of pixels is read
_CHUNK_PIXELS = 128  # summed in registers at once; a slab with fewer is not worth adding up
_ITEM_ROWS, _FEWEST_DEPTH = 288, 48  # of the gradient in one item, and of those from one segment
_ROUNDED_SUMS, _ROUNDED_PIXELS = 160 << 10, 256  # the same in bfloat16, which rounds what it reads
_MOST_ROUNDED_ROWS = 4096  # of an item in bfloat16, which copies them all to scratch memory


def _why_unsupported(call: Call) -> str | None:
    geometry = call.options["geometry"]
    if max(geometry.stride) > 1 and max(geometry.input_dilation) > 1:
        return "its kernel takes a stride or an input dilation, but not both"
    return unless_dtype(*FLOATS)(call)


@CPU.implements(
    "conv2d_weight_adjoint",
    "conv3d_weight_adjoint",
    why_unsupported=_why_unsupported,
    views="none",
    widen=True,
)
def plan_weight_adjoint(call: Call) -> Launches:
    (x, cotangent), geometry = call.operands[:2], call.options["geometry"]
    *window, channels, total = call.result.shape
    if max(geometry.input_dilation) == 1:
        return [_plan_gradient(call, x, cotangent, call.result, geometry)]
    # The transposed convolution has a stride instead, and the same weights flipped and rearranged.
    groups, filters = geometry.groups, total // geometry.groups
    geometry = geometry.transposed(
        geometry.size_of(x.shape), geometry.size_of(cotangent.shape), window
    )
    taps, shape = math.prod(window), (*window, filters, groups * channels)
    flipped, swapped = (Operand.fresh(shape, call.result.dtype) for _ in range(2))
    split = taps, groups, channels, filters
    return [
        _plan_gradient(call, cotangent, x, flipped, geometry),
        plan_transposition(call, flipped, swapped, taps, filters, groups * channels),
        plan_permutation(call, swapped, call.result, split, (0, 2, 1, 3), reversed_axes=[0]),
    ]


def _plan_gradient(
    call: Call, x: Operand, cotangent: Operand, result: Operand, geometry: Geometry
) -> Launch:
    bank = FilterBank.of(result.shape, geometry.groups)
    (planes,) = Planes.each(geometry, x.shape, result.shape, cotangent.shape)
    problem = Problem(Image.of(x), Image.of(cotangent), bank, geometry.plane, planes).flatten()
    buffers: list[Memory] = [x, cotangent, problem.phase_table(), result]
    plan: dict[str, Any]
    if problem.is_one_channel:
        pieces = pieces_for_threads(4 * problem.pixels * result.size, threads())
        plan = {"input": problem.input, "taps_per_piece": ceil_div(result.size, pieces)}
        return Launch("one_channel_weight_adjoint", plan, buffers)
    if bank.is_depthwise:
        wanted = pieces_for_threads(8 * problem.pixels * result.size, threads())
        slabs = min(wanted, problem.output.n * problem.output.h, max(1, _SLAB_SUMS // result.size))
        kernel, plan = "depthwise_weight_adjoint", {"input": problem.input, "slabs": slabs}
    elif vectors := group_vectors(bank, isa_of(call).lanes):
        kernel, plan = (
            "small_groups_weight_adjoint",
            _small_groups_fields(problem, vectors, result.size),
        )
    else:
        kernel, plan = "conv_weight_adjoint", _dense_fields(call, problem, result.size)
    sums = Buffer((plan["slabs"] - 1) * result.nbytes)
    plan["planes"] = problem.planes
    return Launch(kernel, plan, [*buffers, sums], plan.get("arithmetic", FLOAT32))


def _slabs(problem: Problem, wanted: int, size: int) -> int:
    return max(1, min(wanted, problem.pixels // _CHUNK_PIXELS, _SLAB_SUMS // size))


def _small_groups_fields(problem: Problem, vectors: int, size: int) -> dict[str, Any]:
    wanted = pieces_for_threads(4 * problem.pixels * size, threads())
    slabs = _slabs(problem, wanted, size)
    return {
        "input": problem.input,
        "bank": problem.bank,
        "chunk_pixels": max(
            1, min(_CHUNK_PIXELS // 2, _CHUNK_ENTRIES // (problem.bank.h * problem.bank.w))
        ),
        "slabs": slabs,
        "block_pieces": min(vectors, ceil_div(wanted, slabs)),
    }


def _dense_fields(call: Call, problem: Problem, size: int) -> dict[str, Any]:
    bank = problem.bank
    width = block_columns(bank.filters, isa_of(call))
    blocks = bank.groups * ceil_div(bank.filters, width)
    depth = bank.channels * (bank.w if problem.merges_row else 1)
    segments = bank.depth // depth

    arithmetic = fastest_arithmetic(isa_of(call), call.precision)
    is_wide = min(depth, bank.filters, problem.pixels) >= isa_of(call).lanes
    if not is_wide or segments * min(depth, _FEWEST_DEPTH) > _MOST_ROUNDED_ROWS:
        arithmetic = FLOAT32
    wanted = pieces_for_threads(problem.pixels * size, threads())
    sums, side, chunk = _SUMS, _ITEM_ROWS, _CHUNK_PIXELS
    if arithmetic.parts:
        wanted = min(wanted, 2 * threads())
        sums = min(_ROUNDED_SUMS, size * _slabs(problem, wanted, size) // wanted)
        side, chunk = math.isqrt(sums), _ROUNDED_PIXELS // arithmetic.parts

    # Items are about square: each reads its share of the input and of the cotangent once.
    depth_pieces = ceil_div(depth, max(_FEWEST_DEPTH, side // segments))
    rows = ceil_div(depth, depth_pieces) * segments
    block_pieces = ceil_div(blocks, max(1, sums // (rows * width)))
    slabs = _slabs(problem, ceil_div(wanted, depth_pieces * block_pieces), size)
    return {
        "input": problem.input,
        "bank": bank,
        "arithmetic": arithmetic,
        "merges_row": problem.merges_row,
        "block_columns": width,
        "chunk_pixels": max(
            1,
            min(chunk, _CHUNK_ENTRIES // (bank.depth if problem.merges_row else segments)),
        ),
        "slabs": slabs,
        "depth_pieces": depth_pieces,
        "block_pieces": min(blocks, max(block_pieces, ceil_div(wanted, slabs * depth_pieces))),
    }
