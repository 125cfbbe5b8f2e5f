"""Plans `roi_pool` and its derivatives."""

from __future__ import annotations

import numpy as np

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.detection.rois import Pixels, RoiPlanner, level_table
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.preference import always
from acl_jax.backends.gpu.program import element, fill_fields, index_bytes
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.detection import bin_fractions
from acl_jax.backends.shapes.refusals import FLOATS, INTEGERS, unless_dtype
from acl_jax.core.call import Call
from acl_jax.core.job import Buffer

_INTEGER_TYPES = {"i1": "schar", "i2": "short", "i4": "int", "i8": "long"}
_INTEGER_TYPES |= {"u1": "uchar", "u2": "ushort", "u4": "uint", "u8": "ulong"}


def _element_macros(dtype: np.dtype) -> dict[str, int | str]:
    if dtype.name in FLOATS:
        return {"ELEMENT": "STORED(FLOAT)", "FLOAT": element(dtype)}
    if dtype == np.float64:
        return {"ELEMENT": "long", "IS_FLOAT64": True}
    return {"ELEMENT": _INTEGER_TYPES[f"{dtype.kind}{dtype.itemsize}"]}


def _add_pooling(
    planner: RoiPlanner, keeps: str, features: Pixels, tangent: Pixels, result: Pixels
) -> None:
    call, tables = planner.call, (planner.origins, planner.bins)
    levels = level_table([features.image], [call.options["scale"]])
    planner.add(
        "roi_bins",
        "roi_pool_bins",
        planner.bin_count,
        (call.operands[1], levels, bin_fractions(call.options["size"]), *tables),
        {"grid": planner.grid(), "is_torchvision": call.options["convention"] == "torchvision"},
    )
    pack, (items, walk) = planner.pack([features.image]), planner.walk_bins([features.image])
    planner.add(
        "roi_pool",
        "roi_pool",
        items,
        (*tables, features.buffer, tangent.buffer, result.buffer),
        {
            "features": features.image,
            "pooled": result.image,
            "walk": walk,
            "fill": fill_fields(call.options["fill"]),
        },
        KEEPS=keeps,
        PACK=pack,
        **_element_macros(planner.dtype),
    )


@implements(
    "roi_pool",
    why_unsupported=unless_dtype(*FLOATS, "float64", *INTEGERS),
    beats_xla=always,
    float16_storage=True,
)
def plan_roi_pool(call: Call, target: Target) -> list[Launch]:
    planner = RoiPlanner(call, target, call.operands[:1], call.result)
    (features,) = planner.prepare_features(call.operands[:1])
    _add_pooling(planner, "MAXIMUM", features, features, planner.pixels(call.result))
    return planner.launches


@implements(
    "roi_pool_tangent",
    why_unsupported=unless_dtype(*FLOATS, "float64"),
    views="none",
    beats_xla=always,
)
def plan_tangent(call: Call, target: Target) -> list[Launch]:
    planner = RoiPlanner(call, target, call.operands[:1], call.result)
    features, tangent = planner.prepare_features(call.operands[::2])
    _add_pooling(planner, "TANGENT", features, tangent, planner.pixels(call.result))
    return planner.launches


@implements(
    "roi_pool_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", beats_xla=always
)
def plan_adjoint(call: Call, target: Target) -> list[Launch]:
    x, _, change = call.operands
    planner = RoiPlanner(call, target, [x], change)
    (features,) = planner.prepare_features([x])
    places = Buffer(change.size * index_bytes(planner.largest))
    _add_pooling(planner, "PLACE", features, features, Pixels(places, planner.pooled.interleaved()))
    planner.add_adjoint(change, Pixels(places, features.image))
    return planner.launches
