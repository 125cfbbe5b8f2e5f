"""Plans the activation of an 8-bit tensor, which is a table."""

from __future__ import annotations

from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.core.call import Call


@CPU.implements("lookup", views="none")
def plan_lookup(call: Call) -> Launches:
    plan = {"count": call.result.size, "table": call.options["table"]}
    return [Launch("lookup", plan, [call.operands[0], call.result])]
