"""Plans `roi_pool` and its derivatives."""

from __future__ import annotations

import numpy as np

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.job import Launch
from acl_jax.backends.gpu.program import program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.plan import Image, bin_fractions, fill_pattern
from acl_jax.backends.refusals import FLOATS, INTEGERS, unless_dtype
from acl_jax.core.call import Call, Operand

_SIGNED = {1: "char", 2: "short", 4: "int", 8: "long"}


def _launch(call: Call, kernel: str, items: int, pooled: Operand) -> Launch:
    x, rois = call.operands[:2]
    size, layout = x.dtype.itemsize, call.options["layout"]
    macros: dict[str, int | str] = {"VALUE": "u" * (x.dtype.kind == "u") + _SIGNED[size]}
    if x.dtype.name not in INTEGERS:
        macros["INFINITY_BITS"] = int(np.array(np.inf, x.dtype).view(f"i{size}"))
    values = call.operands[2] if len(call.operands) > 2 else x
    plan = {
        "features": Image.of(x, layout),
        "pooled": Image.of(pooled, layout),
        "scale": np.float32(call.options["scale"]),
        "is_torchvision": call.options["convention"] == "torchvision",
        "fill": fill_pattern(call.options["fill"]),
    }
    buffers = [x, rois, bin_fractions(call.options["size"]), values, call.result]
    return Launch(program(call, "roi_pool", **macros), kernel, items, buffers, plan)


@implements("roi_pool", "roi_pool_tangent", refuses=unless_dtype(*FLOATS, "float64", *INTEGERS))
def plan_roi_pool(call: Call, target: Target) -> list[Launch]:
    return [_launch(call, "roi_pool", call.result.size, call.result)]


@implements("roi_pool_adjoint", refuses=unless_dtype(*FLOATS), views="none", widen=True)
def plan_roi_pool_adjoint(call: Call, target: Target) -> list[Launch]:
    features = Image.of(call.result, call.options["layout"])
    return [_launch(call, "roi_pool_adjoint", features.n * features.c, call.operands[2])]
