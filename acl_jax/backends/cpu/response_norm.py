"""Plans `local_response_norm`, and the window sums that its derivatives are made of."""

from __future__ import annotations

from typing import Any

import numpy as np

from acl_jax.backends.cpu.launch import CPU, launch
from acl_jax.backends.cpu.resample import weighted_sums
from acl_jax.backends.cpu.separable import unless_small_tables
from acl_jax.backends.plan import ceil_div, round_up
from acl_jax.backends.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call
from acl_jax.tensor.taps import Taps

_ITEM_VALUES = 3072  # two buffers of this many floats share L1 with the input


@CPU.implements("local_response_norm", refuses=unless_dtype(*FLOATS), views="none", widen=True)
def plan_response_norm(call: Call) -> Any:
    x = call.operands[0]
    (outer, middle, inner), radii = x.shape[-3:], call.options["radii"]
    if radii[2]:  # a window never covers all three axes
        stack, stack_radius, length, step, radius = middle, radii[1], inner, 1, radii[2]
    else:
        stack, stack_radius, length, step, radius = outer, radii[0], middle * inner, inner, radii[1]
    longest = max(_ITEM_VALUES, 4 * step * radius)
    piece = min(length, round_up(ceil_div(length, ceil_div(length, longest)), 16))
    plan = {
        "lines": x.size // length,
        "length": length,
        "stack": stack,
        "stack_radius": stack_radius,
        "step": step,
        "radius": radius,
        "piece": piece,
        "lines_per_item": max(1, _ITEM_VALUES // (length + step * radius)),
        **{name: float(call.options[name]) for name in ("alpha", "beta", "kappa")},
    }
    return launch(call, "local_response_norm", plan, [x.array])


def _refuses_sums(call: Call) -> str | None:
    taps = 2 * max(call.options["radii"]) + 1
    return unless_dtype(*FLOATS)(call) or unless_small_tables(call.result.shape[-3:], taps)


@CPU.implements("window_sums", "window_sums_adjoint", refuses=_refuses_sums, widen=True)
def plan_window_sums(call: Call) -> Any:
    """Centred windows are symmetric, so the operator is its own adjoint."""
    radii = call.options["radii"]
    layout, axes = ("NCHW", slice(1, 3)) if radii[2] else ("NHWC", slice(0, 2))
    taps = [
        Taps.boxes(length, np.arange(length) - radius, np.arange(length) + radius + 1)
        for length, radius in zip(call.result.shape[-3:][axes], radii[axes], strict=True)
    ]
    return weighted_sums(call, taps, layout)
