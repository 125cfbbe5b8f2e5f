"""Plans maxima with their indices, and the operators that move pixels by indices."""

from __future__ import annotations

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU, threads
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype, unless_whole_bytes
from acl_jax.backends.shapes.warp import indexing_fields, maxima_fields
from acl_jax.core.call import Call

_ITEM_VALUES = 8 << 10  # in one piece of work
_CACHE_LINE = 16  # channels; threads that wrote into one line would take it from each other


@CPU.implements("indexed_max_pool", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True)
def plan_maxima(call: Call) -> Launches:
    plan, tables = maxima_fields(call)
    plan["rows_per_item"] = ceil_div(_ITEM_VALUES, plan["pooled"].w * plan["pooled"].c)
    return [Launch(call.name, plan, [*call.operands, *tables, *call.results])]


@CPU.implements("take_pixels", why_unsupported=unless_whole_bytes, views="none")
def plan_take(call: Call) -> Launches:
    shape = indexing_fields(call)
    plan = {
        "shape": shape,
        "bytes": call.result.dtype.itemsize,
        "per_item": ceil_div(_ITEM_VALUES, shape["channels"]),
        "fill": call.options["fill"].ljust(8, b"\0"),
    }
    return [Launch(call.name, plan, [*call.operands, call.result])]


@CPU.implements("last_writers", views="none")
@CPU.implements(
    "take_pixels_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True
)
def plan_scatter(call: Call) -> Launches:
    shape = indexing_fields(call)
    pieces = min(ceil_div(threads(), shape["images"]), ceil_div(shape["channels"], _CACHE_LINE))
    per_item = ceil_div(_ITEM_VALUES, shape["pixels"] * shape["channels"])
    plan = {"shape": shape, "channel_pieces": pieces, "per_item": per_item}
    return [Launch(call.name, plan, [*call.operands, call.result])]
