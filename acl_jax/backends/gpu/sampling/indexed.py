"""Plans maxima with their indices, and the operators that move pixels by indices."""

from __future__ import annotations

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import divisors, fill_fields, program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype, unless_whole_bytes
from acl_jax.backends.shapes.warp import indexing_fields, maxima_fields
from acl_jax.core.call import Call


def plan_filling(call: Call, word: int) -> Launch:
    """Sets every element of a 32-bit result, for a scatter to follow."""
    plan = {"items": call.result.size, "word": word}
    source = program(call, "indexed", UNIT_BYTES=4)
    return Launch(source, "fill_words", call.result.size, [call.result], plan)


@implements("indexed_max_pool", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True)
def plan_maxima(call: Call, target: Target) -> list[Launch]:
    plan, tables = maxima_fields(call)
    plan |= divisors(c=plan["pooled"].c, w=plan["pooled"].w, h=plan["pooled"].h)
    buffers = [*call.operands, *tables, *call.results]
    source = program(call, "indexed", UNIT_BYTES=4)
    return [Launch(source, call.name, call.result.size, buffers, plan)]


@implements("take_pixels", why_unsupported=unless_whole_bytes, views="none")
@implements("last_writers", views="none")
@implements("take_pixels_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True)
def plan_indexing(call: Call, target: Target) -> list[Launch]:
    shape, items = indexing_fields(call), call.operands[-1].size
    plan = {
        "items": items,
        "pixels": shape["pixels"],
        "fill": fill_fields(call.options.get("fill", b"")),
        **divisors(channels=shape["channels"], indices=shape["indices"]),
    }
    source = program(call, "indexed", UNIT_BYTES=call.result.dtype.itemsize)
    launch = Launch(source, call.name, items, [*call.operands, call.result], plan)
    if call.name == "take_pixels":
        return [launch]
    return [plan_filling(call, -1 if call.name == "last_writers" else 0), launch]
