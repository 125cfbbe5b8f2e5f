import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import acl_jax as acl
from tests.conftest import four_devices
from tests.support import assert_same, compiled, custom_calls, greedy_nms, seeds, vectors

F = np.float32


def kept(*args, **options):
    indices, count = map(np.asarray, acl.nms(*args, **options))
    assert indices.dtype == count.dtype == np.int32
    assert (indices[count:] == -1).all()
    return indices[:count].tolist()


def random_boxes(count, seed, field=30):
    """Some are inverted or empty. Whole corners and few scores make ties of both kinds."""
    rng = np.random.default_rng(seed)
    near = rng.uniform(-field, field, (count, 2))
    boxes = np.hstack([near, near + rng.uniform(-2, 20, (count, 2))])
    boxes[::2] = np.round(boxes[::2] / 4) * 4
    return boxes.astype(F), np.round(rng.standard_normal(count), 1).astype(F)


@vectors.cases("non_maximum_suppression")
def test_acl_vectors(case, backend):
    indices, count = acl.nms(
        case.array("boxes"),
        case.array("scores"),
        case.params["iou_threshold"],
        max_output=case.params["max_output_size"],
        score_threshold=case.params["score_threshold"],
        backend=backend,
    )
    case.check(indices)
    assert count == (case.array("output") >= 0).sum()


@given(
    count=st.sampled_from([65, 1, 17, 700]),
    overlap=st.sampled_from([0.5, 0.0, 0.25, 1.0]),
    limit=st.sampled_from([None, 5, 100]),
    lowest=st.sampled_from([None, -0.5]),
    per_class=st.booleans(),
    seed=seeds,
)
def test_equals_the_greedy_rule(natives, count, overlap, limit, lowest, per_class, seed):
    boxes, scores = random_boxes(count, seed)
    classes = np.random.default_rng(seed).choice([-1, 0, 255, 256], count) if per_class else None
    want = greedy_nms(boxes, scores, overlap, classes)
    want = [i for i in want if lowest is None or scores[i] >= lowest][:limit]
    options = {"max_output": limit, "score_threshold": lowest, "classes": classes}
    for backend in *natives, "xla":
        assert kept(boxes, scores, overlap, backend=backend, **options) == want


@pytest.mark.parametrize("classes", [1, 3, 1000])
def test_enough_boxes_to_share_among_threads(natives, classes):
    boxes, scores = random_boxes(3000, 0, field=100)
    labels = np.arange(3000) % classes
    want = greedy_nms(boxes, scores, 0.25, labels)
    assert len(want) > 1024
    for backend, limit in itertools.product([*natives, "xla"], [None, 1000]):
        got = kept(boxes, scores, 0.25, classes=labels, max_output=limit, backend=backend)
        assert got == want[:limit]


@pytest.mark.peers
@given(overlap=st.sampled_from([0.3, 0.0, 0.1, 0.2, 0.5, 0.6, 0.7]), seed=seeds)
def test_equals_torchvision(backend, overlap, seed):
    import torch
    import torchvision

    boxes, scores = random_boxes(1100, seed)
    want = torchvision.ops.nms(torch.tensor(boxes), torch.tensor(scores), overlap)
    assert kept(boxes, scores, overlap, backend=backend) == want.tolist()
    scores, classes = np.argsort(scores).astype(F), np.arange(1100) % 7
    want = torchvision.ops.batched_nms(*map(torch.tensor, (boxes, scores, classes)), overlap)
    assert kept(boxes, scores, overlap, classes=classes, backend=backend) == want.tolist()


@pytest.mark.optimized
def test_a_chain_in_which_each_box_depends_on_the_one_before(backend):
    left = np.arange(1100, dtype=F)
    boxes = np.column_stack([left, 0 * left, left + 4, 0 * left + 1])
    assert kept(boxes, -left, 0.5, backend=backend) == list(range(0, 1100, 2))


