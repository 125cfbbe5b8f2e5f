"""Every NEON kernel against the portable one, with and without the dot product instructions.

`make test-arm` runs this under tests/arm/plugin.py. Its name keeps it out of `make test`.
"""

import functools

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.cpu import isa, matrix_units
from acl_jax.backends.cpu.quantized import weights as int8_weights
from acl_jax.core.backend import choose, with_precision
from acl_jax.core.geometry import Geometry
from acl_jax.ops.conv.chain import convolve_chain
from acl_jax.ops.movement.relayout import relayout
from acl_jax.ops.norm.normalize import normalize
from acl_jax.ops.norm.smooth_activation import SMOOTH_ACTIVATIONS, activate
from acl_jax.ops.quantized import conversion
from acl_jax.ops.sampling.channel_means import channel_means
from acl_jax.ops.sampling.lax_pool import pool_as_lax
from tests.arm.emulator import WITH_DOT, WITH_MATRICES, WITHOUT_DOT
from tests.support import LAYOUTS, assert_close, assert_same, random, random_rois, to_layout
from tests.support.matrix_units import forcing, rounded

CHANNELS = 1, 3, 6, 39  # every length of a last vector of floats, and several blocks
CASES = {}


def case(*kernels):
    """Registers a generator of `(function, *arguments)`. Together they must run these kernels."""

    def register(calls):
        CASES[calls.__name__] = calls, set(kernels)

    return register


def given(function, **options):
    return functools.partial(function, **options)


def with_gradients(function):
    def run(*args, backend):
        value, pull_back = jax.vjp(given(function, backend=backend), *args)
        return value, pull_back(random(value.shape, seed=7))

    return run


def with_derivatives(function):
    def run(x, backend):
        change = jax.jvp(given(function, backend=backend), [x], [random(x.shape, seed=8)])[1]
        return change, with_gradients(function)(x, backend=backend)

    return run


def quantized(shape, dtype, zero_point=9, seed=0):
    return acl.QTensor(random(shape, dtype, seed), acl.QuantizationInfo(1 / 64, zero_point, dtype))


def images(dtype=np.float32):
    for channels, layout in zip(CHANNELS, 2 * LAYOUTS[::-1], strict=True):
        yield to_layout(random((2, 13, 21, channels), dtype), layout), layout


@case("conv", "pack_panels", "conv_weight_adjoint")
def dense():
    for channels, filters in zip(CHANNELS, (8, 11, 33, 18), strict=True):
        x, w = random((2, 9, 15, channels)), random((2, 3, channels, filters))
        conv = given(acl.conv2d, stride=(2, 1), padding="SAME", activation="relu")
        yield with_gradients(conv), x, w
        yield given(conv, w=w, bias=random(filters), activation="gelu"), x


@case("conv_few_filters")
def thin():
    for channels, filters in (39, 1), (64, 2):
        w, bias = random((2, 3, channels, filters)), random(filters)
        conv = given(acl.conv2d, w=w, bias=bias, padding="SAME", activation="relu")
        yield conv, random((2, 9, 15, channels))


@case("conv_few_rows")
def few_rows():
    for rows in 1, 7:
        dense = given(acl.fully_connected, bias=random(83), activation="relu")
        yield dense, random((rows, 67)), random((67, 83))


@case("conv_one_channel", "one_channel_weight_adjoint")
def one_channel():
    conv = given(acl.conv2d, padding="SAME", activation="relu")
    yield with_gradients(conv), random((2, 5, 43, 1)), random((3, 7, 1, 1))


@case("conv_small_groups", "small_groups_weight_adjoint")
def narrow():
    for channels, filters in (2, 2), (2, 1):
        conv = given(acl.conv2d, padding="SAME", groups=7, activation="relu")
        x, w = random((2, 9, 15, 7 * channels)), random((2, 3, channels, 7 * filters))
        yield with_gradients(conv), x, w


@case("winograd", "pack_winograd")
def winograd():
    for shape, filters in ((1, 22, 23, 33), 34), ((1, 6, 6, 70), 64):
        w = random((3, 3, shape[-1], filters))
        yield given(acl.conv2d, w=w, padding="SAME", activation="relu"), random(shape)


