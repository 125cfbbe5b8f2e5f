"""Plans softmax and its gradient."""

from __future__ import annotations

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.shapes.norm import around_axis
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call

_ITEM_LENGTH = 2 << 10  # of the tiles in one piece of work, end to end


@CPU.implements(
    "softmax", "softmax_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True
)
def plan_softmax(call: Call) -> Launches:
    outer, length, inner = around_axis(call)
    plan = {
        "outer": outer,
        "length": length,
        "inner": inner,
        "is_log": call.options["log"],
        "beta": call.options["beta"],
        "tiles_per_item": ceil_div(_ITEM_LENGTH, length),
    }
    return [Launch(call.name, plan, [*call.operands[-2:], call.result])]
