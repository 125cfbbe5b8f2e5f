"""The 8-bit operators against ACL's own results, under JAX's transformations, and on bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.core.geometry import Geometry
from tests.support import (
    LAYOUTS,
    assert_close,
    assert_same,
    custom_calls,
    int8_reference,
    random,
    to_layout,
    vectors,
)
from tests.support.contract import Contract, Example
from tests.support.vectors import acl_activation, is_float


def is_quantized(case):
    return not is_float(case)


@vectors.cases("convolution", "depthwise_convolution", where=is_quantized)
def test_acl_convolution(case, everywhere):
    for got in vectors.convolved(case, everywhere):
        case.check(got)


@vectors.cases("fully_connected", where=is_quantized)
def test_acl_fully_connected(case, backend):
    x, w, bias = map(case.tensor, ("input", "weights", "bias"))
    got = acl.fully_connected(
        acl.QTensor(x.values.reshape(x.shape[0], -1), x.quantization),
        w,
        bias,
        activation=acl_activation(case.params["activation"]),
        out_quantization=case.quantization("output"),
        backend=backend,
    )
    case.check(got)


def output_stage(case, sums, stage):
    requantize = functools.partial(
        acl.requantize,
        multiplier=stage["multiplier"],
        shift=stage["shift"],
        bias=case.array("bias"),
        zero_point=stage["offset"],
        dtype=case.array("output").dtype,
        bounds=(stage["min"], stage["max"]),
        stage=stage["type"],
    )
    return jax.jit(requantize)(sums)


@vectors.cases("gemmlowp")
def test_acl_gemmlowp(case, everywhere):
    zero_points = {f"{name}_zero_point": case.quantization(name).zero_point for name in "ab"}

    def both(a, b, backend):
        given = acl.gemmlowp(a.values, b.values, **zero_points, backend=backend)
        return given, acl.gemmlowp(a, b, backend=backend)

    sums, *others = jax.tree.leaves(everywhere(both, case.tensor("a"), case.tensor("b")))
    stage = case.params["output_stage"]
    case.check(output_stage(case, sums, stage) if stage else sums)
    for other in others:
        assert_same(other, sums)


@vectors.cases("gemmlowp_output_stage")
def test_acl_output_stage(case):
    case.check(output_stage(case, case.array("input"), case.params))


@vectors.cases("activation", where=is_quantized)
def test_acl_activation(case, backend):
    options = {"out_quantization": case.quantization("output"), "backend": backend}
    case.check(acl.activation(case.tensor("input"), acl_activation(case.params), **options))


@vectors.cases("softmax", where=is_quantized)
def test_acl_softmax(case):
    result = case.quantization("output")
    case.check(acl.softmax(case.tensor("input"), **case.params, out_quantization=result))


@vectors.verdicts(
    "convolution", "depthwise_convolution", where=lambda v: v.info("input").quantization
)
def test_acl_verdicts(verdict):
    op = acl.depthwise_conv2d if "depth_multiplier" in verdict.params else acl.conv2d
    tensors = map(verdict.info, ("input", "weights", "bias"))
    verdict.check(acl.validate(op, *tensors, out_quantization=verdict.info("output").quantization))


U8, S8 = acl.QuantizationInfo(1 / 16, 131, np.uint8), acl.QuantizationInfo(1 / 64, -7, np.int8)
RESULT = acl.QuantizationInfo(1 / 8, 9, np.int8)
COARSE = acl.QuantizationInfo(2.0)
SAME = Geometry(padding=((1, 1), (1, 1)))


def tensor(shape, quantization=U8, seed=0):
    return acl.QTensor(random(shape, quantization.dtype, seed), quantization)


def per_channel(*shape):
    scales = np.linspace(1e-3, 2e-3, shape[-1])
    return tensor(shape, acl.QuantizationInfo(scales, 0, np.int8, -1), seed=1)


def test_padding_holds_the_zero_point(backend):
    x = acl.QTensor(
        np.uint8([130, 131, 132]).reshape(1, 3, 1), acl.QuantizationInfo(1, 128, "uint8")
    )
    w = acl.QTensor(np.ones((1, 3, 1, 1), np.int8), acl.QuantizationInfo(1))
    assert acl.conv2d(x, w, padding=(0, 1), backend=backend).ravel().tolist() == [5, 9, 7]


@pytest.mark.parametrize(
    ("sums", "shift", "want"),
    [
        ([1, 3, 5, -1, -3, 1000], 0, [1, 2, 3, 0, -1, 127]),
        ([1, -1, 2, -2, 5, -6], 1, [1, 0, 1, -1, 2, -2]),
    ],
)
def test_requantize_rounds_twice(sums, shift, want):
    assert acl.requantize(sums, 2**30, shift).tolist() == want


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "traced"])
def test_requantize_over_the_whole_range(dtype, run):
    extremes = np.int32([-(2**31), 2**31 - 1, -1, 0, 1, 2**30])
    sums = random((200, 90), np.int32) >> np.arange(200, dtype=np.int32)[:, None] % 32
    multipliers, shifts = random(90, np.int32, 1), np.arange(90, dtype=np.int32) % 45 - 8
    sums[:6], multipliers[24:42] = extremes[:, None], np.tile(extremes, 3)
    got = run(functools.partial(acl.requantize, zero_point=5, dtype=dtype))(
        sums, multipliers, shifts
    )
    want = int8_reference.fixed_point(sums, multipliers, shifts) + 5
    assert_same(got, np.clip(want, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_zero", "b_zero"),
    [
        ((2, 3, 5, 7), (7, 9), 255, -128),
        ((2, 1, 5, 7), (3, 7, 9), 3, 4),
        ((5, 7), (7, 3), -300, np.int32([1, 200, -3])),
        ((5, 0), (0, 3), 1, 2),
        ((0, 7), (7, 3), 1, 2),
    ],
)
def test_gemmlowp(a_shape, b_shape, a_zero, b_zero, family):
    a, b = random(a_shape, np.uint8), random(b_shape, np.int8, 1)
    want = np.int32((np.int64(a) - a_zero) @ (np.int64(b) - b_zero))

    def product(a, b, a_zero, b_zero):
        return acl.gemmlowp(a, b, a_zero_point=a_zero, b_zero_point=b_zero, backend=family)

    assert_same(product(a, b, a_zero, b_zero), want)
    assert_same(jax.jit(product)(a, b, a_zero, b_zero), want)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_a_residual_and_out(layout, family):
    def laid_out(q):
        return acl.QTensor(to_layout(q.values, layout), q.quantization)

    def box(parent, coords, shape):
        order = [0, 1, 2, 3] if layout == "NHWC" else [0, 3, 1, 2]
        return acl.sub_tensor(parent, np.take(coords, order), np.take(shape, order))

    whole, parent = tensor((2, 9, 8, 21)), tensor((2, 6, 7, 30), RESULT)
    x, residual = acl.QTensor(whole.values[:, 2:7, 1:7, 3:19], U8), tensor((2, 5, 6, 16), S8)
    for w, groups in (per_channel(3, 3, 16, 16), 1), (per_channel(3, 3, 1, 16), 16):

        def run(whole, residual, parent, w=w, groups=groups):
            return acl.conv2d(
                box(whole, (0, 2, 1, 3), x.shape),
                w,
                padding=1,
                groups=groups,
                activation="relu",
                residual=residual,
                layout=layout,
                out_quantization=RESULT,
                out=box(parent, (0, 1, 0, 9), x.shape),
                backend=family,
            )

        want, geometry = parent.values.copy(), SAME._replace(groups=groups)
        want[:, 1:, :6, 9:25] = int8_reference.layer(
            x, w, None, residual, geometry, RESULT, (0, np.inf)
        )
        for function in run, jax.jit(run):
            got = function(*map(laid_out, (whole, residual, parent)))
            assert got.quantization == RESULT
            assert_same(got.values, to_layout(want, layout))


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_transposed_convolution_is_the_float_one(groups, everywhere):
    x, w = tensor((2, 4, 5, 6)), per_channel(3, 4, 6, 6 // groups)
    options = {"stride": (2, 3), "padding": 1, "output_padding": 1, "groups": groups}
    op = functools.partial(acl.conv2d_transpose, **options)
    want = op(np.float32(real_values(x)), np.float32(real_values(w)), backend="xla")
    for got in everywhere(op, x, w):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("op", "w", "options"),
    [
        (acl.conv2d, per_channel(3, 3, 32, 40), {"padding": 1}),
        (acl.conv2d, tensor((3, 3, 32, 8)), {"stride": 2}),
        (acl.conv2d_transpose, per_channel(3, 3, 32, 8), {"stride": 2}),
        (acl.depthwise_conv2d, per_channel(3, 3, 32), {}),
        (acl.fully_connected, per_channel(32, 9), {}),
    ],
)
def test_prepared_weights_are_not_packed_again(op, w, options, isa):
    x, prepared = tensor((1, 6, 7, 32)), acl.prepare(w, op, **options, backend=isa)
    run = functools.partial(op, **options, out_quantization=RESULT, backend=isa)
    want = run(x, w, backend="xla").values
    assert_same(jax.jit(run)(x, prepared).values, want)
    assert len(custom_calls(run, x, prepared)) == 1
    assert_same(run(x, prepared, backend="cpu:portable").values, want)


def test_weights_prepared_for_other_options_are_still_right():
    x, w = tensor((1, 6, 7, 32)), per_channel(3, 3, 32, 40)
    run = functools.partial(acl.conv2d, stride=2)
    assert_same(jax.jit(run)(x, acl.prepare(w)), run(x, w, backend="xla"))


def assert_rounds(got, real, quantization):
    """`got` is a nearest step to `real`, but for float32's error."""
    assert got.quantization == quantization
    limits = np.iinfo(quantization.dtype)
    steps = np.clip(
        real / np.asarray(quantization.scale) + quantization.zero_point, limits.min, limits.max
    )
    assert np.abs(np.asarray(got.values) - steps).max() < 0.51


