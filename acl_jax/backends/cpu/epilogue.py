"""Describes an activation to `kernels/cpu/gemm/epilogue.h`, which several families use."""

from __future__ import annotations

from typing import Any

from acl_jax.backends.abi.declarations import Fields


def activation_fields(activation: Any) -> Fields:
    if activation is None:
        return {"function": "none", "a": 0, "b": 0}
    if activation.bounds:
        return {"function": "clamp", "a": activation.bounds[1], "b": activation.bounds[0]}
    return {"function": activation.name, "a": activation.a, "b": activation.b}


def rescaling_fields(activation: Any, pixels_per_scale: int) -> Fields:
    return {"activation": activation_fields(activation), "pixels_per_scale": pixels_per_scale}
