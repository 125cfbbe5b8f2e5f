"""Plans softmax and its gradient."""

from __future__ import annotations

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import divisor, program
from acl_jax.backends.gpu.target import SECTOR, Target
from acl_jax.backends.gpu.teams import Teams
from acl_jax.backends.shapes.norm import around_axis
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call


@implements(
    "softmax", "softmax_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True
)
def plan_softmax(call: Call, target: Target) -> list[Launch]:
    outer, length, inner = around_axis(call)
    rows = outer * inner
    # Where rows lie side by side, neighbouring items already read neighbouring values.
    teams = Teams.for_reductions(target, rows, length) if inner < SECTOR else Teams(1)
    plan = {
        "rows": rows,
        "length": length,
        "inner": divisor(inner),
        "is_log": call.options["log"],
        "beta": call.options["beta"],
        "unused": 0,
    }
    source, buffers = program(call, "softmax", **teams.macros), [*call.operands[-2:], call.result]
    return [teams.spread(Launch(source, call.name, rows, buffers, plan))]
