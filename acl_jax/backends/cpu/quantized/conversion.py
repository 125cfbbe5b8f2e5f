"""Plans the conversions between floats and an int8 layer."""

from __future__ import annotations

import math
from typing import Any

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.epilogue import activation_fields
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.matrix_units import has_tiles
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call

RESIDUAL, RESULT = 3, 7  # among an int8 layer's buffers

_ITEM_ELEMENTS = 8 << 10  # in one piece of work, which takes a few microseconds


def _rows(call: Call) -> Fields:
    *rows, columns = call.result.shape
    per_item = ceil_div(_ITEM_ELEMENTS, columns)
    return {"rows": math.prod(rows), "columns": columns, "rows_per_item": per_item}


@CPU.implements("to_bytes", why_unsupported=unless_dtype("float32"), views="none")
def plan_to_bytes(call: Call) -> Launches:
    plan = {"shape": _rows(call), "rows_per_gate": math.prod(call.result.shape[-3:-1])}
    return [Launch(call.name, plan | dict(call.options), [*call.operands, call.result])]


@CPU.implements("rows_to_bytes", why_unsupported=unless_dtype("float32"), views="none")
def plan_rows_to_bytes(call: Call) -> Launches:
    return [Launch(call.name, _rows(call), [*call.operands, *call.results])]


@CPU.implements("finish_rows", why_unsupported=unless_dtype("float32"), views="none")
def plan_finish_rows(call: Call) -> Launches:
    ending = row_ending(call.options["activation"], call.options["middle"], call.result.shape[-1])
    plan = {"shape": _rows(call), "ending": ending}
    return [Launch(call.name, plan, [*call.operands, call.result])]


def row_ending(activation: Any, middle: int, columns: int) -> Fields:
    return {"activation": activation_fields(activation), "middle": middle, "columns": columns}


@CPU.fuses("finish_rows")
def fuse_row_ending(product: Launch, ending: Launch) -> Launch | None:
    """Only beside tiles: it slows vector products by more than a pass over the sums costs."""
    sums, ranges, totals, bias, residual, result = ending.buffers
    buffers = [*product.buffers, ranges, totals, bias]
    if (
        product.kernel != "int8_conv"
        or not has_tiles(dict(product.plan)["staging"].unit)
        or buffers[RESULT] is not sums
        or buffers[RESIDUAL] is not None
    ):
        return None
    buffers[RESIDUAL], buffers[RESULT] = residual, result
    layer = dict(product.plan)["layer"]
    stage = layer["stage"] | {"kind": "by_row", "by_row": dict(ending.plan)["ending"]}
    return product.replace(plan=dict(product.plan, layer=layer | {"stage": stage}), buffers=buffers)
