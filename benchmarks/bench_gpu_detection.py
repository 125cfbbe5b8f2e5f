"""roi_pool, roi_align and nms on CUDA, beside torchvision's CUDA kernels. The target is 1.5x.

Both sides have their inputs on the GPU, and make a stream of whole calls with one wait at its end.
A gradient's row includes the forward pass, where torchvision does a part of the work for it.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

import acl_jax as acl
from benchmarks.detection_inputs import IMAGE, LAYOUTS, detections, in_layout, pyramid
from benchmarks.gpu_harness import gpu_backends, home
from benchmarks.harness import (
    ROUNDS,
    Contender,
    random,
    random_rois,
    require_agreement,
    selected,
    torch_module,
)
from benchmarks.report import Table, note

torch = torch_module()
_CALLS, _STREAM_SECONDS = 30, 0.01  # a stream ends at whichever comes first
# Features, spatial scale, boxes, bins along a side, and samples along a side of a bin.
POOL_CASES = (
    ((1, 256, 38, 50), 1 / 16, 300, 7, None),
    ((1, 512, 50, 68), 1 / 16, 1000, 7, None),
    ((2, 256, 100, 136), 1 / 8, 512, 7, None),
    ((1, 3, 600, 800), 1, 300, 7, None),
)
ALIGN_CASES = (
    ((1, 256, 38, 50), 1 / 16, 300, 7, 2),
    ((1, 256, 38, 50), 1 / 16, 300, 7, 0),
    ((1, 256, 50, 68), 1 / 16, 1000, 7, 2),
    ((1, 256, 50, 68), 1 / 16, 1000, 14, 2),
    ((2, 256, 100, 136), 1 / 8, 512, 7, 2),
    ((1, 256, 200, 272), 1 / 4, 1000, 7, 2),
)
GRADIENT_CASES = (*POOL_CASES[:3:2], *ALIGN_CASES[2::2])


def _wait_for_torch(result: Any) -> None:
    torch.cuda.synchronize()


def _time_streams(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """Seconds per call: the median over interleaved streams."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            wait = jax.block_until_ready if name != "torchvision" else _wait_for_torch
            wait(run())
            start, calls = time.perf_counter(), 0
            while calls < _CALLS and time.perf_counter() < start + _STREAM_SECONDS:
                result, calls = run(), calls + 1
            wait(result)
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def _ours(function: Callable[..., Any], *args: Any) -> Contender:
    return functools.partial(jax.jit(function), *jax.device_put(args, home("cuda")))


def _theirs(array: np.ndarray) -> Any:
    return torch.from_numpy(array).cuda()


def _report(table: Table, name: str, contenders: Mapping[str, Contender]) -> None:
    times = _time_streams(contenders)
    peer = times.pop("torchvision")
    cells = [
        cell for ours in times.values() for cell in (f"{ours * 1e6:.0f}", f"{peer / ours:.2f}x")
    ]
    table.row(name, *cells, f"{peer * 1e6:.0f}")


def _report_layouts(table: Table, name: str, contenders: Mapping[str, Contender]) -> None:
    wanted = jax.tree.leaves(contenders["torchvision"]())
    for layout in LAYOUTS:
        results = jax.tree.leaves(jax.block_until_ready(contenders[layout]()))
        for got, want in zip(results, wanted, strict=True):  # compared on the GPU, which is quicker
            nchw = torch.from_dlpack(got).movedim(layout.index("C"), 1)
            torch.testing.assert_close(nchw, want, rtol=0, atol=1e-4 * want.abs().max().item())
    _report(table, name, contenders)


