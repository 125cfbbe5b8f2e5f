"""Plans `roi_align`, its feature-pyramid form and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, isa_of, launch, scratch, threads
from acl_jax.backends.shapes import detection
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.tensor.limits import MOST_LEVELS, most_roi_taps

_DTYPES = ("float32", "int8", "uint8")  # in the order of the kernel's switch
_DIRECT, _STAGED, _PLANES = range(3)
_STAGING_BYTES = 8 << 20  # shared by all threads, and meant to stay in the last-level cache
_BAND_BYTES = 512 << 10  # one thread's sums, meant to stay in its second-level cache
_ITEM_ELEMENTS = 1 << 14


def _sampling(
    call: Call,
    levels: Sequence[Image],
    blocks: Sequence[int],
    pooled: Image,
    strip_rows: int,
    sort_by_row: bool,
) -> tuple[dict[str, Any], list[Operand]]:
    """The part of the plan that both directions share, and the scratch for its taps and strips."""
    samples, rescaling = call.options["samples"], call.options["rescaling"]
    described = [
        (level, float(np.float32(scale)), rescaling[i][0] if rescaling else 0, blocks[i])
        for i, (level, scale) in enumerate(zip(levels, call.options["scales"], strict=True))
    ]
    taps = max(
        most_roi_taps(samples, pooled.h, x.h) + most_roi_taps(samples, pooled.w, x.w)
        for x in levels
    )
    fields = {
        "levels": described + described[:1] * (MOST_LEVELS - len(levels)),
        "level_count": len(levels),
        "pooled": pooled,
        "samples": samples,
        "aligned": call.options["aligned"],
        "taps_per_region": taps,
        "strip_rows": strip_rows,
        "sort_by_row": sort_by_row,
    }
    strips, rows = pooled.n * ceil_div(pooled.h, strip_rows), sum(x.n * x.h for x in levels)
    table_bytes = 4 * pooled.n * (pooled.h + pooled.w + 1 + 2 * taps)
    return fields, [scratch(table_bytes), scratch(8 * (strips + rows + 2))]


def _inputs(
    rois: Operand, chosen: Operand | None, sources: Sequence[Operand], multipliers: Any = None
) -> list[Any]:
    unused = [None] * (MOST_LEVELS - len(sources))
    return [rois.array, chosen and chosen.array, *[x.array for x in sources], *unused, multipliers]


def _method(levels: Sequence[Image], pooled: Image, layout: str) -> int:
    if pooled.c == 1:
        return _PLANES
    if layout == "NHWC":
        return _DIRECT
    pixels = sum(level.n * level.h * level.w for level in levels)
    worth_staging = pooled.c >= 4 and 32 * pooled.n * pooled.h * pooled.w >= pixels
    return _STAGED if worth_staging else _PLANES


def _staged_channels(level: Image, itemsize: int) -> int:
    """The most that fit, evened out over the blocks, in sixteens: the widest transposition."""
    fit = max(16, _STAGING_BYTES // (level.h * level.w * itemsize) // 16 * 16)
    return round_up(ceil_div(level.c, ceil_div(level.c, fit)), 16)


@CPU.implements(
    "roi_align", "multiscale_roi_align", why_unsupported=detection.why_no_roi_align, widen=True
)
def plan_roi_align(call: Call) -> Any:
    sources, rois, chosen = detection.pyramid(call)
    layout, size = call.options["layout"], call.result.dtype.itemsize
    levels, pooled = [Image.of(x, layout) for x in sources], Image.of(call.result, layout)
    method = _method(levels, pooled, layout)
    blocks = [_staged_channels(level, size) for level in levels]
    staging = max(x.h * x.w * block * size for x, block in zip(levels, blocks, strict=True))

    # Whichever is larger, features or result, is best gone through in order.
    sort_by_row = sum(x.size for x in sources) > call.result.size // 2
    strip_rows = ceil_div(pooled.h, ceil_div(4 * threads(), pooled.n))
    if sort_by_row and method == _DIRECT:
        strip_rows = 1
    sampling, tables = _sampling(call, levels, blocks, pooled, strip_rows, sort_by_row)
    plan = {
        "sampling": sampling,
        "dtype": _DTYPES.index(call.result.dtype.name),
        "zero_point": detection.result_zero_point(call),
        "method": method,
        "strips_per_item": ceil_div(_ITEM_ELEMENTS, strip_rows * pooled.w * max(pooled.c, 16)),
    }
    multipliers = detection.multipliers(call, pooled.c)
    results = [call.result, *tables, scratch(staging if method == _STAGED else 0)]
    return launch(call, "roi_align", plan, _inputs(rois, chosen, sources, multipliers), results)[0]


@CPU.implements(
    "roi_align_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True
)
def plan_adjoint(call: Call) -> Any:
    change, rois = call.operands
    layout = call.options["layout"]
    features, pooled = Image.of(call.result, layout), Image.of(change, layout)
    block = min(features.c, 64)
    row_bytes = 4 * features.w * round_up(block, isa_of(call).lanes)
    bands = max(
        ceil_div(features.h * row_bytes, _BAND_BYTES),
        ceil_div(2 * threads(), features.n * ceil_div(features.c, block)),
    )
    sampling, tables = _sampling(call, [features], [block], pooled, pooled.h, sort_by_row=False)
    plan = {"sampling": sampling, "band_rows": ceil_div(features.h, bands)}
    inputs = _inputs(rois, None, [change])
    return launch(call, "roi_align_adjoint", plan, inputs, [call.result, *tables])[0]
