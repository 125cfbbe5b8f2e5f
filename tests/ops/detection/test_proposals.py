"""box_transform, all_anchors and generate_proposals."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import acl_jax as acl
from tests.support import assert_close, assert_same, greedy_nms, random, to_layout, vectors

F = np.float32
ANCHORS = F([[-8, -8, 23, 23], [-24, -4, 39, 19], [0, -20, 15, 35]])


@vectors.cases("bounding_box_transform")
def test_box_transform_equals_acl(case):
    def transform(size):
        return acl.box_transform(
            case.array("boxes"),
            case.array("deltas"),
            size,
            scale=case.params["scale"],
            apply_scale=case.params["apply_scale"],
            weights=case.params["weights"],
            correct_coords=case.params["correct_transform_coords"],
            clip=case.params["bbox_xform_clip"],
        )

    case.check(transform(case.params["image_size"]))
    case.check(jax.jit(transform)(np.array(case.params["image_size"])))


@vectors.cases("compute_all_anchors")
def test_all_anchors_equals_acl(case):
    case.check(acl.all_anchors(case.array("anchors"), **case.params))


def test_zero_deltas_move_the_far_corner_unless_corrected():
    arguments = [[2, 3, 6, 9]], np.zeros((1, 4)), (20, 20)
    assert acl.box_transform(*arguments).tolist() == [[2, 3, 7, 10]]
    assert acl.box_transform(*arguments, correct_coords=True).tolist() == [[2, 3, 6, 9]]


def test_batch_axes_empty_arrays_and_gradients():
    boxes, deltas = np.stack([ANCHORS + 40, ANCHORS + 50]), random((2, 3, 8)) / 10
    loop = [acl.box_transform(b, d, 200) for b, d in zip(boxes, deltas, strict=True)]
    assert_close(acl.box_transform(boxes, deltas, 200), np.stack(loop))
    assert_same(acl.all_anchors(boxes, (2, 3), 0.5)[1], acl.all_anchors(boxes[1], (2, 3), 0.5))
    assert acl.box_transform(boxes[0, :0], deltas[0, :0], 200).shape == (0, 8)
    assert acl.all_anchors(ANCHORS, (0, 3), 0.5).shape == (0, 4)
    check_grads(lambda d: acl.box_transform(boxes, d, 200), (deltas,), 1, eps=1e-2, rtol=1e-2)


def test_results_keep_the_boxes_type():
    eighths = acl.QuantizationInfo(0.125, 0, np.int16)
    quantized, deltas = acl.quantize(ANCHORS, eighths), random((3, 4))
    placed = acl.all_anchors(quantized, (2, 3), 0.25)
    assert placed.quantization == eighths
    assert_same(acl.dequantize(placed), acl.all_anchors(ANCHORS, (2, 3), 0.25))
    moved = acl.dequantize(acl.box_transform(quantized, deltas, 100))
    assert np.abs(moved - acl.box_transform(ANCHORS, deltas, 100)).max() <= 0.0625
    assert acl.box_transform(np.float16(ANCHORS), np.float16(deltas), 100).dtype == np.float16


def _proposals(scores, deltas, size, stride, before, after, overlap, smallest):
    """The boxes and scores of one NHWC image."""
    boxes = []
    for y, x, a in np.ndindex(scores.shape):
        near, far = ANCHORS[a].reshape(2, 2) + np.array([x, y]) * stride
        move, grow = deltas[y, x, 4 * a : 4 * a + 4].reshape(2, 2)
        sides = far - near + 1
        centre, half = near + sides * (0.5 + move), sides * np.exp(grow) / 2
        boxes.append(np.clip([centre - half, centre + half], 0, np.flip(size) - 1).ravel())
    best = np.argsort(-scores.ravel(), kind="stable")[:before]
    boxes, scores = F(boxes)[best], scores.ravel()[best]
    eligible = (scores > 0) & (boxes[:, 2:] - boxes[:, :2] + 1 >= smallest).all(1)
    boxes, scores = boxes[eligible], scores[eligible]
    kept = greedy_nms(boxes + F([0, 0, 1, 1]), scores, overlap)[:after]
    return boxes[kept], scores[kept]


@pytest.mark.parametrize(
    ("layout", "before", "after"), [("NHWC", 6000, 300), ("NCHW", 40, 12), ("NHWC", 0, 3)]
)
def test_generate_proposals(family, layout, before, after):
    scores, deltas = np.round(random((2, 6, 7, 3)), 1), random((2, 6, 7, 12), seed=1) / 3
    scores[0, 0, 0, 0] = np.nan
    options = {
        "pre_nms_top_n": before,
        "post_nms_top_n": after,
        "layout": layout,
        "backend": family,
    }

    @jax.jit
    def propose(scores, deltas):
        return acl.generate_proposals(
            scores, deltas, ANCHORS, (48, 56), spatial_scale=1 / 8, iou_threshold=0.5, **options
        )

    inputs = to_layout(scores, layout), to_layout(deltas, layout)
    batch = propose(*inputs)
    assert [x.shape for x in batch] == [(2, after, 5), (2, after), (2,)]
    for image, (rois, best, count) in enumerate(zip(*map(np.asarray, batch), strict=True)):
        boxes, want = _proposals(scores[image], deltas[image], (48, 56), 8, before, after, 0.5, 16)
        assert count == len(want)
        assert_close(rois[:count, 1:], boxes)
        assert_same(best, np.pad(want, (0, after - count)))
        assert rois[:, 0].tolist() == [image] * count + [-1] * (after - count)
        assert not rois[count:, 1:].any()
    assert_close(propose(*[x[0] for x in inputs]), tuple(x[0] for x in batch))


def test_refusals():
    grid = np.zeros((4, 5, 3))
    for function, arguments, options, message in [
        (acl.box_transform, (ANCHORS, np.zeros((2, 4)), 9), {}, "deltas must have a row"),
        (acl.box_transform, (ANCHORS, np.zeros((3, 6)), 9), {}, "4 values per class"),
        (acl.box_transform, (ANCHORS, ANCHORS, (1, 2, 3)), {}, r"image_size must be \(height"),
        (acl.box_transform, (ANCHORS, ANCHORS, 9), {"scale": 0}, "scale must be positive"),
        (acl.box_transform, (ANCHORS, ANCHORS, 9), {"weights": 1}, "weights must be four"),
        (acl.all_anchors, (ANCHORS[:, :3], 2, 1), {}, r"anchors must have shape \[N,4\]"),
        (acl.generate_proposals, (grid, grid, ANCHORS, 9), {}, r"shape \(4, 5, 12\)"),
        (acl.generate_proposals, (grid, grid, ANCHORS[:2], 9), {}, r"\[\.\.\., H, W, 2\]"),
    ]:
        with pytest.raises(acl.ValidationError, match=f"{function.__name__}: .*{message}"):
            function(*arguments, **options)
