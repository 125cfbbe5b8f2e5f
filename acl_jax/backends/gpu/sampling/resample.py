"""Plans `resample`: a gather if it only picks pixels, and otherwise weighted sums."""

from __future__ import annotations

import dataclasses

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.preference import if_medium
from acl_jax.backends.gpu.program import program
from acl_jax.backends.gpu.sampling.separable import AxisTaps, Separable
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.walk import Walk, steps
from acl_jax.backends.shapes import sampling
from acl_jax.backends.shapes.image import source_and_result
from acl_jax.backends.shapes.refusals import FLOATS, unless_whole_bytes
from acl_jax.core.call import Call
from acl_jax.tensor.taps import FRACTION_BITS


@implements(
    "resample",
    why_unsupported=sampling.unless_summable,
    beats_xla=lambda call: call.result.size > call.operands[0].size and if_medium(call),
    float16_storage=True,
)
@implements(
    "resample_adjoint",
    "pick_pixels_adjoint",
    why_unsupported=sampling.unless_summable,
    beats_xla=if_medium,
)
@implements("resample_sums", why_unsupported=sampling.unless_summable)
def plan_sums(call: Call, target: Target) -> list[Launch]:
    is_float = call.operands[0].dtype.name in FLOATS
    rows, columns = (
        AxisTaps.of(taps) if is_float else AxisTaps(taps, taps.fixed_point())
        for taps in sampling.resampling_taps(call)
    )
    sums = Separable.of(call, "SUM", rows, columns, call.options["layout"])
    shift = 2 * FRACTION_BITS if call.result.dtype.itemsize == 1 else 0
    return dataclasses.replace(sums, shift=shift).launches(target)


@implements("pick_pixels", why_unsupported=unless_whole_bytes, float16_storage=True)
def plan_picks(call: Call, target: Target) -> list[Launch]:
    source, (rows, columns) = call.operands[0], sampling.resampling_taps(call)
    walk = Walk.in_units(source_and_result(call), source.dtype.itemsize)
    unit = walk.pack * source.dtype.itemsize
    height = steps(target, unit)
    extent = ceil_div(rows.outputs, height), columns.outputs
    table = np.r_[columns.first, np.pad(rows.first, (0, -rows.outputs % height), "edge")]
    return [
        Launch(
            program(call, "pick_pixels", UNIT_BYTES=unit, STEPS=height),
            "pick_pixels",
            walk.items(*extent),
            [source, table.astype(np.int32), call.result],
            {
                "walk": walk.fields(*extent),
                "rows": rows.outputs,
                "source": walk.strides[0],
                "result": walk.strides[1],
            },
        )
    ]
