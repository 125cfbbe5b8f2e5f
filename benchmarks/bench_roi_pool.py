"""roi_pool beside torchvision, with torchvision's bins.

Target: 20x at 256 channels.
"""

from __future__ import annotations

import numpy as np

import acl_jax as acl
from benchmarks.detection_inputs import in_layout
from benchmarks.harness import (
    jitted,
    milliseconds,
    race,
    random,
    random_rois,
    ratio,
    require_agreement,
    selected,
    torch_module,
)
from benchmarks.report import Table

torch = torch_module()


def _report(table: Table, shape: tuple[int, ...], boxes: int, scale: float, layout: str) -> None:
    import torchvision

    if not selected(name := f"{shape[1]} channels, {shape[2]}x{shape[3]}, {boxes} boxes, {layout}"):
        return
    nchw, rois = random(shape), random_rois(boxes, shape[0], shape[2] / scale, shape[3] / scale)
    x = in_layout(nchw, layout)
    tensors = torch.from_numpy(nchw), torch.from_numpy(rois)
    contenders = {
        "ours": jitted(
            lambda x, r: acl.roi_pool(x, r, 7, scale, convention="torchvision", layout=layout),
            x,
            rois,
        ),
        "torchvision": lambda: torchvision.ops.roi_pool(*tensors, 7, scale),
    }
    ours = np.moveaxis(np.asarray(contenders["ours"]()), layout.index("C"), 1)
    require_agreement(name, ours, contenders["torchvision"]())
    times = race(contenders)
    table.row(name, milliseconds(times["ours"]), ratio(times, "torchvision"))


def main() -> None:
    table = Table("roi_pool to 7x7", ["Case", "ms", "torchvision"])
    for shape, scale in (
        ((1, 256, 38, 50), 1 / 16),
        ((2, 256, 100, 136), 1 / 8),
        ((1, 3, 600, 800), 1),
    ):
        for layout in "NHWC", "NCHW":
            _report(table, shape, 300, scale, layout)
