"""`grid_sample`, `crop_and_resize` and their adjoints as one plan, and the windows of maxima."""

from __future__ import annotations

from typing import Any

import numpy as np

from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call
from acl_jax.tensor.limits import LONGEST_EXTENT

WARPS = ("grid_sample", "crop_and_resize")
WARP_ADJOINTS = tuple(f"{name}_adjoint" for name in WARPS)


def _images(call: Call) -> tuple[Image, Image]:
    """The large ones, and the samples."""
    first, second = (Image.of(x, call.options["layout"]) for x in (call.operands[0], call.result))
    return (second, first) if call.name in WARP_ADJOINTS else (first, second)


def unless_warpable(call: Call) -> str | None:
    images = _images(call)[0]
    if (size := images.h * images.w * images.c) > LONGEST_EXTENT:
        return f"its kernel takes images of up to {LONGEST_EXTENT} values, not {size}"
    return unless_dtype(*FLOATS, "uint8")(call)


def warp_fields(call: Call) -> dict[str, Any]:
    (images, samples), sampler = _images(call), call.options["sampler"]
    fill = np.frombuffer(call.options.get("fill") or bytes(8), call.result.dtype)[0]

    def axis(length: int, gives_slope: bool) -> dict[str, Any]:
        scale, shift = sampler.scale_and_shift(length)
        fields = {"length": length, "gives_slope": gives_slope, "scale": scale, "shift": shift}
        return fields | {"per_period": 1 / (4 * scale) if scale else 0}

    return {
        "images": images,
        "samples": samples,
        "rows": axis(images.h, sampler.slopes[0]),
        "columns": axis(images.w, sampler.slopes[1]),
        "padding": sampler.padding,
        "is_nearest": sampler.is_nearest,
        "is_crop": call.name.startswith("crop"),
        "fill": float(fill),
    }


def maxima_fields(call: Call) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The plan of `indexed_max_pool`, and its tables of rows and of columns."""
    rows, columns = call.options["rows"], call.options["columns"]
    images = {"images": Image.of(call.operands[0]), "pooled": Image.of(call.result)}
    gaps = {"row_gap": rows.dilation, "column_gap": columns.dilation}
    return images | gaps, [rows.table(), columns.table()]


def indexing_fields(call: Call) -> dict[str, int]:
    """Of the operators whose last operand holds indices into the pixels of other images."""
    indices = Image.of(call.operands[-1])
    other = Image.of(call.operands[0] if call.name == "take_pixels" else call.result)
    sizes = {"indices": indices.h * indices.w, "pixels": other.h * other.w}
    return {"images": indices.n, "channels": indices.c, **sizes}