@case("depthwise", "depthwise_weight_adjoint")
def depthwise():
    for size, stride in (3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (2, 3):
        conv = given(acl.depthwise_conv2d, stride=stride, padding="SAME")
        yield with_gradients(conv), random((1, 6, 41, 4 + size)), random((size, size, 1, 4 + size))


@case("move_bytes")
def chain():
    weights = [random(s) for s in [(1, 1, 5, 18), 18, (3, 3, 1, 18), 18, (1, 1, 18, 7), 7]]
    middle = Geometry(padding=((1, 1), (1, 1)), groups=18)
    links = (Geometry(), acl.Activation("relu")), (middle, None), (Geometry(), None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("acl_jax.backends.cpu.conv.chain._BAND_BYTES", 1)  # rows pass between bands
        yield (
            lambda x, backend: convolve_chain(x, None, weights, links, backend),
            random((2, 9, 11, 5)),
        )


@case("int8_conv", "int8_pack", "int8_depthwise")
def int8_layers():
    result = acl.QuantizationInfo(0.1, -3)
    for dtype in np.int8, np.uint8:
        x = quantized((1, 7, 11, 44), dtype)
        for w_dtype, zero_point in (np.int8, 0), (np.uint8, 101):
            weights = given(quantized, dtype=w_dtype, zero_point=zero_point, seed=1)
            for window in (1, 1), (2, 3):
                yield given(acl.conv2d, padding="SAME"), x, weights((*window, 44, 21))
            for size in 3, 5:
                conv = given(acl.depthwise_conv2d, padding="SAME", out_quantization=result)
                yield conv, x, weights((size, size, 1, 44))


@case("int8_winograd")
def int8_winograd():
    """The planner would rather use the dot product instructions, so they are made to look dear."""
    with pytest.MonkeyPatch.context() as patch:
        for size in 2, 4:
            patch.setattr(int8_weights, "cost", lambda _, m, __, size=size: m.tile_size != size)
            conv = given(acl.conv2d, w=quantized((3, 3, 35, 19), np.int8, 0), padding="SAME")
            yield conv, quantized((1, 9, 10, 35), np.uint8)


@case("lookup")
def lookup():
    swish = given(acl.activation, activation="swish", out_quantization=acl.QuantizationInfo(0.02))
    yield swish, quantized(4099, np.uint8)


@case("gather", "pad_adjoint", "traced_space_batch")
def movement():
    widths = (0, 0), (2, 1), (3, 2), (0, 0)
    for x, layout in images(np.uint8):
        yield given(acl.pad, pad_width=widths, mode="reflect"), x
        yield given(acl.space_to_batch, block_shape=(1, 3), layout=layout), x
    yield with_gradients(given(acl.pad, pad_width=widths, mode="edge")), random((2, 5, 9, 3))
    traced = given(acl.space_to_batch, output_shape=(6, 2, 3, 3))
    yield traced, random((1, 4, 9, 3)), np.int32([2, 3])


@case("transpose_images")
def transposition():
    for dtype in np.uint8, np.float16, np.float32:
        yield given(relayout, to="NCHW"), random((2, 5, 7, 37), dtype)


@case("max_pool", "max_pool_tangent", "max_pool_adjoint", "max_pool_scatter", "resample")
def pooling():
    pool = given(acl.pool2d, window=3, stride=2, padding="SAME")
    for x, layout in images():
        yield with_derivatives(given(pool, kind="max", layout=layout)), x
        yield with_gradients(given(pool, kind="avg", layout=layout)), x
        geometry = {"window": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 1))}
        as_lax = given(pool_as_lax, kind="max", exclude_padding=False, layout=layout, **geometry)
        yield with_gradients(as_lax), x
    for x, layout in images(np.int8):
        yield given(pool, kind="max", layout=layout), x
        yield given(pool, kind="avg", layout=layout), x


@case("indexed_max_pool", "last_writers", "take_pixels", "take_pixels_adjoint")
def indexed_pooling():
    def there_and_back(x, **options):
        found = acl.pool2d(x, "max", 3, stride=2, dilation=(1, 2), return_indices=True, **options)
        return acl.max_unpool2d(*found, (13, 21), **options)

    for x, layout in images():
        yield with_gradients(given(there_and_back, layout=layout)), x


@case("warp", "warp_adjoint")
def warping():
    grid, rois = random((2, 5, 19, 2), seed=1), random_rois(5, (2, 1, 1), 1, seed=0)
    for x, layout in images():
        yield with_gradients(given(acl.grid_sample, padding="reflection", layout=layout)), x, grid
    for x, layout in images(np.uint8):
        yield given(acl.crop_and_resize, size=(3, 9), layout=layout), x, rois


