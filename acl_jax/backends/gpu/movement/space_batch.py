"""Plans `space_to_batch` and `batch_to_space`, static and traced."""

from __future__ import annotations

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import divisor, fill_fields, program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.walk import Walk, steps
from acl_jax.backends.shapes.permutations import TRACED_SPACE_BATCH, space_and_blocks
from acl_jax.backends.shapes.refusals import unless_whole_bytes
from acl_jax.core.call import Call


@implements(
    "space_to_batch", "batch_to_space", why_unsupported=unless_whole_bytes, float16_storage=True
)
@implements(
    "space_to_batch_adjoint",
    "batch_to_space_adjoint",
    *TRACED_SPACE_BATCH,
    why_unsupported=unless_whole_bytes,
)
def plan_space_batch(call: Call, target: Target) -> list[Launch]:
    source, (space, blocks, to_batch) = call.operands[0], space_and_blocks(call)
    walk = Walk.in_units([space, blocks], source.dtype.itemsize)
    unit, area = walk.pack * source.dtype.itemsize, blocks.n // space.n
    count = steps(target, unit)
    rows, columns = (blocks.h * area, blocks.w) if to_batch else (space.h, space.w)
    extent = ceil_div(rows, count), columns
    if len(call.operands) == 2:
        geometry = call.operands[1]
    else:
        geometry = np.array([call.options["block"], *call.options["margins"]], np.int32)
    plan = {
        "walk": walk.fields(*extent),
        "space": walk.strides[0],
        "blocks": walk.strides[1],
        "height": space.h,
        "width": space.w,
        "block_rows": blocks.h,
        "block_columns": blocks.w,
        "block_area": divisor(area),
        "phase_stride": space.n * blocks.n_stride // walk.pack,
        "fill": fill_fields(call.options["fill"]),
    }
    return [
        Launch(
            program(call, "space_batch", UNIT_BYTES=unit, STEPS=count),
            "space_to_batch" if to_batch else "batch_to_space",
            walk.items(*extent),
            [source, geometry, call.result],
            plan,
        )
    ]
