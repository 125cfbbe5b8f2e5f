"""roi_align, its gradient, its feature-pyramid form and nms, beside torchvision and plain JAX.

Targets, against torchvision: roi_align 20x, its gradient 10x, nms on 5,000 boxes 5x.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import acl_jax as acl
from benchmarks.detection_inputs import IMAGE, LAYOUTS, detections, in_layout, pyramid
from benchmarks.harness import (
    Contender,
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
# Features, spatial scale, boxes, bins along a side, samples along a side of a bin.
ROI_CASES = (
    ((1, 256, 38, 50), 1 / 16, 300, 7, 2),
    ((1, 256, 38, 50), 1 / 16, 300, 7, 0),
    ((1, 256, 38, 50), 1 / 16, 300, 14, 2),
    ((1, 256, 50, 68), 1 / 16, 1000, 7, 2),
    ((1, 256, 50, 68), 1 / 16, 1000, 14, 2),
    ((2, 256, 100, 136), 1 / 8, 512, 7, 2),
    ((1, 256, 200, 272), 1 / 4, 1000, 7, 2),
)
_BY_HAND_LIMIT = 300 * 7 * 7  # bins; beyond this its temporaries take gigabytes


def roi_align_by_hand(x: Any, rois: Any, bins: int, scale: float, samples: int) -> Any:
    """The usual port to JAX: four gathers of every sample. NHWC, and boxes inside the image."""
    steps = (jnp.arange(bins * samples) + 0.5) / (bins * samples)

    def taps(first: Any, last: Any, length: int) -> list[tuple[Any, Any]]:
        at = jnp.minimum(first + steps * jnp.maximum(last - first, 1), length - 1)
        low = at.astype(jnp.int32)
        return [(low, 1 - (at - low)), (jnp.minimum(low + 1, length - 1), at - low)]

    def one(roi: Any) -> Any:
        x1, y1, x2, y2 = roi[1:] * scale
        values = sum(
            x[roi[0].astype(jnp.int32), rows[:, None], columns] * jnp.outer(down, across)[..., None]
            for rows, down in taps(y1, y2, x.shape[1])
            for columns, across in taps(x1, x2, x.shape[2])
        )
        return values.reshape(bins, samples, bins, samples, -1).mean((1, 3))

    return jax.vmap(one)(rois)


def nms_by_hand(boxes: Any, scores: Any, threshold: float) -> Any:
    """The usual port to JAX: a matrix of every pair's IoU, and a loop over its rows."""
    order = jnp.argsort(-scores)
    near, far = boxes[order, :2], boxes[order, 2:]
    area = (far - near).prod(1)
    sides = jnp.minimum(far[:, None], far) - jnp.maximum(near[:, None], near)
    shared = jnp.maximum(sides[..., 0], 0) * jnp.maximum(sides[..., 1], 0)
    drops = jnp.triu(shared / (area[:, None] + area - shared) > threshold, 1)
    kept = lax.fori_loop(
        0, len(order), lambda i, kept: kept & ~(kept[i] & drops[i]), jnp.ones(len(order), bool)
    )
    return jnp.append(order, -1)[jnp.nonzero(kept, size=len(order), fill_value=-1)[0]]


def _race_layouts(table: Table, name: str, contenders: dict[str, Contender]) -> None:
    want = contenders["torchvision"]()
    for peer in contenders.keys() - {"torchvision"}:
        layout = peer if peer in LAYOUTS else "NHWC"
        require_agreement(f"{name}, {peer}", contenders[peer](), in_layout(want, layout), 1e-4)
    times = race(contenders)
    cells = [
        cell
        for layout in LAYOUTS
        for cell in (milliseconds(times[layout]), f"{times['torchvision'] / times[layout]:.1f}x")
    ]
    peers = [milliseconds(times[p]) if p in times else "n/a" for p in ("torchvision", "by hand")]
    table.row(name, *cells, *peers)


def _gradient_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, rois, change: jax.vjp(lambda x: function(x, rois), x)[1](change)[0]


