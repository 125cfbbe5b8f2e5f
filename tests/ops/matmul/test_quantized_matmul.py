"""`matmul` of `QTensor`s sums exactly."""

import jax
import numpy as np
import pytest

import acl_jax as acl

rng = np.random.default_rng(0)


def tensor(shape, dtype=np.int8, zero=0, scale=1.0, **options):
    values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)
    return acl.QTensor(values, acl.QuantizationInfo(scale, zero, dtype, **options))


@pytest.mark.parametrize(
    ("a", "b"),
    [((5, 37), (37, 9)), ((37,), (2, 37, 3)), ((2, 5, 8), (8,)), ((2, 1, 3, 20), (3, 20, 17))],
)
def test_sums_are_exact(family, a, b):
    a, b = tensor(a, np.uint8, 131), tensor(b, zero=-3)
    found = jax.jit(lambda a, b: acl.matmul(a, b, backend=family))(a, b)
    np.testing.assert_array_equal(found, (np.int64(a.values) - 131) @ (np.int64(b.values) + 3))


def test_scales_for_columns_a_bias_and_a_quantized_result():
    scales, bias = np.float32([0.01, 0.02, 0.04]), np.int32([500, -900, 0])
    a, b = tensor((2, 4, 6), scale=0.1), tensor((2, 6, 3), scale=scales, axis=2)
    steps = acl.QuantizationInfo(0.5, 0, np.uint8)
    found = acl.matmul(a, b, bias=bias, activation="relu", out_quantization=steps)
    real = (np.int64(a.values) @ np.int64(b.values) + bias) * 0.1 * scales
    np.testing.assert_allclose(found.values, np.clip(real / 0.5, 0, 255), atol=1)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (tensor((2, 3)), np.ones((3, 2), "f"), "both be QTensors"),
        (tensor((2, 3)), tensor((4, 2)), "3 columns, but b has 4 rows"),
        (tensor((2, 3)), tensor((3, 3), scale=np.ones(3), axis=0), "one for each column"),
        (tensor((2, 3), scale=np.ones(2), axis=0), tensor((3, 3)), "a must have one scale"),
        (np.ones((2, 3), "f"), np.ones((3, 2), "f"), "out_quantization"),
    ],
)
def test_refusals(a, b, message):
    with pytest.raises(acl.ValidationError, match=message):
        acl.matmul(a, b, out_quantization=acl.QuantizationInfo(1.0))
