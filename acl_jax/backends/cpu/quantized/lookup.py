"""Plans the activation of an 8-bit tensor, which is a table."""

from __future__ import annotations

import numpy as np

from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.core.call import Call

_LAYERS = "int8_conv", "int8_depthwise", "int8_winograd"  # their buffers end in result and table


@CPU.implements("lookup", views="none")
def plan_lookup(call: Call) -> Launches:
    plan = {"count": call.result.size, "table": call.options["table"]}
    return [Launch("lookup", plan, [call.operands[0], call.result])]


@CPU.fuses("lookup")
def fuse_table(layer: Launch, lookup: Launch) -> Launch | None:
    source, target = lookup.buffers
    if (
        layer.kernel not in _LAYERS
        or layer.buffers[-2] is not source
        or layer.buffers[-1] is not None
    ):
        return None
    table = np.frombuffer(dict(lookup.plan)["table"], np.uint8)
    return layer.replace(buffers=[*layer.buffers[:-2], target, table])