def _roi_operator(table: Table, case: tuple[Any, ...], gradient: bool) -> None:
    import torchvision

    shape, scale, boxes, bins, samples = case
    operator = "roi_pool" if samples is None else "roi_align"
    name = f"{operator}{' gradient' * gradient}, {'x'.join(map(str, shape))}, {boxes} boxes, "
    if not selected(name := name + f"{bins}x{bins}" + ", adaptive" * (samples == 0)):
        return
    x, rois = random(shape), random_rois(boxes, shape[0], shape[2] / scale, shape[3] / scale)
    changes = [random((boxes, shape[1], bins, bins), seed=1)] if gradient else []
    options = {"output_size": bins, "spatial_scale": scale}
    options |= {} if samples is None else {"sampling_ratio": samples}
    convention = {"convention": "torchvision"} if samples is None else {}
    pool = functools.partial(getattr(acl, operator), backend="cuda", **options, **convention)

    def ours(layout: str, rois: Any, x: Any, change: Any = None) -> Any:
        if change is None:
            return pool(x, rois, layout=layout)
        pooled, pull_back = jax.vjp(lambda x: pool(x, rois, layout=layout), x)
        return pooled, pull_back(change)

    def theirs(rois: Any, x: Any, change: Any = None) -> Any:
        pooled = getattr(torchvision.ops, operator)(x, rois, **options)
        return pooled if change is None else (pooled, torch.autograd.grad(pooled, x, change))

    contenders = {
        layout: _ours(
            functools.partial(ours, layout), rois, *[in_layout(a, layout) for a in (x, *changes)]
        )
        for layout in LAYOUTS
    }
    tensors = _theirs(rois), _theirs(x).requires_grad_(gradient), *map(_theirs, changes)
    _report_layouts(table, name, contenders | {"torchvision": lambda: theirs(*tensors)})


def _multiscale(table: Table, boxes: int, bins: int) -> None:
    import torchvision

    if not selected(name := f"multiscale, 4 levels of 800x1088, {boxes} boxes, {bins}x{bins}"):
        return
    levels, scales, rois = pyramid(boxes)
    options = {"output_size": bins, "spatial_scales": scales, "sampling_ratio": 2}
    contenders = {
        layout: _ours(
            functools.partial(acl.multiscale_roi_align, layout=layout, backend="cuda", **options),
            [in_layout(x, layout) for x in levels],
            rois,
        )
        for layout in LAYOUTS
    }
    named, corners = {str(i): _theirs(x) for i, x in enumerate(levels)}, _theirs(rois[:, 1:].copy())
    pool = torchvision.ops.MultiScaleRoIAlign(list(named), bins, 2)
    contenders["torchvision"] = lambda: pool(named, [corners], [IMAGE])
    _report_layouts(table, name, contenders)


def _nms(table: Table, count: int, overlap: float, classes: int) -> None:
    import torchvision

    name = f"nms, {count} boxes, IoU {overlap}" + f", {classes} classes" * (classes > 1)
    if not selected(name):
        return
    boxes, scores, drawn = detections(count, classes)
    labels = [drawn] if classes > 1 else []

    def ours(boxes: Any, scores: Any, labels: Any = None) -> Any:
        return acl.nms(boxes, scores, overlap, classes=labels, backend="cuda")

    theirs = torchvision.ops.batched_nms if labels else torchvision.ops.nms
    contenders = {
        "ours": _ours(ours, boxes, scores, *labels),
        "torchvision": functools.partial(theirs, *map(_theirs, (boxes, scores, *labels)), overlap),
    }
    indices, kept = jax.device_get(contenders["ours"]())
    require_agreement(name, indices[:kept], contenders["torchvision"]().cpu())
    _report(table, f"{name}, {kept} kept", contenders)


def main() -> None:
    if "cuda" not in gpu_backends() or not torch.cuda.is_available():
        print("\nDetection on a GPU is left out: it needs CUDA in both JAX and PyTorch.")
        return
    least = _time_streams({"ours": _ours(lambda x: x + 1, np.zeros(1))})["ours"]
    note(f"A jitted call that adds two numbers takes {least * 1e6:.0f} us in such a stream.")
    ours = [f"{layout} {cell}" for layout in LAYOUTS for cell in ("us", "vs torchvision")]
    table = Table("Regions of interest on CUDA", ["Case", *ours, "torchvision us"])
    for case in POOL_CASES + ALIGN_CASES:
        _roi_operator(table, case, gradient=False)
    _multiscale(table, 1000, 7)
    for case in GRADIENT_CASES:
        _roi_operator(table, case, gradient=True)
    table = Table("nms on CUDA, with its sort", ["Case", "us", "vs torchvision", "torchvision us"])
    for count in 1000, 5000, 20000:
        for overlap in 0.5, 0.7:
            _nms(table, count, overlap, classes=1)
    _nms(table, 5000, 0.5, classes=80)
