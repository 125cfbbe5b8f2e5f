"""Plans `nms`."""

from __future__ import annotations

from typing import Any

import numpy as np

from acl_jax.backends.cpu.backend import CPU, launch, scratch
from acl_jax.backends.shapes.detection import why_no_nms
from acl_jax.core.call import Call

_SHELF_BOXES, _SHELF_BYTES = 64, 64 * 24  # the kernel's unit of kept boxes
_LISTS = 256  # of kept boxes, so that a box is seldom compared with those of another class


@CPU.implements("nms", why_unsupported=why_no_nms, views="none")
def plan_nms(call: Call) -> Any:
    boxes, scores, classes = call.operands
    count, lists = scores.size, 1 if classes is None else _LISTS
    plan = {
        "boxes": count,
        "max_output": call.options["limit"],
        "iou_threshold": call.options["overlap"],
        "score_threshold": call.options["lowest"],
        "lists": lists,
    }
    inputs = [boxes.array, scores.array, classes and _labels(classes.array)]
    shelves = count // _SHELF_BOXES + min(lists, count)
    results = [*call.results, scratch(16 * count), scratch(shelves * _SHELF_BYTES)]
    return launch(call, "nms", plan, inputs, results)[:2]


def _labels(classes: Any) -> Any:
    """Int32 labels that are equal only where the classes are."""
    if classes.dtype.itemsize > 4:
        classes = classes.sort().searchsorted(classes)
    return classes.astype(np.int32)
