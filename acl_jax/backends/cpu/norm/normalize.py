"""Plans for `kernels/cpu/norm/normalize.cc`."""

from __future__ import annotations

from typing import Any

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, isa_of, launch
from acl_jax.backends.shapes.conv import activation_fields
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call, Operand

_ITEM_ELEMENTS = 2**15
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


def _arrays(call: Call) -> list[Any]:
    return [None if operand is None else operand.array for operand in call.operands]


@CPU.implements("normalize", why_unsupported=unless_dtype("float32"), views="none")
def plan_normalize(call: Call) -> Any:
    return launch(call, "normalize", _rows(call), _arrays(call))


@CPU.implements("normalize_adjoint", why_unsupported=unless_dtype("float32"), views="none")
def plan_adjoint(call: Call) -> Any:
    plan, lanes = _rows(call), isa_of(call).lanes
    items, channels = ceil_div(plan["rows"], plan["rows_per_item"]), plan["channels"]
    sums = Operand.fresh((items, 2, round_up(channels, lanes)), np.float32)
    return launch(call, "normalize_adjoint", plan, _arrays(call), [sums]).sum(0)[:, :channels]