def _roi_align(table: Table, case: tuple[Any, ...], gradient: bool) -> None:
    import torchvision

    shape, scale, boxes, bins, samples = case
    name = (
        f"{'gradient' if gradient else 'roi_align'}, {'x'.join(map(str, shape))}, {boxes} boxes, "
        f"{bins}x{bins}, {f'{samples}x{samples} samples' if samples else 'adaptive'}"
    )
    if not selected(name):
        return
    x, rois = random(shape), random_rois(boxes, shape[0], shape[2] / scale, shape[3] / scale)
    change = random((boxes, shape[1], bins, bins), seed=1) if gradient else None

    def contender(function: Callable[..., Any], layout: str) -> Contender:
        if gradient:
            arrays = in_layout(x, layout), rois, in_layout(change, layout)
            return jitted(_gradient_of(function), *arrays)
        return jitted(function, in_layout(x, layout), rois)

    ours = functools.partial(
        acl.roi_align, output_size=bins, spatial_scale=scale, sampling_ratio=samples
    )
    contenders = {
        layout: contender(functools.partial(ours, layout=layout), layout) for layout in LAYOUTS
    }
    if samples and boxes * bins * bins <= _BY_HAND_LIMIT:
        by_hand = functools.partial(roi_align_by_hand, bins=bins, scale=scale, samples=samples)
        contenders["by hand"] = contender(by_hand, "NHWC")
    image = torch.from_numpy(x).requires_grad_(gradient)
    contenders["torchvision"] = forward = functools.partial(
        torchvision.ops.roi_align, image, torch.from_numpy(rois), bins, scale, samples
    )
    if gradient:
        pooled, cotangent = forward(), torch.from_numpy(change)
        contenders["torchvision"] = lambda: torch.autograd.grad(pooled, image, cotangent, True)[0]
    _race_layouts(table, name, contenders)


def _multiscale(table: Table, boxes: int, bins: int) -> None:
    import torchvision

    if not selected(name := f"multiscale, 4 levels of 800x1088, {boxes} boxes, {bins}x{bins}"):
        return
    levels, scales, rois = pyramid(boxes)
    ours = functools.partial(
        acl.multiscale_roi_align, output_size=bins, spatial_scales=scales, sampling_ratio=2
    )
    contenders = {
        layout: jitted(
            functools.partial(ours, layout=layout), [in_layout(x, layout) for x in levels], rois
        )
        for layout in LAYOUTS
    }
    named = {str(i): torch.from_numpy(x) for i, x in enumerate(levels)}
    pool = torchvision.ops.MultiScaleRoIAlign(list(named), bins, 2)
    contenders["torchvision"] = lambda: pool(named, [torch.from_numpy(rois[:, 1:])], [IMAGE])
    _race_layouts(table, name, contenders)


def _nms(table: Table, count: int, overlap: float, classes: int, limit: int | None) -> None:
    import torchvision

    name = f"nms, {count} boxes, IoU {overlap}" + f", {classes} classes" * (classes > 1)
    if not selected(name := name + f", first {limit}" * bool(limit)):
        return
    boxes, scores, labels = detections(count, classes)
    tensors = [torch.from_numpy(array) for array in (boxes, scores, labels)]
    contenders = {
        "ours": jitted(
            lambda b, s, c: acl.nms(b, s, overlap, max_output=limit, classes=c)[0],
            boxes,
            scores,
            labels if classes > 1 else None,
        ),
        "torchvision": lambda: (
            torchvision.ops.batched_nms(*tensors, overlap)
            if classes > 1
            else torchvision.ops.nms(*tensors[:2], overlap)
        )[:limit],
    }
    if count <= 5000 and classes == 1 and not limit:
        contenders["by hand"] = jitted(lambda b, s: nms_by_hand(b, s, overlap), boxes, scores)
    want = contenders["torchvision"]()
    for peer in contenders.keys() - {"torchvision"}:
        indices = np.asarray(contenders[peer]())
        require_agreement(f"{name}, {peer}", indices[indices >= 0], want)
    times = race(contenders)
    peers = ratio(times, "torchvision"), ratio(times, "by hand")
    table.row(name, len(want), milliseconds(times["ours"]), *peers)


def main() -> None:
    ours = [f"{layout} {cell}" for layout in LAYOUTS for cell in ("ms", "vs torchvision")]
    table = Table("roi_align", ["Case", *ours, "torchvision ms", "JAX by hand ms"])
    for gradient in False, True:
        for case in ROI_CASES:
            _roi_align(table, case, gradient)
    _multiscale(table, 1000, 7)
    table = Table("nms", ["Case", "Kept", "ms", "torchvision", "JAX by hand"])
    for count in 5000, 50000:
        for options in (0.5, 1, None), (0.7, 1, None), (0.7, 1, 300), (0.5, 80, None):
            _nms(table, count, *options)
