"""`prior_boxes` and `detection_post_process`."""

import functools

import jax
import numpy as np
import pytest

import acl_jax as acl
from tests.support import assert_close, random

F = np.float32
PRIORS = F([[0.2, 0.2, 0.6, 0.6], [0.2, 0.2, 0.6, 0.6], [0.7, 0.7, 0.9, 0.9]])
DELTAS = F([[0, 0, 0, 0], [1, 0, 0, 0], [0, -1, 5 * np.log(0.5), 0]])
SCORES = F([[0, 0.9, 0], [0, 0, 0.8], [0, 0.6, 0]])
BOXES = F([[0.2, 0.2, 0.6, 0.6], [0.24, 0.2, 0.64, 0.6], [0.75, 0.68, 0.85, 0.88]])


def test_the_boxes_of_each_cell():
    got = acl.prior_boxes((1, 2), (100, 200), 20, max_sizes=[45], aspect_ratios=[4, 1, 0.25])
    first = F(
        [
            [0.2, 0.4, 0.3, 0.6],
            [0.175, 0.35, 0.325, 0.65],
            [0.15, 0.45, 0.35, 0.55],
            [0.225, 0.3, 0.275, 0.7],
        ]
    )
    assert_close(got, np.concatenate([first, first + (0.5, 0, 0.5, 0)]))


def test_steps_offset_and_clipping():
    options = {"aspect_ratios": 4, "flip": False, "steps": (4, 8), "offset": 0, "clip": True}
    got = acl.prior_boxes((2, 2), 10, [2, 4], **options).reshape(2, 2, 4, 4)
    assert_close(got[1, 1], F([[7, 3, 9, 5], [6, 3.5, 10, 4.5], [6, 2, 10, 6], [4, 3, 10, 5]]) / 10)
    assert got[0, 0, 0, :2].tolist() == [0, 0]


@pytest.mark.parametrize(("per_class", "kept"), [(False, [0, 2]), (True, [0, 1, 2])])
def test_decoding_and_suppression(family, per_class, kept):
    options = {
        "iou_threshold": 0.5,
        "max_output": 4,
        "score_threshold": 0.1,
        "per_class": per_class,
    }
    decode = jax.jit(functools.partial(acl.detection_post_process, backend=family, **options))
    boxes, scores, classes, count = decode(DELTAS, SCORES, PRIORS)
    spare = 4 - len(kept)
    assert count == len(kept)
    assert_close(boxes, np.pad(BOXES[kept], ((0, spare), (0, 0))))
    assert_close(scores, np.pad(SCORES.max(1)[kept], (0, spare)))
    assert classes.tolist() == [*SCORES.argmax(1)[kept], *[-1] * spare]


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


@pytest.mark.parametrize("per_class", [False, True])
def test_batches_against_a_loop(per_class):
    priors = np.asarray(acl.prior_boxes(3, 30, 12, aspect_ratios=2))
    deltas, scores = random((2, 27, 4)), random((2, 27, 3), seed=1)
    options = {"iou_threshold": 0.3, "max_output": 9, "per_class": per_class}
    got = acl.detection_post_process(deltas, scores, priors, **options)
    for image in range(2):
        sides = priors[:, 2:] - priors[:, :2]
        centres = priors[:, :2] + sides * (0.5 + deltas[image, :, :2] / 10)
        halves = sides * np.exp(deltas[image, :, 2:] / 5) / 2
        boxes, kept = np.hstack([centres - halves, centres + halves]), []
        pairs = np.ndindex(27, 3) if per_class else enumerate(scores[image].argmax(1))
        for box, kind in sorted(pairs, key=lambda pair, image=image: -scores[image][pair]):
            rivals = [other for other, its in kept if its == kind or not per_class]
            kept += [(box, kind)] * all(overlap(boxes[box], boxes[each]) <= 0.3 for each in rivals)
        places, kinds = np.transpose(kept[:9])
        assert_close(
            [each[image] for each in got], [boxes[places], scores[image, places, kinds], kinds, 9]
        )


def test_no_boxes_at_all():
    got = acl.detection_post_process(
        DELTAS[:0], SCORES[:0], PRIORS[:0], iou_threshold=0.5, max_output=2
    )
    assert (got[0].shape, got[2].tolist(), got[3]) == ((2, 4), [-1, -1], 0)


DECODE = functools.partial(acl.detection_post_process, iou_threshold=0.5, max_output=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: acl.prior_boxes(2, 10, []), "min_sizes must have a size"),
        (lambda: acl.prior_boxes(2, 10, 5, max_sizes=4), "at least as large"),
        (lambda: acl.prior_boxes(2, 10, 5, aspect_ratios=[0]), "aspect_ratios must be positive"),
        (lambda: acl.prior_boxes(2, 10, 5, steps=(1, 2, 3)), "steps must be a number or"),
        (lambda: DECODE(DELTAS, SCORES, PRIORS[:2]), "priors must have a row for each"),
        (lambda: DECODE(DELTAS, SCORES[:, 0], PRIORS), "an axis of classes"),
        (lambda: DECODE(DELTAS, SCORES, PRIORS, scales=10), "scales must be four numbers"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(acl.ValidationError, match=message):
        call()
