"""Plans `local_response_norm`, and the window sums that its derivatives are made of."""

from __future__ import annotations

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.sampling.resample import plan_weighted_sums
from acl_jax.backends.shapes import sampling
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call

_ITEM_VALUES = 3072  # two buffers of this many floats share L1 with the input
_LINE_VALUES = 16  # in a cache line


@CPU.implements(
    "local_response_norm", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True
)
def plan_response_norm(call: Call) -> Launches:
    x = call.operands[0]
    (outer, middle, inner), radii = x.shape[-3:], call.options["radii"]
    if radii[2]:  # a window never covers all three axes
        stack, stack_radius, length, step, radius = middle, radii[1], inner, 1, radii[2]
    else:
        stack, stack_radius, length, step, radius = outer, radii[0], middle * inner, inner, radii[1]
    longest = max(_ITEM_VALUES, 4 * step * radius)
    piece = min(length, round_up(ceil_div(length, ceil_div(length, longest)), _LINE_VALUES))
    plan = {
        "lines": x.size // length,
        "length": length,
        "stack": stack,
        "stack_radius": stack_radius,
        "step": step,
        "radius": radius,
        "piece": piece,
        "lines_per_item": max(1, _ITEM_VALUES // (length + step * radius)),
        **{name: call.options[name] for name in ("alpha", "beta", "kappa")},
    }
    return [Launch("local_response_norm", plan, [x, call.result])]


@CPU.implements(
    "window_sums",
    "window_sums_adjoint",
    why_unsupported=sampling.unless_short_centred_windows,
    widen=True,
)
def plan_window_sums(call: Call) -> Launches:
    return plan_weighted_sums(call, *sampling.centred_taps(call))