@case("global_pool")
def global_pooling():
    for kind in "max", "avg":
        for size in (1, 3), (4, 4), (7, 9):
            yield given(acl.pool2d, kind=kind, layout="NCHW"), random((2, 7, *size))


@case("resample")
def resizing():
    for dtype, size in (np.float32, (7, 45)), (np.uint8, (20, 30)), (np.int8, (9, 8)):
        for x, layout in images(dtype):
            yield given(acl.resize, size=size, layout=layout), x


@case("roi_pool", "roi_pool_tangent", "roi_pool_adjoint", "roi_align", "roi_align_adjoint")
def regions():
    options = {"rois": random_rois(20, (2, 13, 21), 1, seed=0), "output_size": (3, 5)}
    for x, layout in images():
        yield with_derivatives(given(acl.roi_pool, layout=layout, **options)), x
        yield with_gradients(given(acl.roi_align, layout=layout, **options)), x
    for dtype in np.int8, np.uint8:
        for x, layout in images(dtype):
            x = acl.QTensor(x, acl.QuantizationInfo(0.5, 7, dtype))
            yield given(acl.roi_pool, layout=layout, **options), x
            yield given(acl.roi_align, layout=layout, **options), x


@case("nms")
def suppression():
    corners = 20 * random((301, 2))
    boxes = np.hstack([corners, corners + 9 + random((301, 2), seed=1)])
    yield given(acl.nms, iou_threshold=0.3), boxes, random(301, seed=2)


@case("rescale", "channel_means", "normalize_adjoint", "local_response_norm")
def normalization():
    for channels in CHANNELS:
        vectors = (random(channels, seed=seed) for seed in range(3))
        yield with_gradients(normalize), random((2, 5, 7, channels)), *vectors
        yield given(channel_means, divisor=3), random((2, 31, 33, channels))
    for x, layout in images():
        yield given(acl.local_response_norm, alpha=0.3, beta=0.6, layout=layout), x


@case("times_slope")
def slopes():
    for name in SMOOTH_ACTIVATIONS:
        yield (
            with_gradients(given(activate, activation=acl.Activation(name))),
            3 * random((2, 3, 37)),
        )


@case("matmul", "matmul_dots")
def products():
    for rows, depth, columns in (21, 39, 23), (3, 70, 1), (2, 130, 131):
        yield (
            with_gradients(acl.matmul),
            random((2, rows, depth)),
            random((2, depth, columns), seed=1),
        )
    w, bias = random((39, 23), seed=1), random(23, seed=2)
    yield given(acl.matmul, b=w, bias=bias, activation="relu"), random((21, 39))


@case("attention", "attention_adjoint", "sum_attention_parts")
def attention():
    q, k, v = random((37, 4, 6)), random((70, 2, 6), seed=1), random((70, 2, 11), seed=2)
    bias, mask = random((4, 37, 70), seed=3), random((1, 37, 70), bool)
    for options in {}, {"bias": bias, "mask": mask}, {"is_causal": True}:
        yield with_gradients(given(acl.attention, **options)), q, k, v


@case("row_norm", "row_norm_adjoint", "group_norm", "group_norm_adjoint")
def norms():
    for channels in CHANNELS[1:]:
        x, gamma = random((2, 3, 7, channels)), random((channels,), seed=1)
        yield with_gradients(lambda x, g, **k: acl.layer_norm(x, gamma=g, beta=g, **k)), x, gamma
        yield with_gradients(lambda x, g, **k: acl.group_norm(x, 3, gamma=g, **k)), x, gamma


@case("softmax", "softmax_adjoint")
def softmax():
    for options in {}, {"axis": 0}, {"log": True}:
        yield with_gradients(given(acl.softmax, **options)), random((6, 39))