def real_values(q):
    return int8_reference.centred(q) * np.asarray(q.quantization.scale)


def test_activations_that_are_not_fused(family):
    x, w = tensor((1, 4, 5, 8)), per_channel(3, 3, 8, 8)
    run = functools.partial(acl.conv2d, x, w, padding=1, activation="silu", backend=family)
    real = np.float64(int8_reference.layer(x, w, None, None, SAME))
    assert_close(run(), real / (1 + np.exp(-real)))

    stored = real_values(acl.QTensor(int8_reference.layer(x, w, None, None, SAME, RESULT), RESULT))
    assert_rounds(run(out_quantization=RESULT), stored / (1 + np.exp(-stored)), RESULT)

    total = real + real_values(x)
    for residual in x, acl.dequantize(x):
        got = run(residual=residual, out_quantization=RESULT)
        assert_rounds(got, total / (1 + np.exp(-total)), RESULT)


@pytest.mark.optimized
@pytest.mark.parametrize(("source", "result"), [(U8, S8), (S8, U8)])
def test_activation_of_every_stored_value(source, result, backend):
    x = acl.QTensor(np.arange(70001).astype(source.dtype), source)
    run = functools.partial(acl.activation, activation="leaky_relu", backend=backend)
    real = np.maximum(real_values(x), 0.01 * real_values(x))
    assert_rounds(jax.jit(functools.partial(run, out_quantization=result))(x), real, result)
    assert_close(run(x), real)


