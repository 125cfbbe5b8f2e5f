"""Plans the conversions between floats and an int8 layer."""

from __future__ import annotations

import math

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.epilogue import activation_fields
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call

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
    activation = activation_fields(call.options["activation"])
    plan = {"shape": _rows(call), "activation": activation, "middle": call.options["middle"]}
    return [Launch(call.name, plan, [*call.operands, call.result])]
