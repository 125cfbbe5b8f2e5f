"""Plans `roi_align`, its feature-pyramid form and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.detection.rois import RoiPlanner, level_table
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.preference import always
from acl_jax.backends.gpu.program import element
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes import detection
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.tensor.limits import MOST_LEVELS, most_roi_taps


def _most_taps(call: Call, levels: Sequence[Operand]) -> tuple[int, int]:
    """The most taps that one roi can have along its rows, and in all."""
    images = [Image.of(x, call.options["layout"]) for x in levels]
    lengths = max(x.h for x in images), max(x.w for x in images)
    rows, columns = (
        most_roi_taps(call.options["samples"], bins, length)
        for bins, length in zip(call.options["size"], lengths, strict=True)
    )
    return rows, rows + columns


def _add_bins(planner: RoiPlanner, levels: np.ndarray, row_taps: int) -> None:
    options, (sources, rois, chosen) = planner.call.options, detection.pyramid(planner.call)
    plan = {
        "grid": planner.grid(len(sources)),
        "row_taps": row_taps,
        "roi_taps": planner.roi_taps,
        "samples": options["samples"],
        "aligned": options["aligned"],
        "is_quantized": bool(options["rescaling"]),
    }
    buffers = rois, chosen or rois, levels, planner.origins, planner.bins, planner.taps
    planner.add("roi_bins", "roi_align_bins", planner.bin_count, buffers, plan)


@implements(
    "roi_align", why_unsupported=detection.why_no_roi_align, beats_xla=always, float16_storage=True
)
@implements("multiscale_roi_align", why_unsupported=detection.why_no_roi_align, beats_xla=always)
def plan_roi_align(call: Call, target: Target) -> list[Launch]:
    sources, rescaling = detection.pyramid(call)[0], call.options["rescaling"] or ()
    row_taps, taps = _most_taps(call, sources)
    planner = RoiPlanner(call, target, sources, call.result, taps)
    features, images = zip(*planner.prepare_features(sources), strict=True)
    levels = level_table(images, call.options["scales"], [level[0] for level in rescaling])
    _add_bins(planner, levels, row_taps)
    items, walk = planner.walk_bins(images)
    limits = np.iinfo(planner.dtype if rescaling else np.int8)
    plan = {
        "pooled": planner.pooled,
        "walk": walk,
        "roi_taps": taps,
        "zero_point": detection.result_zero_point(call),
        "lowest": limits.min,
        "highest": limits.max,
    }
    multipliers = detection.multipliers(call, planner.pooled.c)
    tables = (
        planner.origins,
        planner.bins,
        planner.taps,
        levels,
        levels if multipliers is None else multipliers,
    )
    planner.add(
        "roi_align",
        "roi_align",
        items,
        (*tables, *(features * MOST_LEVELS)[:MOST_LEVELS], call.result),
        plan,
        DTYPE=element(planner.dtype),
        QUANTIZED=bool(rescaling),
        PACK=planner.pack(images),
    )
    return planner.launches


@implements(
    "roi_align_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", beats_xla=always
)
def plan_adjoint(call: Call, target: Target) -> list[Launch]:
    change, (row_taps, taps) = call.operands[0], _most_taps(call, [call.result])
    planner = RoiPlanner(call, target, [call.result], change, taps)
    levels = level_table([planner.pixels(call.result).image], call.options["scales"])
    _add_bins(planner, levels, row_taps)
    planner.add_adjoint(change)
    return planner.launches
