"""Up to the documented limits the values are right, and past them the refusal is cheap."""

import sys

import jax
import numpy as np
import pytest

import acl_jax as acl
from tests.support import assert_close, assert_same, random, run_python

LONGEST = 2**31 - 1
X, W = random((1, 5, 6, 4)), random((3, 3, 4, 4), seed=1)

REFUSALS = {
    "acl.pad(x, {1: 10**5, 2: 10**5}, 'reflect')": "out of memory",
    "acl.pad(x, {1: 2**38}, 'wrap')": "out of memory",
    "acl.pad(np.ones(2**22, 'i1'), 2**43, 'wrap')": "out of memory",
    "acl.pad(x, 10**200)": "the limit is",
    "acl.pad(x[:0], {1: 2**70})": "the limit is",
    "acl.pad(jax.numpy.ones([1] * 65), {0: 1})": "the rank must be at most 64",
    "acl.pool2d(x, 'max', 3, padding=10**6)": "out of memory",
    "acl.pool2d(q, 'avg', 1, padding=2**31 - 1)": "must be at most",
    "acl.pool2d(x, 'avg', 1, padding=(2**31 - 1, 0))": "a padded side of the result must be",
    "acl.pool2d(x, 'max', 2**31, padding='SAME')": "window must be at most",
    "lower(acl.pool2d, 'avg', (1, 30000), stride=1, backend='cpu')": "taps along a side",
    "acl.local_response_norm(x, 10**400 + 1)": "size must be at most",
    "acl.resize(x, 10**5, 'bicubic')": "out of memory",
    "acl.resize(x, 2**24)": "the limit is",
    "acl.resize(x, (2**24, 2**10))": "out of memory",
    "acl.pool2d(x, 'avg', 2, padding=(2**23, 2**8))": "out of memory",
    "acl.resize(x, (2**24, 1), 'bicubic')": "the weights that take 8 pixels to 16777216",
    "lower(acl.resize, (1, 5), 'area', width=2**30)": "the weights that take",
    "lower(acl.resize, (1, 5), 'nearest', width=2**33)": "a side of x must be at most",
    "acl.conv2d(x, w, padding=10**6)": "out of memory",
    "acl.conv2d(x, w, stride=2**70)": "stride must be at most",
    "acl.conv2d(x, w, padding='SAME', dilation=2**40)": "dilation must be at most",
    "acl.conv2d_transpose(x, w, stride=(10**9, 1))": "stride must be at most",
    "acl.space_to_batch(x, (2**30, 1), ((0, 2**30 - 8), (0, 0)))": "block_shape must be at most",
    "acl.roi_pool(x, rois, (2**33, 1))": "output_size must be at most",
    "acl.roi_align(x, rois, 2**16)": "out of memory",
    "acl.nms(rois[:, 1:], rois[:, 0], 0.5, max_output=2**40)": "out of memory",
    "acl.all_anchors(rois[:, 1:], 10**10, 1.0)": "the limit is",
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_refusals_need_little_memory():
    script = """
        import mmap, pathlib, resource, sys, jax, numpy as np, acl_jax as acl
        x, w = np.ones((1, 8, 8, 4), "f4"), np.ones((3, 3, 4, 4), "f4")
        q, rois = acl.quantize(x, acl.QuantizationInfo(1.0)), np.float32([[0, 0, 0, 5, 5]])
        def lower(operator, *args, width=10**6, **options):
            row = jax.ShapeDtypeStruct((1, 1, width, 1), "f4")
            return jax.jit(lambda x: operator(x, *args, **options)).lower(row)
        acl.conv2d(x, w).block_until_ready()
        in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
        for call in sys.argv[1:]:
            try:
                jax.block_until_ready(eval(call))
                print("no error")
            except (acl.ValidationError, acl.BackendError, jax.errors.JaxRuntimeError) as error:
                print(repr(str(error)))
        print(acl.conv2d(x, w).max())
    """
    *errors, after = run_python(
        script, *REFUSALS, JAX_PLATFORMS="cpu", MALLOC_ARENA_MAX="1"
    ).splitlines()
    for (call, message), error in zip(REFUSALS.items(), errors, strict=True):
        assert message in error.lower(), call
    assert after == "36.0"


def test_the_highest_rank(family):
    x = random((2, *[1] * 60, 3, 4, 2))
    want = np.pad(x, [*[(0, 0)] * 62, (2, 2), (0, 0)], "wrap")
    assert_same(acl.pad(x, {-2: 2}, "wrap", backend=family), want)


@pytest.mark.parametrize(
    "geometry",
    [{"padding": "SAME", "dilation": LONGEST}, {"padding": LONGEST, "stride": LONGEST}],
    ids=["dilation", "stride"],
)
def test_convolution_with_the_longest_steps(family, geometry):
    def slowly(x, w):
        if "dilation" in geometry:
            return x @ w[1, 1]
        total = jax.numpy.einsum("nhwc,hwcf->nf", x[:, :3, :3], w, precision="highest")
        return jax.numpy.zeros((1, 3, 3, 4)).at[:, 1, 1].set(total)

    def with_gradients(function):
        return jax.jit(lambda x, w: (y := jax.vjp(function, x, w))[1](y[0]) + y[:1])(X, W)

    with jax.default_matmul_precision("highest"):
        want = with_gradients(slowly)
    assert_close(with_gradients(lambda x, w: acl.conv2d(x, w, **geometry, backend=family)), want)
    x, w = (acl.QTensor(np.int8(8 * each), acl.QuantizationInfo(1.0)) for each in (X, W))
    want = slowly(np.float32(x.values), np.float32(w.values))
    assert_close(acl.conv2d(x, w, **geometry, backend=family), want)


def test_a_transposed_convolution_on_which_xla_itself_aborts(family):
    x, w = random((1, 12, 2, 3)), random((2, 4, 3, 5))
    full = acl.conv2d_transpose(x, w, stride=(2, 1), backend="xla")
    got = acl.conv2d_transpose(x, w, stride=(2, 1), padding=(1, 0), backend=family)
    assert_close(got, full[:, 1:-1])


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_pooling_with_the_longest_window(family, kind):
    def pool(x):
        options = {"stride": 1, "padding": "SAME", "exclude_padding": True, "backend": family}
        return acl.pool2d(x, kind, LONGEST, **options)

    def slowly(x):
        return jax.numpy.broadcast_to((x.max if kind == "max" else x.mean)((1, 2)), x.shape)

    got, want = (jax.jit(lambda x, f=f: (f(x), jax.vjp(f, x)[1](x)))(X) for f in (pool, slowly))
    assert_close(got, want)


def test_a_long_side_without_padding_needs_no_table_of_divisors():
    row = acl.TensorInfo((1, 1, 2**40, 1), "int8")
    assert acl.validate(acl.pool2d, row, "avg", (1, 2)).output.shape == (1, 1, 2**39, 1)


def test_accelerate_does_not_follow_each_position_of_a_vast_side():
    row = jax.ShapeDtypeStruct((1, 2**40), np.float32)
    assert jax.eval_shape(acl.accelerate(lambda x: x[:, 1:]), row).shape == (1, 2**40 - 1)


def test_roi_pools_gradient_leaves_an_image_of_2_to_the_31_pixels_to_xla():
    def targets(side):
        gradient = jax.grad(lambda x: acl.roi_pool(x, [[0, 0, 0, 9, 9]], 2, backend="cpu").sum())
        return jax.jit(gradient).lower(jax.ShapeDtypeStruct((1, side, side, 1), "f4")).as_text()

    assert "roi_pool_adjoint" in targets(46340)
    assert "roi_pool_adjoint" not in targets(46341)
