"""Describes a fused activation to `activation.cl`."""

from __future__ import annotations

import math

import numpy as np

from acl_jax.core.call import Call


def describe_activation(call: Call) -> tuple[str, dict[str, float]]:
    """The macro ACTIVATION for the option `activation`, and the numbers that `activate` takes."""
    activation = call.options.get("activation")
    function, bounds, factor = "CLAMP", (-math.inf, math.inf), 0.0
    if activation is not None and activation.bounds:
        bounds = activation.bounds
    elif activation is not None:
        function, factor = activation.name.upper(), activation.a
    with np.errstate(over="ignore"):
        low, high, factor = np.array([*bounds, factor], np.float32)
    return function, {"low": low, "high": high, "factor": factor}
