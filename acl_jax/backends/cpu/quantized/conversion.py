"""Plans the conversions between floats and an int8 layer."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.epilogue import activation_fields
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.temporaries import count_uses
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call
from acl_jax.core.job import Job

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


@CPU.refines_jobs
def fuse_row_endings(job: Job) -> Job:
    """Makes each `finish_rows` part of the product before it, whose sums then stay in cache."""
    uses, launches = count_uses(job), list[Launch]()
    for launch in job.launches:
        if launch.kernel == "finish_rows" and launches and launches[-1].kernel == "int8_conv":
            sums, ranges, totals, bias, residual, result = launch.buffers
            product = launches[-1]
            buffers = [*product.buffers, ranges, totals, bias]
            if buffers[RESULT] is sums and uses[id(sums)] == 2 and buffers[RESIDUAL] is None:
                buffers[RESIDUAL], buffers[RESULT] = residual, result
                layer = dict(product.plan)["layer"]
                stage = layer["stage"] | {"kind": "by_row", "by_row": launch.plan["ending"]}
                plan = dict(product.plan, layer=layer | {"stage": stage})
                launches[-1] = product.replace(plan=plan, buffers=buffers)
                continue
        launches.append(launch)
    return dataclasses.replace(job, launches=launches)
