"""Plans `nms`."""

from __future__ import annotations

from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.sources import declared_for
from acl_jax.backends.shapes.detection import why_no_nms
from acl_jax.core.call import Call
from acl_jax.core.job import Buffer


@CPU.implements("nms", why_unsupported=why_no_nms, views="none")
def plan_nms(call: Call) -> Launches:
    boxes, scores, classes = call.operands
    count, declared = scores.size, declared_for("nms")
    # With many lists of kept boxes, a box is seldom compared with those of another class.
    lists = 1 if classes is None else declared.constant("kMaxLists")
    plan = {
        "boxes": count,
        "max_output": call.options["limit"],
        "iou_threshold": call.options["overlap"],
        "score_threshold": call.options["lowest"],
        "label_bytes": classes.dtype.itemsize if classes else 0,
        "lists": lists,
    }
    shelves = count // declared.constant("kShelf") + min(lists, count)
    sorting = Buffer(2 * count * declared.size("Candidate"))
    kept = Buffer(shelves * declared.size("Shelf"))
    return [Launch("nms", plan, [boxes, scores, classes, *call.results, sorting, kept])]