def test_thin_layers_take_any_quantization():
    wide = acl.QuantizationInfo([1e-3, 2e-3, 3e-3], 0, np.int16, -1)
    a, b = tensor((5, 1, 3)), per_channel(4, 3)
    total = real_values(a) + real_values(b)
    assert_close(acl.add(a, b), total)
    assert_rounds(acl.add(a, b, activation="relu", out_quantization=S8), np.maximum(total, 0), S8)
    assert_rounds(acl.activation(b, "tanh", out_quantization=wide), np.tanh(real_values(b)), wide)
    logs = real_values(a) - np.log(np.exp(real_values(a)).sum(0))
    result = acl.QuantizationInfo(1 / 16, 127)
    assert_rounds(acl.softmax(a, 0, log=True, out_quantization=result), logs, result)


def test_an_empty_batch_and_no_channels(family):
    options = {"out_quantization": RESULT, "backend": family}
    assert acl.conv2d(tensor((0, 4, 4, 3)), per_channel(3, 3, 3, 2), **options).shape == (
        0,
        2,
        2,
        2,
    )
    got = acl.fully_connected(tensor((1, 0)), tensor((0, 2)), [0, 32], **options)
    assert got.values.tolist() == [[9, 10]]


def test_a_long_sum_is_accepted_if_its_weights_prove_it_safe():
    x, w = tensor((1, 70000)), acl.QTensor(np.ones((70000, 1), np.int8), acl.QuantizationInfo(1))
    assert_close(acl.fully_connected(x, w), real_values(x).sum(1, keepdims=True))


