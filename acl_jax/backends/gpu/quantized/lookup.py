"""Plans the activation of an 8-bit tensor, which is a table."""

from __future__ import annotations

import numpy as np

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import WIDEST_UNIT, program
from acl_jax.backends.gpu.target import Target
from acl_jax.core.call import Call


@implements("lookup", views="none")
def plan_lookup(call: Call, target: Target) -> list[Launch]:
    unit = 1 if call.result.size % WIDEST_UNIT else WIDEST_UNIT
    items, table = call.result.size // unit, np.frombuffer(call.options["table"], np.uint8)
    buffers = [call.operands[0], table, call.result]
    return [
        Launch(program(call, "lookup", UNIT_BYTES=unit), "lookup", items, buffers, {"items": items})
    ]
