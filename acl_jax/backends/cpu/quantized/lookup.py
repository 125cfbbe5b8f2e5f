"""Plans the activation of an 8-bit tensor, which is a table."""

from __future__ import annotations

from typing import Any

from acl_jax.backends.cpu.backend import CPU, launch
from acl_jax.core.call import Call


@CPU.implements("lookup", views="none")
def plan_lookup(call: Call) -> Any:
    plan = {"count": call.result.size, "table": call.options["table"]}
    return launch(call, "lookup", plan, [call.operands[0].array])
