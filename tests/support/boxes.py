"""Seeded boxes, and suppression in NumPy."""

import numpy as np


def random_rois(count, shape, scale, seed):
    """Boxes that may be inverted, empty or outside, with corners on ties as often as not."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-0.3, 1.3, (count, 4)) * np.tile(shape[2:0:-1], 2) / scale
    corners[::2] = np.round(corners[::2])
    return np.column_stack([rng.integers(0, shape[0], count), corners]).astype(np.float32)


def greedy_nms(boxes, scores, threshold, classes=None):
    """The indices that non-maximum suppression keeps, best first."""
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in np.argsort(-scores, kind="stable").tolist():
        rivals = np.array(kept, int)
        rivals = rivals if classes is None else rivals[classes[rivals] == classes[i]]
        near = np.maximum(boxes[rivals, :2], boxes[i, :2])
        shared = np.maximum(np.minimum(boxes[rivals, 2:], boxes[i, 2:]) - near, 0).prod(1)
        with np.errstate(invalid="ignore"):
            if not (shared / (areas[rivals] + areas[i] - shared) > threshold).any():
                kept.append(i)
    return kept
