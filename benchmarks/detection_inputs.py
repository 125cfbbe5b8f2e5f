"""The inputs that the CPU's and the GPU's detection benchmarks share."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.harness import random, random_rois

LAYOUTS = ("NHWC", "NCHW")
IMAGE = (800, 1088)


def in_layout(nchw: Any, layout: str) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(np.asarray(nchw), 1, layout.index("C")))


def pyramid(boxes: int) -> tuple[list[np.ndarray], list[float], np.ndarray]:
    """Four NCHW levels of `IMAGE`, their scales, and regions."""
    strides = (4, 8, 16, 32)
    levels = [random((1, 256, IMAGE[0] // stride, IMAGE[1] // stride)) for stride in strides]
    rois = random_rois(boxes, 1, *IMAGE)
    rois[::2, 3:] = rois[::2, 1:3] + (rois[::2, 3:] - rois[::2, 1:3]) / 4  # small boxes too
    return levels, [1 / stride for stride in strides], rois


def detections(count: int, classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boxes, distinct scores and labels."""
    rng, boxes = np.random.default_rng(0), random_rois(count, 1, *IMAGE)[:, 1:].copy()
    return boxes, rng.permutation(count).astype(np.float32), rng.integers(0, classes, count)
