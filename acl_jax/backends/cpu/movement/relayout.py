"""Plans the conversion between NHWC and NCHW: one matrix transposition for each image."""

from __future__ import annotations

from typing import Any

from acl_jax.backends.cpu.backend import CPU, launch
from acl_jax.backends.cpu.movement.gather import gather, whole_axis
from acl_jax.backends.shapes.permutations import matrices
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call


@CPU.implements(
    "relayout",
    "relayout_adjoint",
    why_unsupported=unless_dtype(*FLOATS, "int8", "uint8"),
    views="none",
)
def plan_relayout(call: Call) -> Any:
    source, (images, rows, columns) = call.operands[0], matrices(call)
    if min(rows, columns) <= 4:  # too thin for square blocks
        axes = [whole_axis(rows, 1, columns), whole_axis(columns, rows, 1)]
        return gather(
            call,
            [
                whole_axis(images, rows * columns, rows * columns),
                *axes[:: 1 if rows > columns else -1],
            ],
        )
    plan = {
        "images": images,
        "rows": rows,
        "columns": columns,
        "element_bytes": source.dtype.itemsize,
    }
    return launch(call, "transpose_images", plan, [source.array])
