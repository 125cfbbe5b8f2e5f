"""Plans attention and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, isa_of, threads
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.matrix_units import FLOAT32, Arithmetic, fastest_arithmetic
from acl_jax.backends.cpu.sources import declared_for
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand

_RANK = 3  # the axes after the batch
_MOST_STRIPS = 4  # that share each copy of a block of keys; more would only make items uneven
_ITEMS_PER_THREAD = 8  # enough to even out
_ITEM_VALUES = 2**15  # that one item of a sum reads


def _constant(name: str) -> int:
    return declared_for("attention").constant(name)


def _batch_axes(call: Call) -> list[int]:
    return [axis for axis, size in enumerate(call.result.shape[:-_RANK]) if size > 1]


def _why_unsupported(call: Call) -> str | None:
    if len(_batch_axes(call)) > (most := _constant("kMostBatchAxes")):
        return f"its kernel takes at most {most} batch axes"
    return unless_dtype(*FLOATS)(call)


def _pad_batch(values: Sequence[int], filler: int) -> list[int]:
    return [filler] * (_constant("kMostBatchAxes") - len(values)) + list(values)


def _strides(call: Call, x: Operand | None, head_axis: int, heads: range = range(0)) -> Fields:
    """A `HeadStrides`. `head_axis` is -2 for an array of tokens, and -3 for one of scores."""
    steps = [0] * len(call.result.shape)
    if x is not None:
        steps = [stride * (size > 1) for size, stride in zip(x.shape, x.strides, strict=True)]
    head = steps.pop(head_axis)
    return {
        "offset": head * heads.start,
        "batch": _pad_batch([steps[axis] for axis in _batch_axes(call)], 0),
        "head": head * heads.step,
        "row": steps[-2],
        "column": steps[-1],
    }


def _arithmetic(call: Call) -> Arithmetic:
    """Rounding a tile's factors pays only if each is used for a few vectors of products."""
    (q, k), isa = call.operands[:2], isa_of(call)
    is_large = min(q.shape[-3], k.shape[-3], q.shape[-1]) >= 2 * isa.lanes
    return fastest_arithmetic(isa, call.precision) if is_large else FLOAT32


def _shape(call: Call) -> Fields:
    (q, k, v, bias, mask), heads = call.operands[:5], call.options["heads"]
    return {
        "batch": _pad_batch([call.result.shape[axis] for axis in _batch_axes(call)], 1),
        "heads": len(heads[0]),
        "group": len(heads[0]) // len(heads[1]),
        "queries": q.shape[-3],
        "keys": k.shape[-3],
        "features": q.shape[-1],
        "value_features": v.shape[-1],
        "q": _strides(call, q, -2, heads[0]),
        "k": _strides(call, k, -2, heads[1]),
        "v": _strides(call, v, -2, heads[2]),
        "bias": _strides(call, bias, -3),
        "mask": _strides(call, mask, -3),
        **call.options["scoring"]._asdict(),
        "arithmetic": _arithmetic(call),
    }


def _count_heads(call: Call) -> int:
    """Of the queries, over all samples."""
    return math.prod(call.result.shape[:-_RANK]) * len(call.options["heads"][0])


def _piece_size(call: Call, wanted: int) -> int:
    """The queries in each of about `wanted` pieces of a head: whole vectors, and full strips."""
    queries, strip = call.operands[0].shape[-3], _constant("kStrip")
    strips = ceil_div(queries, strip)
    pieces = min(strips, max(wanted, ceil_div(strips, _MOST_STRIPS)))
    return min(
        round_up(ceil_div(queries, pieces), strip if strips > _MOST_STRIPS else isa_of(call).lanes),
        _MOST_STRIPS * strip,
    )


@CPU.implements("attention", why_unsupported=_why_unsupported, views="none", widen=True)
def plan_attention(call: Call) -> Launches:
    wanted = ceil_div(_ITEMS_PER_THREAD * threads(), _count_heads(call)) if threads() > 1 else 1
    buffers, arithmetic = [*call.operands, call.result], _arithmetic(call)
    halves = {0: "q_type", 1: "k_type", 2: "v_type", len(call.operands): "result_type"}
    types = dict.fromkeys(halves.values(), "float32")
    plan = {"shape": _shape(call), "item_queries": _piece_size(call, wanted), **types}
    if arithmetic.parts != 1:
        halves = {len(call.operands): "result_type"}
    statistics = call.results[1] if call.options["saves"] else None
    return [Launch("attention", plan, [*buffers, statistics], arithmetic, halves=halves)]


@CPU.implements("attention_adjoint", why_unsupported=_why_unsupported, views="none", widen=True)
def plan_adjoint(call: Call) -> Launches:
    *_, result, statistics, cotangent = call.operands
    heads, queries, lanes = _count_heads(call), cotangent.shape[-3], isa_of(call).lanes
    # Each part costs a copy of two gradients, so there are only enough to fill the threads evenly.
    parts = threads() // math.gcd(heads, threads()) if heads < 4 * threads() else 1
    parts = min(parts, ceil_div(4 * threads(), heads))
    chunk = _piece_size(call, parts if parts == 1 else 2 * parts)
    parts = min(parts, ceil_div(queries, chunk))

    gradients = dict(zip(call.options["wanted"], call.results, strict=True))
    sources = parts * len(call.options["heads"][0]) // len(call.options["heads"][1])
    sums: list[Launch] = []
    for slot in {1, 2} & gradients.keys():
        gradient = gradients[slot]
        *rows, length = gradient.shape
        if sources > 1 or length % lanes:
            gradients[slot] = Operand.fresh((*rows, sources, round_up(length, lanes)), np.float32)
            fields = {
                "rows": math.prod(rows),
                "parts": sources,
                "length": length,
                "rows_per_item": ceil_div(_ITEM_VALUES, sources * length),
            }
            sums.append(Launch("sum_attention_parts", fields, [gradients[slot], gradient]))
    plan = {
        "shape": _shape(call),
        "result": _strides(call, result, -2),
        "statistics": _strides(call, statistics, -3),
        "cotangent": _strides(call, cotangent, -2),
        "parts": parts,
        "chunk_queries": chunk,
    }
    buffers = [*call.operands, *map(gradients.get, range(4))]
    return [Launch("attention_adjoint", plan, buffers, _arithmetic(call)), *sums]
