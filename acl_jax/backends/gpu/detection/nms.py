"""Plans `nms`."""

from __future__ import annotations

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Argument, Launch
from acl_jax.backends.gpu.preference import always
from acl_jax.backends.gpu.program import program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.detection import why_no_nms
from acl_jax.core.call import Call
from acl_jax.core.job import Buffer

_KEY_BYTES = 8  # a box's sort key is a `ulong`
_FLAG_BYTES = 4  # a `uint` says that a box is dropped
_WORD_BITS = 32  # each word of `rivals` marks this many boxes
_CPU_GROUP = 64  # a CPU runs a work-group on one core, so more items gain nothing
_ROUND = 1024  # boxes; on an H200, half and twice as many are both slower
# The kept boxes are cut into slices, each of which one item compares with a box of the round.
_KEPT_PER_ITEM, _MOST_SLICES = 16, 256


@implements("nms", why_unsupported=why_no_nms, views="none", beats_xla=always)
def plan_nms(call: Call, target: Target) -> list[Launch]:
    (boxes, scores, classes), (indices, count) = call.operands, call.results
    total, limit, overlap = scores.size, call.options["limit"], np.float32(call.options["overlap"])
    group = min(_CPU_GROUP if target.is_cpu else _ROUND, target.largest_group)
    source = program(call, "nms", ROUND=_ROUND, GROUP=group)
    declared = source.declarations()
    plan = {
        "boxes": total,
        "max_output": limit,
        "label_bytes": classes.dtype.itemsize if classes else 0,
        "lowest_score": np.float32(call.options["lowest"]),
        "overlap": overlap,
        "half_ulp": np.float32(float(np.spacing(overlap)) / 2),
    }

    def launch(
        kernel: str, items: int, *buffers: Argument, slices: int = 0, step: int = 0
    ) -> Launch:
        return Launch(source, kernel, items, buffers, plan | {"slices": slices, "step": step})

    keys, run = Buffer(_KEY_BYTES * total), 1
    launches = [launch("nms_keys", max(total, limit), boxes, scores, keys, indices, count)]
    while run < total:
        merged = Buffer(_KEY_BYTES * total)
        launches.append(launch("nms_merge", total, keys, merged, step=run))
        keys, run = merged, run * declared.constant("RUNS")
    ranked, kept = (
        Buffer(declared.size("Candidate") * size) for size in (total, min(total, limit))
    )
    dropped, rivals = Buffer(_FLAG_BYTES * total), Buffer(_ROUND**2 // 8)
    launches.append(launch("nms_gather", total, keys, boxes, classes or scores, ranked, dropped))
    for first in range(0, total, _ROUND):
        slices = min(ceil_div(min(first, limit), _KEPT_PER_ITEM), _MOST_SLICES)
        items = _ROUND * (_ROUND // _WORD_BITS + slices)
        compared = ranked, kept, count, rivals, dropped
        settled = ranked, rivals, dropped, kept, indices, count
        launches += [
            launch("nms_compare", items, *compared, slices=slices, step=first),
            launch("nms_settle", group, *settled, step=first).replace(group=group),
        ]
    return launches
