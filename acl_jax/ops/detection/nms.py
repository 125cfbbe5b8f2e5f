"""`nms`: greedy non-maximum suppression, with results of a static shape."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.detection.boxes import as_floats, parse_boxes
from acl_jax.ops.rounding import divide, prevent_fusion
from acl_jax.tensor.arguments import entry_point, integer, real
from acl_jax.tensor.view import unpack

_State = tuple[jax.Array, jax.Array, jax.Array]  # the boxes left, the indices kept, their count


@entry_point
def nms(
    boxes: Any,
    scores: Any,
    iou_threshold: float,
    *,
    max_output: int | None = None,
    score_threshold: float | None = None,
    classes: Any = None,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Keeps each of `boxes` `[..., N, 4]` unless its IoU with a better, kept one is over the limit.

    Returns `(indices, count)`: int32 indices, best first and padded with -1 to `max_output`
    (by default N), and how many are not padding. The lower index wins a tie. Scores below
    `score_threshold` are dropped, and so is any box with a NaN in it or in its score. With integer
    `classes`, only boxes of the same class suppress each other. An empty or inverted box overlaps
    nothing.
    """
    corners = parse_boxes("boxes", unpack("boxes", boxes))
    ranks = as_floats("scores", unpack("scores", scores))
    labels = None if classes is None else unpack("classes", classes).dense()
    for name, array in ("scores", ranks), ("classes", labels):
        if array is not None and array.shape != corners.shape[:-1]:
            raise ValidationError(
                f"{name} must have shape {corners.shape[:-1]}, one for each box; got {array.shape}"
            )
    if labels is not None and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValidationError(f"classes must be integers, got {labels.dtype}")
    overlap = real("iou_threshold", iou_threshold)
    if not 0 <= overlap <= 1:
        raise ValidationError(f"iou_threshold must lie in [0, 1], got {overlap}")
    lowest = -np.inf
    if score_threshold is not None:
        lowest = real("score_threshold", score_threshold, finite=False)
    run: Callable[..., tuple[jax.Array, jax.Array]] = functools.partial(
        _nms.bind,
        backend=backend,
        limit=corners.shape[-2] if max_output is None else integer("max_output", max_output, 0),
        overlap=_round_down(overlap, corners.dtype),
        lowest=_round_like_scores(lowest, unpack("scores", scores).dtype),
    )
    for _ in corners.shape[:-2]:
        run = jax.vmap(run)
    return run(lax.stop_gradient(corners), lax.stop_gradient(ranks), labels)


def _round_down(threshold: float, dtype: np.dtype) -> float:
    """Rounds the IoU threshold down to `dtype`.

    torchvision compares an IoU with the unrounded threshold, and this gives the same answers.
    """
    threshold = max(threshold, float(np.finfo(dtype).tiny))  # not every device has denormal IoUs
    nearest = dtype.type(threshold)
    return float(nearest if float(nearest) <= threshold else np.nextafter(nearest, dtype.type(0)))


def _round_like_scores(threshold: float, dtype: np.dtype) -> float:
    """Rounds the threshold as `scores >= threshold` would, so that a score equal to it stays."""
    with np.errstate(over="ignore"):
        kind = dtype if jnp.issubdtype(dtype, jnp.floating) else np.float32
        return float(np.asarray(threshold).astype(kind))


def _shape(boxes: Struct, *_: object, limit: int, **__: object) -> tuple[Struct, Struct]:
    return Struct((limit,), jnp.int32), Struct((), jnp.int32)


def _suppress(
    boxes: jax.Array,
    scores: jax.Array,
    classes: jax.Array | None,
    *,
    limit: int,
    overlap: float,
    lowest: float,
) -> tuple[jax.Array, jax.Array]:
    """The definition: repeatedly keeps the best box left, and drops those that it overlaps."""
    padding, none = jnp.full(limit, -1, jnp.int32), jnp.int32(0)
    if 0 in (scores.shape[0], limit):
        return padding, none
    order = jnp.argsort(-scores, stable=True).astype(jnp.int32)
    eligible = (scores >= lowest) & ~jnp.isnan(boxes).any(axis=1)
    x1, y1, x2, y2 = boxes[order].T
    area = prevent_fusion((x2 - x1) * (y2 - y1))
    labels = None if classes is None else classes[order]

    def keep_best(state: _State) -> _State:
        left, indices, count = state
        best = jnp.argmax(left)
        width, height = (
            jnp.maximum(jnp.minimum(far, far[best]) - jnp.maximum(near, near[best]), 0)
            for near, far in ((x1, x2), (y1, y2))
        )
        shared = prevent_fusion(width * height)
        dropped = divide(shared, area[best] + area - shared) > overlap
        if labels is not None:
            dropped &= labels == labels[best]
        return (left & ~dropped).at[best].set(False), indices.at[count].set(order[best]), count + 1

    _, indices, count = lax.while_loop(
        lambda state: state[0].any() & (state[2] < limit),
        keep_best,
        (eligible[order], padding, none),
    )
    return indices, count


_nms = Operator("nms", _shape, _suppress, Batch(",,->,"))
