"""Plans the conversion between NHWC and NCHW: one matrix transposition for each image."""

from __future__ import annotations

from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.movement.gather import plan_gather, whole_axis
from acl_jax.backends.shapes.permutations import matrices
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand

_THIN = 4  # rows or columns: too few for square blocks


@CPU.implements(
    "relayout",
    "relayout_adjoint",
    why_unsupported=unless_dtype(*FLOATS, "int8", "uint8"),
    views="none",
)
def plan_relayout(call: Call) -> Launches:
    return [plan_transposition(call, call.operands[0], call.result, *matrices(call))]


def plan_transposition(
    call: Call, source: Operand, result: Operand, images: int, rows: int, columns: int
) -> Launch:
    """Transposes each of the dense matrices in `source`."""
    if min(rows, columns) <= _THIN:
        axes = [whole_axis(rows, 1, columns), whole_axis(columns, rows, 1)]
        each = whole_axis(images, rows * columns, rows * columns)
        return plan_gather(call, [each, *axes[:: 1 if rows > columns else -1]], source, result)
    plan = {
        "images": images,
        "rows": rows,
        "columns": columns,
        "element_bytes": source.dtype.itemsize,
    }
    return Launch("transpose_images", plan, [source, result])
