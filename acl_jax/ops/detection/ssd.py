"""What surrounds a single-shot detector: its default boxes, and the decoding of its results."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.backend import choose
from acl_jax.errors import ValidationError
from acl_jax.ops.detection.boxes import as_floats, parse_boxes
from acl_jax.ops.detection.nms import nms
from acl_jax.tensor.arguments import entry_point, flag, integer, is_sequence, pair, real
from acl_jax.tensor.limits import require_memory
from acl_jax.tensor.view import unpack

_SAME_RATIO = 1e-6


@entry_point
def prior_boxes(
    feature_size: Any,
    image_size: Any,
    min_sizes: Any,
    *,
    max_sizes: Any = (),
    aspect_ratios: Any = (),
    flip: bool = True,
    clip: bool = False,
    steps: Any = None,
    offset: float = 0.5,
    backend: str | None = None,
) -> jax.Array:
    """SSD's default boxes, as float32 rows `(x1, y1, x2, y2)` in fractions of the image.

    The cells of the feature map come row by row, with centres at `(index + offset) * step` pixels.
    `steps` default to the image's size over the map's. For each of `min_sizes`, a cell has a square
    of that side, one of side `sqrt(min_size * max_size)` if there are `max_sizes`, and a box of the
    first's area for each width over height in `aspect_ratios`. With `flip`, each ratio's reciprocal
    follows it. Repeated ratios, and 1, are left out.
    """
    choose(backend)  # the boxes are a constant on every one
    cells, image = pair("feature_size", feature_size), pair("image_size", image_size)
    smaller, larger = _positives("min_sizes", min_sizes), _positives("max_sizes", max_sizes)
    if (
        not smaller
        or (larger and len(larger) != len(smaller))
        or any(map(float.__lt__, larger, smaller))
    ):
        raise ValidationError(
            "min_sizes must have a size, and max_sizes none or one at least as large for each; "
            f"got {smaller} and {larger}"
        )
    ratios, flips = [1.0], flag("flip", flip)
    for ratio in _positives("aspect_ratios", aspect_ratios):
        if all(abs(ratio - known) > _SAME_RATIO for known in ratios):
            ratios += [ratio, 1 / ratio] if flips else [ratio]
    spacing = np.divide(image, cells) if steps is None else np.array(_positives("steps", steps))
    if len(spacing) not in (1, 2):
        raise ValidationError(f"steps must be a number or (height, width), got {steps!r}")

    sides = []
    for index, side in enumerate(smaller):
        sides += [
            (side, side),
            *((math.sqrt(side * each),) * 2 for each in larger[index : index + 1]),
        ]
        sides += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    require_memory("prior_boxes", (*cells, len(sides), 4), np.float64)
    places = np.indices(cells).reshape(2, -1).T
    centres = ((places + real("offset", offset)) * spacing)[:, None, ::-1]
    boxes = np.concatenate([centres - np.divide(sides, 2), centres + np.divide(sides, 2)], -1)
    boxes = boxes.reshape(-1, 4) / (image[::-1] * 2)
    return jnp.asarray(boxes.clip(0, 1) if flag("clip", clip) else boxes, np.float32)


@entry_point
def detection_post_process(
    deltas: Any,
    scores: Any,
    priors: Any,
    *,
    iou_threshold: float,
    max_output: int,
    score_threshold: float | None = None,
    scales: Any = (10, 10, 5, 5),
    per_class: bool = False,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Moves `priors` `[N, 4]` by `deltas` `[..., N, 4]`, and keeps the best boxes with `nms`.

    A delta is `(x, y, w, h)`, and is divided by `scales`. It moves the centre by that share of the
    prior's size, and multiplies the size by its exponential. `scores` are `[..., N, classes]`;
    leave a background class out of them. Each box competes with all others under its best class.
    With `per_class` it competes once in every class, and only within that.

    Returns `(boxes, scores, classes, count)`, best first. They are padded to `max_output` with
    zeros, and with the class -1.
    """
    moves, ranks = (
        parse_boxes("deltas", unpack("deltas", deltas)),
        as_floats("scores", unpack("scores", scores)),
    )
    corners, limit = (
        parse_boxes("priors", unpack("priors", priors)),
        integer("max_output", max_output, 0),
    )
    if corners.shape not in (moves.shape, moves.shape[-2:]):
        raise ValidationError(
            f"priors must have a row for each of {moves.shape[-2]} deltas; got {corners.shape}"
        )
    if ranks.shape[:-1] != moves.shape[:-1] or ranks.shape[-1] == 0:
        raise ValidationError(
            f"scores must be {moves.shape[:-1]} and then an axis of classes; got {ranks.shape}"
        )
    if len(divisors := _positives("scales", scales)) != 4:
        raise ValidationError(f"scales must be four numbers, for (x, y, w, h); got {scales!r}")

    moves = moves / jnp.broadcast_to(jnp.asarray(divisors, moves.dtype), moves.shape)
    near, far = jnp.split(jnp.broadcast_to(corners, moves.shape), 2, -1)
    centres, halves = (
        (near + far) / 2 + moves[..., :2] * (far - near),
        jnp.exp(moves[..., 2:]) * (far - near) / 2,
    )
    boxes = jnp.concatenate([centres - halves, centres + halves], -1)
    if is_per_class := flag("per_class", per_class):
        *batch, count, kinds = ranks.shape
        boxes, ranks = jnp.repeat(boxes, kinds, -2), ranks.reshape(*batch, count * kinds)
        classes = jnp.broadcast_to(jnp.tile(jnp.arange(kinds, dtype=np.int32), count), ranks.shape)
    else:
        ranks, classes = ranks.max(-1), ranks.argmax(-1).astype(np.int32)
    kept, found = nms(
        boxes,
        ranks,
        iou_threshold,
        max_output=limit,
        score_threshold=score_threshold,
        classes=classes if is_per_class else None,
        backend=backend,
    )
    return (
        _rows(boxes, kept[..., None], 0, -2),
        _rows(ranks, kept, 0),
        _rows(classes, kept, -1),
        found,
    )


def _rows(values: jax.Array, kept: jax.Array, padding: int, axis: int = -1) -> jax.Array:
    """The padding's index, -1, finds one more row."""
    widths = [(0, int(each == values.ndim + axis)) for each in range(values.ndim)]
    return jnp.take_along_axis(jnp.pad(values, widths, constant_values=padding), kept, axis)


def _positives(name: str, values: Any) -> list[float]:
    given = (
        np.asarray(values)
        if isinstance(values, jax.Array) and not isinstance(values, jax.core.Tracer)
        else values
    )
    return [real(name, each, positive=True) for each in (given if is_sequence(given) else [given])]
