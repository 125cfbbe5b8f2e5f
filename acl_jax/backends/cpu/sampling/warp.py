"""Plans `grid_sample`, `crop_and_resize` and their gradients."""

from __future__ import annotations

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU, threads
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.shapes.warp import WARP_ADJOINTS, WARPS, unless_warpable, warp_fields
from acl_jax.core.call import Call

_ITEM_VALUES = 16 << 10  # of the result, in one piece of work
_CACHED_VALUES = 256 << 10  # smaller images are near enough without prefetching


@CPU.implements(*WARPS, why_unsupported=unless_warpable, views="none", widen=True)
def plan_warp(call: Call) -> Launches:
    warp = warp_fields(call)
    plan = {
        "warp": warp,
        "takes_bytes": call.operands[0].dtype == np.uint8,
        "prefetches": call.operands[0].size >= _CACHED_VALUES,
        "rows_per_item": ceil_div(_ITEM_VALUES, warp["samples"].w * warp["samples"].c),
    }
    return [Launch("warp", plan, [*call.operands, call.result])]


@CPU.implements(*WARP_ADJOINTS, why_unsupported=unless_warpable, views="none", widen=True)
def plan_adjoint(call: Call) -> Launches:
    """Each band of an image places all of its samples again, so there are few bands."""
    warp = warp_fields(call)
    images, work = warp["images"], call.operands[0].size + call.result.size
    bands = min(images.h, ceil_div(threads(), images.n), ceil_div(work, _ITEM_VALUES))
    return [Launch("warp_adjoint", {"warp": warp, "bands": bands}, [*call.operands, call.result])]
