"""Plans `grid_sample`, `crop_and_resize` and their gradients."""

from __future__ import annotations

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import divisors, element, program
from acl_jax.backends.gpu.sampling.indexed import plan_filling
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.warp import WARP_ADJOINTS, WARPS, unless_warpable, warp_fields
from acl_jax.core.call import Call

_CHANNELS, _PLANES = 4, 16  # that share each placing of a sample


@implements(*WARPS, *WARP_ADJOINTS, why_unsupported=unless_warpable, views="none", widen=True)
def plan_warp(call: Call, target: Target) -> list[Launch]:
    plan, is_adjoint = warp_fields(call), call.name in WARP_ADJOINTS
    samples = plan["samples"]
    is_planar = samples.c_stride != 1
    blocks = ceil_div(samples.c, _PLANES if is_planar else _CHANNELS)
    # Neighbouring items take neighbouring values: channels of one pixel, or else pixels.
    lanes = {"lanes": 1 if is_planar else blocks, "blocks": blocks if is_planar else 1}
    plan |= divisors(w=samples.w, h=samples.h, **lanes)
    source = program(call, "warp", DTYPE=element(call.operands[0].dtype), IS_ADJOINT=is_adjoint)
    items = samples.n * samples.h * samples.w * blocks
    launch = Launch(source, "warp", items, [*call.operands, call.result], plan)
    return [plan_filling(call, 0), launch] if is_adjoint else [launch]