X, W = tensor((1, 4, 4, 2)), per_channel(1, 1, 2, 2)
SUMS = np.zeros((2, 3), np.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: acl.conv2d(X, acl.dequantize(W)), "conv2d: w must be a QTensor"),
        (lambda: acl.conv2d(acl.dequantize(X), W), "x must be a QTensor"),
        (lambda: acl.conv2d(*map(acl.dequantize, (X, W)), out_quantization=U8), "is for a QTensor"),
        (lambda: acl.conv2d(per_channel(1, 4, 4, 2), W), "x must be quantized .* one scale"),
        (lambda: acl.conv2d(X, tensor(W.shape, acl.QuantizationInfo([1, 2], axis=2))), "last axis"),
        (lambda: acl.conv2d(X, tensor(W.shape, acl.QuantizationInfo(1, 0, "int16"))), "int8 or"),
        (lambda: acl.conv2d(X, W, np.float32([1, 2])), "bias must hold integers"),
        (lambda: acl.conv2d(X, W, [1, 2**31]), "fit in int32"),
        (lambda: acl.conv2d(X, W, [1, 2, 3]), r"bias must have shape \(2,\)"),
        (lambda: acl.conv2d(X, W, tensor(2, acl.QuantizationInfo(1, 0, "int32"))), "scale of x"),
        (lambda: acl.conv2d(X, W, residual=tensor((3, 2))), "residual must have"),
        (lambda: acl.conv2d(X, W, out_quantization=0.5), "must be an acl.QuantizationInfo"),
        (lambda: acl.conv2d(X, W, out_quantization=acl.QuantizationInfo(1e-30)), "too large"),
        (lambda: acl.conv2d(X, W, out=acl.sub_tensor(X, (0,) * 4, X.shape)), "out has quantiz"),
        (lambda: acl.gemmlowp(SUMS, SUMS.T), "gemmlowp: a must be an int8 or uint8 matrix"),
        (lambda: acl.gemmlowp(np.int8(SUMS), np.int8(SUMS)), "3 columns, but b has 2 rows"),
        (lambda: acl.gemmlowp(X, tensor((3, 2, 2))), "do not broadcast"),
        (lambda: acl.gemmlowp(X, W, a_zero_point=3), "leave a_zero_point out"),
        (lambda: acl.gemmlowp(X.values, W, a_zero_point=[1, 2]), "takes one zero point"),
        (
            lambda: acl.gemmlowp(*(np.full(s, 255, np.uint8) for s in [(1, 33026), (33026, 1)])),
            "overflow",
        ),
        (lambda: acl.requantize(np.float32(SUMS), 1, 0), "requantize: acc must hold integers"),
        (lambda: acl.requantize(SUMS, [1, 2], 0), r"multiplier must be one integer or .*\(3,\)"),
        (lambda: acl.requantize(SUMS, 1, -1, stage="integer"), r"shift must lie in \[0, 31\]"),
        (lambda: acl.requantize(SUMS, 1, 0, bounds=(3, 2)), "bounds must be"),
        (lambda: acl.requantize(SUMS, 1, 0, dtype=np.float32), "dtype must be one of"),
        (lambda: acl.add(X, acl.dequantize(X)), "add: a and b must both be"),
        (lambda: acl.softmax(np.float32(SUMS), out_quantization=U8), "is for a QTensor"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(acl.ValidationError, match=message):
        call()


def test_export_with_any_batch_size():
    run = functools.partial(acl.conv2d, w=per_channel(3, 3, 2, 4), out_quantization=RESULT)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 2"), np.uint8)
    exported = jax.export.export(jax.jit(lambda x: run(acl.QTensor(x, U8)).values))(shape)
    x = tensor((3, 4, 4, 2))
    assert_same(exported.call(x.values), run(x).values)


def contract_layer(x, w, bias, residual, backend):
    x, w, residual = acl.QTensor(x, U8), acl.QTensor(w, S8), acl.QTensor(residual, RESULT)
    options = {"residual": residual, "out_quantization": COARSE, "backend": backend}
    return acl.conv2d(x, w, bias, padding=1, **options).values


def contract_reference(x, w, bias, residual):
    """In float32, which is exact for sums this small and scales that are powers of two."""
    x, w = jnp.float32(x) - U8.zero_point, jnp.float32(w) - S8.zero_point
    sums = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    real = (sums + bias) / 2048 + (jnp.float32(residual) - RESULT.zero_point) / 16
    return jnp.clip(jnp.round(real), -128, 127).astype(np.int8)


class TestContract(Contract):
    examples = (
        Example(
            "conv2d",
            contract_layer,
            (
                random((8, 4, 5, 3), np.uint8),
                random((3, 3, 3, 5), np.int8),
                random(5, np.int32) >> 16,
                random((8, 4, 5, 5), np.int8),
            ),
            contract_reference,
            differentiable=(),
            batched=(0, 3),
        ),
        Example(
            "gemmlowp",
            lambda a, b, backend: acl.gemmlowp(a, b, a_zero_point=9, backend=backend),
            (random((8, 12), np.uint8), random((12, 5), np.int8)),
            lambda a, b: (jnp.int32(a) - 9) @ jnp.int32(b),
            differentiable=(),
        ),
        Example(
            "activation",
            lambda x, backend: (
                acl.activation(
                    acl.QTensor(x, U8), "relu", out_quantization=U8, backend=backend
                ).values
            ),
            (random((8, 12), np.uint8),),
            lambda x: jnp.maximum(x, U8.zero_point),
            differentiable=(),
        ),
    )
