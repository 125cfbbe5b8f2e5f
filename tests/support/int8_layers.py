"""Random 8-bit layers, checked bit for bit against `int8_reference`."""

import jax
import numpy as np

import acl_jax as acl
from acl_jax.ops.quantized.convolution import convolve_quantized
from tests.support import assert_same, int8_reference, random

BYTES = [np.int8, np.uint8]


def tensor(rng, shape, scale, dtype=None):
    dtype = dtype or BYTES[rng.integers(2)]
    zero_point = int(random((), dtype, rng.integers(2**31)))
    values = random(shape, dtype, rng.integers(2**31))
    return acl.QTensor(values, acl.QuantizationInfo(scale, zero_point, dtype))


def weights(rng, shape):
    """Any zero points, or the symmetric 8 or 7 bits that have faster kernels."""
    kind, scales = rng.integers(4), rng.uniform(0.5, 1, shape[-1]) / 64
    if kind == 0:
        return tensor(rng, shape, 1 / 64)
    dtype = BYTES[rng.integers(2)] if kind == 1 else np.int8
    zero_points = random(shape[-1], dtype) if kind == 1 else 0
    values = random(shape, dtype, rng.integers(2**31)) >> int(kind == 3)
    return acl.QTensor(values, acl.QuantizationInfo(scales, zero_points, dtype, -1))


def check_layer(engine, seed, x_shape, w_shape, geometry, traced=None):
    """Draws the values, the encodings and the output stage."""
    rng = np.random.default_rng(seed)
    x, w = tensor(rng, x_shape, 1 / 32), weights(rng, w_shape)
    bias = rng.integers(-9999, 9999, w_shape[-1], np.int32) if rng.random() < 0.8 else None
    plain = int8_reference.layer(x, w, bias, None, geometry)
    step = float(np.abs(plain).max() + 1) / 200
    residual = tensor(rng, plain.shape, step / 3) if rng.random() < 0.3 else None
    result = tensor(rng, (), step).quantization if rng.random() < 0.8 else None
    bounds = [None, (0, np.inf), (-20.5 * step, 70.3 * step)][rng.integers(3)]
    single_rounding = rng.random() < 0.5

    def run(x, residual, w=w, bias=bias):
        return convolve_quantized(
            x,
            w,
            bias,
            residual,
            geometry=geometry,
            activation=bounds and acl.Activation("lu_bounded_relu", bounds[1], bounds[0]),
            out_quantization=result,
            single_rounding=single_rounding,
            backend=engine,
        )

    traced = rng.random() < 0.4 if traced is None else traced
    got = jax.jit(run)(x, residual, *(w, bias) * traced)
    want = int8_reference.layer(x, w, bias, residual, geometry, result, bounds, single_rounding)
    assert_same(got.values if result else got, want)