@case("conv", "winograd", "depthwise", "depthwise_weight_adjoint")
def volumes():
    x = random((1, 3, 12, 12, 34))
    for channels, stride in (34, 1), (34, 2), (1, 1):
        layer = given(acl.conv3d, stride=stride, padding=1, groups=34 // channels)
        yield with_gradients(layer), x, random((3, 3, 3, channels, 34), seed=1)


@case("to_bytes", "rows_to_bytes", "finish_rows")
def conversions():
    def convert(x, factors, backend):
        backend = choose(backend)
        stored, ranges = conversion.rows_to_bytes(x, factors, backend=backend)
        options = {"activation": acl.Activation("relu"), "middle": 128, "backend": backend}
        real = conversion.finish_rows(x, ranges, factors, None, x, **options)
        return (
            stored,
            real,
            conversion.to_bytes(x, x[:, :1, :1], factors, zero_point=9, backend=backend),
        )

    for channels in CHANNELS:
        yield convert, 9 * random((2, 3, 5, channels)), random(channels, seed=1)


@pytest.fixture(params=[WITH_DOT, WITHOUT_DOT])
def processor(request, machine):
    machine.use(request.param)
    return machine.processor


@pytest.mark.parametrize("name", CASES)
def test_both_libraries_agree(name, processor):
    calls, kernels = CASES[name]
    processor.ran.clear()
    for function, *args in calls():

        def both(*args, function=function):
            return [function(*args, backend=f"cpu:{name}") for name in ("neon", "portable")]

        for got, want in zip(*map(jax.tree.leaves, jax.jit(both)(*args)), strict=True):
            is_exact = name.startswith("int8") or got.dtype.kind != "f"
            (assert_same if is_exact else assert_close)(got, want)
    assert kernels <= processor.ran


BFLOAT16_KERNELS = {"conv_bfloat16", "pack_bfloat16", "matmul_bfloat16"}


@pytest.mark.parametrize("name", ["dense", "products", "attention"])
def test_bfmmla_agrees_with_float32(name, machine):
    machine.use(WITH_MATRICES)
    machine.processor.ran.clear()
    with forcing("own"):
        for function, *args in CASES[name][0]():

            def both(*args, function=function):
                lowered = with_precision("cpu:neon", "bfloat16")
                return [function(*args, backend=each) for each in (lowered, "cpu:portable")]

            for got, want in zip(*map(jax.tree.leaves, jax.jit(both)(*args)), strict=True):
                # A relu's slope flips wherever rounding carries a sum across zero.
                assert np.linalg.norm(got - want) <= 0.1 * np.linalg.norm(want)
        x, w = rounded(random((2, 9, 7, 21))), rounded(random((2, 3, 21, 19), seed=1))
        for function, b in (acl.conv2d, w), (acl.matmul, w[0, 0]):
            got = function(x, b, precision="bfloat16", backend="cpu:neon")
            assert_close(got, function(x, b, backend="xla"))
    assert machine.processor.ran >= BFLOAT16_KERNELS


def test_smmla_gives_the_same_bits(machine):
    machine.use(WITH_MATRICES)
    assert matrix_units.unit_for_bytes(isa.load("neon")) == "arm_matrices"
    with forcing("own"):
        for function, *args in CASES["int8_layers"][0]():
            got, want = (function(*args, backend=f"cpu:{name}") for name in ("neon", "portable"))
            jax.tree.map(assert_same, got, want)


def test_the_cases_leave_no_kernel_out(processor):
    covered = BFLOAT16_KERNELS.union(*(kernels for _, kernels in CASES.values()))
    assert covered == set(processor.kernels)
    assert processor.kernels == isa.kernel_names()


@pytest.mark.parametrize(
    ("model", "features"),
    [
        (WITHOUT_DOT, ["neon"]),
        (WITH_DOT, ["neon", "neon_dotprod"]),
        (WITH_MATRICES, ["neon", "neon_dotprod", "neon_i8mm", "neon_bf16"]),
    ],
)
def test_the_lowering_library_loads_and_knows_the_processor(machine, model, features):
    machine.use(model)
    assert machine.processor.features == features


def test_the_dot_product_is_used_where_the_processor_has_it(processor):
    wanted = int8_weights.Dot.SIGNED_QUADS if processor.model == WITH_DOT else None
    assert int8_weights.exact_quads(isa.load("neon")) == wanted


def test_neon_is_the_default_and_the_environment_can_name_it(monkeypatch):
    assert isa.resolve("") == "neon"
    for cap in "neon", "portable":
        monkeypatch.setenv("ACL_JAX_ISA", cap)
        assert isa.resolve("") == cap
    monkeypatch.setenv("ACL_JAX_ISA", "avx2")
    with pytest.raises(acl.ValidationError, match="must be one of portable, neon on"):
        isa.resolve("")
