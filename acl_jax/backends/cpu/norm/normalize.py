"""Plans the part of batch norm in training that is as large as the image, and its gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, isa_of
from acl_jax.backends.cpu.epilogue import activation_fields
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.norm.rescale import describe_rescaling, launch_rescale
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call, Operand

_ITEM_ELEMENTS = 2**15  # in one piece of work: 128 KB
_FEWEST_ROWS = 16  # each item of the adjoint writes two rows of sums


def _rows(call: Call) -> dict[str, Any]:
    x = call.operands[0]
    channels = x.shape[-1]
    return {
        "rows": x.size // channels,
        "channels": channels,
        "rows_per_item": max(_FEWEST_ROWS, _ITEM_ELEMENTS // channels),
        "activation": activation_fields(call.options["clamp"]),
    }


@CPU.implements("normalize", why_unsupported=unless_dtype("float32"), views="none")
def plan_normalize(call: Call) -> Launches:
    x, *operands = call.operands
    rescaling = describe_rescaling(x, call.options["clamp"], is_gate=False)
    return [launch_rescale(x, operands, call.result, rescaling)]


@CPU.implements("normalize_adjoint", why_unsupported=unless_dtype("float32"), views="none")
def plan_adjoint(call: Call) -> Launches:
    plan, lanes = _rows(call), isa_of(call).lanes
    items, channels = ceil_div(plan["rows"], plan["rows_per_item"]), plan["channels"]
    sums = Operand.fresh((items, 2, round_up(channels, lanes)), np.float32)
    return [Launch("normalize_adjoint", plan, [*call.operands, sums, call.result])]
