"""`generate_proposals`: the last part of a region proposal network."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from acl_jax.errors import ValidationError
from acl_jax.ops.detection.boxes import all_anchors, as_floats, box_transform, parse_boxes
from acl_jax.ops.detection.nms import nms
from acl_jax.tensor.arguments import entry_point, integer, real
from acl_jax.tensor.layout import channel_axis, hwc, in_layout, parse_layout
from acl_jax.tensor.view import unpack


@entry_point
def generate_proposals(
    scores: Any,
    deltas: Any,
    anchors: Any,
    image_size: Any,
    *,
    spatial_scale: float = 1.0,
    pre_nms_top_n: int = 6000,
    post_nms_top_n: int = 300,
    iou_threshold: float = 0.7,
    min_size: float = 16,
    layout: str = "NHWC",
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The best boxes of a grid of `anchors` `[A, 4]`, given A `scores` and 4A `deltas` per cell.

    The `pre_nms_top_n` best anchors go through `box_transform`. Boxes with a side under `min_size`
    or a score that is not positive are dropped, and `nms` takes the rest. Sides are `x2 - x1 + 1`
    throughout, as in ACL.

    Returns `(rois, scores, count)`, with `post_nms_top_n` rows `(image, x1, y1, x2, y2)` for each
    image, best first. Rows from `count` on have image -1, for which the ROI operators give zeros,
    and are otherwise zero. With batch axes, `rois.reshape(-1, 5)` suits those operators.
    """
    layout = parse_layout(layout)
    ranks = as_floats("scores", unpack("scores", scores))
    moves = as_floats("deltas", unpack("deltas", deltas))
    corners = parse_boxes("anchors", unpack("anchors", anchors))
    _require_one_grid(ranks.shape, moves.shape, corners.shape, layout)
    height, width, per_cell = hwc(ranks.shape, layout)
    batch, total = ranks.shape[:-3], height * width * per_cell
    before = min(integer("pre_nms_top_n", pre_nms_top_n, 0), total)
    after, smallest = integer("post_nms_top_n", post_nms_top_n, 0), real("min_size", min_size)
    grid = jnp.asarray(all_anchors(corners, (height, width), spatial_scale))

    def propose(
        ranks: jax.Array, moves: jax.Array, image: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        ranks, moves = (jnp.moveaxis(x, channel_axis(layout), -1) for x in (ranks, moves))
        best, chosen = lax.top_k(jnp.where(ranks > 0, ranks, 0).ravel(), before)
        boxes = jnp.asarray(
            box_transform(grid[chosen], moves.reshape(total, 4)[chosen], image_size)
        )
        spans = boxes + jnp.array([0, 0, 1, 1], boxes.dtype)
        eligible = (best > 0) & (spans[:, 2:] - spans[:, :2] >= smallest).all(axis=1)
        kept, count = nms(
            spans,
            jnp.where(eligible, best, jnp.nan),
            iou_threshold,
            max_output=after,
            backend=backend,
        )
        rois = jnp.column_stack([jnp.full(before, image, boxes.dtype), boxes])
        padding = jnp.array([[-1, 0, 0, 0, 0]], rois.dtype)  # the last row, which index -1 picks
        return jnp.concatenate([rois, padding])[kept], jnp.pad(best, (0, 1))[kept], count

    run: Callable[..., tuple[jax.Array, jax.Array, jax.Array]] = propose
    for _ in batch:
        run = jax.vmap(run)
    return run(ranks, moves, jnp.arange(math.prod(batch)).reshape(batch))


def _require_one_grid(
    scores: tuple[int, ...], deltas: tuple[int, ...], anchors: tuple[int, ...], layout: str
) -> None:
    if len(anchors) != 2:
        raise ValidationError(f"anchors must have shape [A,4], got {anchors}")
    if len(scores) < 3 or scores[channel_axis(layout)] != anchors[0]:
        axes = ", ".join(in_layout("H", "W", str(anchors[0]), layout))
        raise ValidationError(
            f"scores must have shape [..., {axes}], a channel for each anchor; got {scores}"
        )
    height, width, per_cell = hwc(scores, layout)
    wanted = (*scores[:-3], *in_layout(height, width, 4 * per_cell, layout))
    if deltas != wanted:
        raise ValidationError(
            f"deltas must have shape {wanted}, four channels for each anchor; got {deltas}"
        )
