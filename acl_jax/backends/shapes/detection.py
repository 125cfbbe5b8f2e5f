"""What the CPU and GPU planners of the ROI operators and `nms` share."""

from __future__ import annotations

import numpy as np

from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand


def why_no_roi_align(call: Call) -> str | None:
    source, target = call.operands[0].dtype, call.result.dtype
    if source != target:
        return f"its kernel keeps the dtype, and cannot turn {source} into {target}"
    return unless_dtype(*FLOATS, "int8", "uint8")(call)


def why_no_nms(call: Call) -> str | None:
    boxes, scores, _ = call.operands
    if boxes.dtype == scores.dtype == np.float32:
        return None
    return "its kernel takes boxes and scores of up to 32 bits, not float64"


def pyramid(call: Call) -> tuple[list[Operand], Operand, Operand | None]:
    """The levels of features, the regions, and the level of each region if there is a choice."""
    first, rois = call.operands[:2]
    return [first, *call.operands[3:]], rois, next(iter(call.operands[2:]), None)


def multipliers(call: Call, channels: int) -> np.ndarray | None:
    """For each level and channel, what turns a fixed-point mean into steps of the result."""
    if not (rescaling := call.options["rescaling"]):
        return None
    return np.array([np.broadcast_to(level[1], channels) for level in rescaling], np.float32)


def result_zero_point(call: Call) -> int:
    return int.from_bytes(call.options["fill"], signed=call.result.dtype == np.int8)


def bin_fractions(size: tuple[int, int]) -> np.ndarray:
    """`p / bins` in float32 for every edge of ACL's ROI bins: the rows', then the columns'."""
    return np.concatenate([np.arange(n + 1, dtype=np.float32) / np.float32(n) for n in size])