@pytest.mark.optimized
def test_a_long_sort_leaves_ties_in_order(native):
    _, scores = random_boxes(4500, 0)
    got = kept(np.zeros((4500, 4)), scores, 0.5, backend=native)
    assert got == np.argsort(-scores, kind="stable").tolist()


SQUARE, APART, NAN, INF = (0, 0, 4, 4), (9, 9, 12, 12), np.nan, np.inf


@pytest.mark.parametrize(
    ("boxes", "scores", "overlap", "want"),
    [
        ([SQUARE, SQUARE, APART, (0, 0, 4, 5)], [0.5] * 4, 0.5, [0, 2]),
        (np.float16([(0, 0, 400, 400), (8, 8, 400, 400)]), np.float16([0.9, 0.8]), 0.5, [0]),
        ([(2, 2, 2, 2), (2, 2, 2, 2), (0, 0, 5, 5)], [0.9, 0.8, 0.7], 0.3, [0, 1, 2]),
        ([SQUARE, SQUARE], [-0.0, 0.0], 0.5, [0]),
        ([SQUARE, APART, SQUARE], [-INF, INF, NAN], 0.5, [1, 0]),
        ([(0, NAN, 4, 4), (0, 0, 4, NAN), SQUARE], [3, 2, 1], 0.5, [2]),
        ([(-INF, 0, INF, 4), (0, 0, 1e30, 1e30), SQUARE, SQUARE], [4, 3, 2, 1], 0.0, [0, 1, 2]),
        ([(0, 0, 10, 1), (0, 0, 3, 1)], [2, 1], 0.3, [0]),  # float32's 3 / 10 is above 0.3
        ([(0, 0, 10, 1), (0, 0, 3, 1)], [2, 1], F(0.3), [0, 1]),
    ],
)
def test_known_answers(backend, boxes, scores, overlap, want):
    assert kept(boxes, scores, overlap, backend=backend) == want


@pytest.mark.parametrize("dtype", [F, np.float16, jnp.bfloat16])
def test_a_score_at_the_threshold_stays(dtype):
    assert kept([SQUARE, APART], np.array([0.7, 0.6], dtype), 0.5, score_threshold=0.7) == [0]


def test_64_bit_scores_and_classes_keep_their_differences(family, x64):
    boxes = F([SQUARE, SQUARE, SQUARE])
    assert kept(boxes, np.array([1, 1 + 1e-12, 0]), 0.5) == [1]
    assert kept(boxes, F([3, 2, 1]), 0.5, classes=[0, 2**32, 0], backend=family) == [0, 1]


def test_nothing_in_or_nothing_out(family):
    assert kept(np.zeros((0, 4)), np.zeros(0), 0.5, backend=family) == []
    indices, count = acl.nms(np.zeros((0, 4)), np.zeros(0), 0.5, max_output=2, backend=family)
    assert (indices.tolist(), count) == ([-1, -1], 0)
    assert kept([SQUARE], [1], 0.5, max_output=0, backend=family) == []
    assert kept([SQUARE], [1], 0.5, score_threshold=2, backend=family) == []


def test_reads_views_and_quantized_tensors():
    boxes, scores = random_boxes(40, 0)
    table = np.column_stack([scores, boxes])
    quantized = acl.quantize(scores, acl.QuantizationInfo(0.1))
    got = kept(acl.sub_tensor(table, (0, 1), (40, 4)), quantized, 0.25)
    assert got == greedy_nms(boxes, scores, 0.25)


def test_memory_is_linear_in_the_boxes(family):
    shapes = jax.ShapeDtypeStruct((50_000, 4), F), jax.ShapeDtypeStruct((50_000,), F)
    program = compiled(lambda b, s: acl.nms(b, s, 0.5, backend=family), *shapes)
    assert program.memory_analysis().temp_size_in_bytes < 100 * 50_000


