"""Plans `roi_align`, its feature-pyramid form and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, isa_of, threads
from acl_jax.backends.cpu.launch import Launch, Launches, Memory
from acl_jax.backends.shapes import detection
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.core.job import Buffer
from acl_jax.tensor.limits import MOST_LEVELS, most_roi_taps

_STAGING_BYTES = 8 << 20  # shared by all threads, and meant to stay in the last-level cache
_BAND_BYTES = 512 << 10  # one thread's sums, meant to stay in its second-level cache
_ITEM_ELEMENTS = 1 << 14  # of the result, in one piece of work
_PIXELS_PER_BIN = 32  # with more of the image than this for each bin, transposing does not pay
_BLOCK_CHANNELS = 64  # whose gradient one piece of work sums


def _sampling(
    call: Call,
    levels: Sequence[Image],
    blocks: Sequence[int],
    pooled: Image,
    strip_rows: int,
    sort_by_row: bool,
) -> tuple[dict[str, Any], list[Buffer]]:
    """The part of the plan that both directions share, and the scratch for its taps and strips."""
    samples, rescaling = call.options["samples"], call.options["rescaling"]
    described = [
        {
            "features": level,
            "scale": np.float32(scale),
            "zero_point": rescaling[i][0] if rescaling else 0,
            "block_channels": blocks[i],
        }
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
        "taps_per_roi": taps,
        "strip_rows": strip_rows,
        "sort_by_row": sort_by_row,
    }
    strips, rows = pooled.n * ceil_div(pooled.h, strip_rows), sum(x.n * x.h for x in levels)
    table_bytes = 4 * pooled.n * (pooled.h + pooled.w + 1 + 2 * taps)
    return fields, [Buffer(table_bytes), Buffer(8 * (strips + rows + 2))]


def _inputs(
    rois: Operand,
    chosen: Operand | None,
    sources: Sequence[Operand],
    multipliers: np.ndarray | None = None,
) -> list[Memory]:
    """The buffers up to `kResult`."""
    return [rois, chosen, *sources, *[None] * (MOST_LEVELS - len(sources)), multipliers]


def _method(levels: Sequence[Image], pooled: Image, layout: str) -> str:
    if pooled.c == 1:
        return "planes"
    if layout == "NHWC":
        return "direct"
    pixels = sum(level.n * level.h * level.w for level in levels)
    worth_staging = pooled.c >= 4 and _PIXELS_PER_BIN * pooled.n * pooled.h * pooled.w >= pixels
    return "staged" if worth_staging else "planes"


def _staged_channels(level: Image, itemsize: int) -> int:
    """The most that fit, evened out over the blocks, in sixteens: the widest transposition."""
    fit = max(16, _STAGING_BYTES // (level.h * level.w * itemsize) // 16 * 16)
    return round_up(ceil_div(level.c, ceil_div(level.c, fit)), 16)


@CPU.implements(
    "roi_align", "multiscale_roi_align", why_unsupported=detection.why_no_roi_align, widen=True
)
def plan_roi_align(call: Call) -> Launches:
    sources, rois, chosen = detection.pyramid(call)
    layout, size = call.options["layout"], call.result.dtype.itemsize
    levels, pooled = [Image.of(x, layout) for x in sources], Image.of(call.result, layout)
    method = _method(levels, pooled, layout)
    blocks = [_staged_channels(level, size) for level in levels]
    staging = max(x.h * x.w * block * size for x, block in zip(levels, blocks, strict=True))

    # Whichever is larger, features or result, is best gone through in order.
    sort_by_row = sum(x.size for x in sources) > call.result.size // 2
    strip_rows = ceil_div(pooled.h, ceil_div(4 * threads(), pooled.n))
    if sort_by_row and method == "direct":
        strip_rows = 1
    sampling, tables = _sampling(call, levels, blocks, pooled, strip_rows, sort_by_row)
    plan = {
        "sampling": sampling,
        "dtype": call.result.dtype.name,
        "zero_point": detection.result_zero_point(call),
        "method": method,
        "strips_per_item": ceil_div(_ITEM_ELEMENTS, strip_rows * pooled.w * max(pooled.c, 16)),
    }
    multipliers = detection.multipliers(call, pooled.c)
    results: list[Memory] = [call.result, *tables, Buffer(staging if method == "staged" else 0)]
    return [Launch("roi_align", plan, [*_inputs(rois, chosen, sources, multipliers), *results])]


@CPU.implements(
    "roi_align_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True
)
def plan_adjoint(call: Call) -> Launches:
    change, rois = call.operands
    layout = call.options["layout"]
    features, pooled = Image.of(call.result, layout), Image.of(change, layout)
    block = min(features.c, _BLOCK_CHANNELS)
    row_bytes = 4 * features.w * round_up(block, isa_of(call).lanes)
    bands = max(
        ceil_div(features.h * row_bytes, _BAND_BYTES),
        ceil_div(2 * threads(), features.n * ceil_div(features.c, block)),
    )
    sampling, tables = _sampling(call, [features], [block], pooled, pooled.h, sort_by_row=False)
    plan = {"sampling": sampling, "band_rows": ceil_div(features.h, bands)}
    inputs = _inputs(rois, None, [change])
    return [Launch("roi_align_adjoint", plan, [*inputs, call.result, *tables])]
