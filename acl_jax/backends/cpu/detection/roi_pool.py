"""Plans `roi_pool` and its derivatives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, fill_pattern
from acl_jax.backends.cpu.backend import CPU, isa_of, threads
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.shapes.detection import bin_fractions
from acl_jax.backends.shapes.image import Image, source_and_result
from acl_jax.backends.shapes.refusals import FLOATS, INTEGERS, unless_dtype
from acl_jax.core.call import Call

_DTYPES = (*FLOATS, "float64", *INTEGERS)
_STAGING_LIMIT = 8 << 20  # bytes of scratch per thread
_FEWEST_BYTES = 16  # of a pixel, for vectors to run over its channels
_PIXELS_PER_BIN = 32  # with more of the image than this for each bin, transposing does not pay
_STAGED_BYTES = 640 << 10  # of transposed planes that a core's cache still serves well
_ITEM_READS = 1 << 16  # in one piece of work; a roi is taken to cover an eighth of the image


def _method(call: Call, features: Image) -> str:
    """Vectors run over channels if there are enough, after a transposition if that pays."""
    size = call.operands[0].dtype.itemsize
    # The channels of one NCHW pixel are adjacent too, but those of its several bins are not.
    if features.c_stride == 1 == Image.of(call.result, call.options["layout"]).c_stride:
        return "direct" if features.c * size >= _FEWEST_BYTES else "rows"
    pixels = features.h * features.w
    bins = call.operands[1].shape[0] * math.prod(call.options["size"])
    fits = pixels * isa_of(call).vector_bytes <= _STAGING_LIMIT
    return (
        "staged"
        if fits and features.c >= 4 and _PIXELS_PER_BIN * bins >= features.n * pixels
        else "rows"
    )


def _staged_vectors(call: Call, features: Image) -> int:
    """Four vectors share a bin's loop overhead, if their planes still fit the cache."""
    isa = isa_of(call)
    fits = features.h * features.w * 4 * isa.vector_bytes <= _STAGED_BYTES
    return 4 if fits and features.c >= 4 * isa.lanes else 1


def _plan(call: Call, pooled: Image, method: str, rois_per_item: int) -> dict[str, Any]:
    x, rois = call.operands[:2]
    return {
        "features": Image.of(x, call.options["layout"]),
        "pooled": pooled,
        "scale": np.float32(call.options["scale"]),
        "is_torchvision": call.options["convention"] == "torchvision",
        "dtype": x.dtype.name,
        "method": method,
        "staged_vectors": _staged_vectors(call, Image.of(x, call.options["layout"])),
        "rois_per_item": min(rois_per_item, rois.shape[0]),
        "fill": fill_pattern(call.options["fill"]),
    }


@CPU.implements("roi_pool", why_unsupported=unless_dtype(*_DTYPES))
def plan_roi_pool(call: Call) -> Launches:
    x, rois = call.operands
    features, pooled = source_and_result(call)
    method = _method(call, features)
    if method == "staged":  # each item transposes its channels, so split rois only if need be
        blocks = features.n * ceil_div(
            features.c, isa_of(call).lanes * _staged_vectors(call, features)
        )
        per_item = ceil_div(pooled.n, ceil_div(threads(), blocks))
    else:
        per_item = ceil_div(_ITEM_READS, features.c * features.h * features.w // 8 + 1)
    buffers = [x, rois, bin_fractions(call.options["size"]), call.result]
    return [Launch("roi_pool", _plan(call, pooled, method, per_item), buffers)]


def _why_no_derivative(call: Call) -> str | None:
    features = Image.of(call.operands[0], call.options["layout"])
    if features.h * features.w >= 2**31 and call.operands[0].dtype != np.float64:
        return f"its kernel numbers pixels in 31 bits, and {features.h}x{features.w} is too many"
    return unless_dtype(*FLOATS, "float64")(call)


@CPU.implements(
    "roi_pool_tangent",
    "roi_pool_adjoint",
    why_unsupported=_why_no_derivative,
    views="none",
    widen=True,
)
def plan_derivative(call: Call) -> Launches:
    x, rois, change = call.operands
    layout = call.options["layout"]
    pooled = Image.of(call.result if call.name == "roi_pool_tangent" else change, layout)
    features = Image.of(x, layout)
    method = "direct" if features.c_stride == 1 else _method(call, features)
    buffers = [x, rois, bin_fractions(call.options["size"]), change, call.result]
    return [Launch(call.name, _plan(call, pooled, method, pooled.n), buffers)]
