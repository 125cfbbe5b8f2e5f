"""Which calls `auto` gives to our CUDA kernels: those that measured faster than XLA's on an H200.

A tie goes to XLA, which can fuse its version with the neighbours.
"""

from __future__ import annotations

import math

from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.core.call import Call
from acl_jax.tensor.layout import hwc

_MEDIUM, _LARGE = 24 << 20, 384 << 20

# The bytes of the largest array from which ours is faster.
_FASTER_FROM = {
    **dict.fromkeys(("roi_pool", "roi_pool_tangent", "roi_pool_adjoint", "nms"), 0),
    **dict.fromkeys(("roi_align", "roi_align_adjoint", "multiscale_roi_align"), 0),
    **dict.fromkeys(("max_pool_adjoint", "resample_adjoint", "pick_pixels_adjoint"), _MEDIUM),
    **dict.fromkeys(("avg_pool_adjoint", "max_pool_tangent", "sum_pool"), _LARGE),
    "normalize_adjoint": _LARGE,
    "quantized_conv2d": 0,
}


def _faster_from(call: Call) -> float:
    if call.name in ("pad", "fill_border", "pad_adjoint") and call.options["mode"] != "constant":
        return _LARGE if call.name == "pad_adjoint" else _MEDIUM
    if call.name in ("conv2d", "conv2d_input_adjoint") and _is_depthwise(call):
        return 0
    if call.name == "resample" and call.result.size > call.operands[0].size:
        return _MEDIUM
    if call.name == "avg_pool" and hwc(call.result.shape, call.options["layout"])[:2] == (1, 1):
        return _MEDIUM
    return _FASTER_FROM.get(call.name, math.inf)


def _is_depthwise(call: Call) -> bool:
    filter = FilterBank.of(call.operands[1].shape, call.options["geometry"].groups)
    return filter.is_depthwise and filter.groups > 1


def why_xla(call: Call) -> str | None:
    arrays = (*call.operands, *call.results)
    if max(array.nbytes for array in arrays if array is not None) >= _faster_from(call):
        return None
    return "it is not known to be faster than XLA for this call"
