"""Plans `local_response_norm`, and the window sums that its derivatives are made of."""

from __future__ import annotations

import dataclasses

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.sampling.separable import AxisTaps, Separable
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes import sampling
from acl_jax.core.call import Call


def _centred_windows(call: Call, reduction: str) -> Separable:
    (rows, columns), layout = sampling.centred_taps(call)
    return Separable.of(call, reduction, AxisTaps.of(rows), AxisTaps.of(columns), layout)


@implements(
    "local_response_norm",
    why_unsupported=sampling.unless_short_centred_windows,
    float16_storage=True,
)
def plan_response_norm(call: Call, target: Target) -> list[Launch]:
    alpha, beta, kappa = (call.options[name] for name in ("alpha", "beta", "kappa"))
    return dataclasses.replace(
        _centred_windows(call, "RESPONSE_NORM"),
        constants=(alpha, beta, kappa),
        macros={"ROOTS": beta in (0.5, 0.75, 1)},
    ).launches(target)


@implements(
    "window_sums", "window_sums_adjoint", why_unsupported=sampling.unless_short_centred_windows
)
def plan_window_sums(call: Call, target: Target) -> list[Launch]:
    return _centred_windows(call, "SUM").launches(target)