def test_refusals():
    boxes, scores = random_boxes(3, 0)
    for arguments, options, message in [
        ((boxes[:, :3], scores, 0.5), {}, r"nms: boxes must have shape \[N,4\].*\(3, 3\)"),
        ((boxes, scores[:2], 0.5), {}, r"scores must have shape \(3,\)"),
        ((boxes, scores, 1.5), {}, r"iou_threshold must lie in \[0, 1\]"),
        ((boxes, scores, 0.5), {"max_output": -1}, "max_output must be at least 0"),
        ((boxes, scores, 0.5), {"score_threshold": NAN}, "score_threshold must be"),
        ((boxes, scores, 0.5), {"classes": [1, 2]}, r"classes must have shape \(3,\)"),
        ((boxes, scores, 0.5), {"classes": scores}, "classes must be integers"),
    ]:
        with pytest.raises(acl.ValidationError, match=message):
            acl.nms(*arguments, **options)


class TestTransformations:
    boxes, scores = map(np.stack, zip(*[random_boxes(40, seed) for seed in range(8)], strict=True))
    classes = np.arange(320, dtype=np.int32).reshape(8, 40) % 3
    args = boxes, scores, classes

    @pytest.fixture
    def op(self, family):
        return lambda b, s, c: acl.nms(b, s, 0.0, max_output=36, classes=c, backend=family)

    @staticmethod
    def check(got, boxes, scores, classes):
        each = [
            greedy_nms(b, s, 0.0, c)[:36] for b, s, c in zip(boxes, scores, classes, strict=True)
        ]
        assert_same(got[0], np.int32([row + [-1] * (36 - len(row)) for row in each]))
        assert_same(got[1], np.int32([len(row) for row in each]))

    def test_batch_axes_jit_and_eval_shape(self, op, family):
        self.check(jax.jit(op)(*self.args), *self.args)
        assert [x.shape for x in jax.eval_shape(op, *self.args)] == [(8, 36), (8,)]
        assert custom_calls(op, *self.args) == {"cpu": ["acl_cpu_nms"], "xla": []}.get(
            family, [f"acl_{family}"]
        )

    @pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0)])
    def test_vmap_over_one_operand(self, op, axes):
        given = [a if axis == 0 else a[0] for a, axis in zip(self.args, axes, strict=True)]
        whole = [np.broadcast_to(a, b.shape) for a, b in zip(given, self.args, strict=True)]
        self.check(jax.vmap(op, axes)(*given), *whole)

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
    def test_sharding(self, op, family, kind):
        mesh = four_devices(family, axis_types=(kind,))
        sharded = jax.device_put(self.args, NamedSharding(mesh, P("batch")))
        with jax.set_mesh(mesh):
            program = compiled(op, *sharded)
        assert "all-gather" not in program.as_text()
        self.check(program(*sharded), *self.args)
        mapped = jax.shard_map(op, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
        self.check(jax.jit(mapped)(*sharded), *self.args)
        along_boxes = jax.device_put(self.args, NamedSharding(mesh, P(None, "batch")))
        self.check(jax.jit(op)(*along_boxes), *self.args)

    def test_export_needs_no_acl_jax(self, op):
        exported = jax.export.export(jax.jit(op))(*self.args)
        assert "custom_call" not in exported.mlir_module()
        self.check(jax.export.deserialize(exported.serialize()).call(*self.args), *self.args)

    def test_gradients_pass_through_what_it_selects(self, op):
        boxes, scores, classes = (array[0] for array in self.args)
        gradient = jax.grad(lambda s: s[op(boxes, s, classes)[0][:3]].sum())(scores)
        assert set(np.flatnonzero(gradient)) == set(greedy_nms(boxes, scores, 0.0, classes)[:3])


def test_an_iou_too_small_for_a_normal_float_is_zero(backend):
    boxes = F([[0, 0, 1, 1], [0, 0, 3e38, 1], [0, 0, 1e30, 1]])
    assert kept(boxes, F([3, 2, 1]), 0, backend=backend) == [0, 1]
