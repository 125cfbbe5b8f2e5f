"""The generated OpenCL kernels against XLA, and the plain `lax` operators that they run.

Each formula is a program to build, so one formula takes many operations: row `i` holds the `i`th.
"""

import functools
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from acl_jax.backends.opencl import devices
from acl_jax.backends.opencl.backend import OPENCL
from acl_jax.regions.plain import plain_lax
from tests.conftest import require
from tests.support import assert_close, assert_same, compiled, custom_calls, random

pytestmark = pytest.mark.usefixtures("opencl")

EXAMPLES = int(os.environ.get("ACL_JAX_TEST_EXAMPLES", 8))
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]


def both(function, *args):
    """The results on OpenCL, where all of the function has to run, and in XLA."""
    operator = plain_lax(lambda *arrays, backend: function(*arrays))
    ours = compiled(functools.partial(operator, backend="opencl"), *args)
    assert ours.as_text().count("custom-call(") == 1 and " fusion(" not in ours.as_text()
    return ours(*args), jax.jit(function)(*args)


def check_same(function, *args):
    jax.tree.map(assert_same, *both(function, *args))


def in_rows(operations):
    def rows(*args):
        row = lax.broadcasted_iota(np.int32, (len(operations), args[0].size), 0)
        result = operations[0](*args)
        for index, operation in enumerate(operations[1:], 1):
            result = jnp.where(row == index, operation(*args).astype(result.dtype), result)
        return result

    return rows


def extremes(dtype):
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, low + 1, -7, -1, 0, 1, 2, 7, 8, 15, 16, 31, 32, 33, 100, high - 1, high]
        return np.array(values).astype(dtype)
    sizes = [0, 0.25, 0.5, 1, 1.5, 2.5, 3.3, 127.5, 128, 255.5, 40000, 2**31, 2**32, 1e30, np.inf]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *np.negative(sizes), np.nan], np.float32).astype(jnp.dtype(dtype))


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(extremes(dtype), extremes(dtype))]


def unary(*functions):
    return [lambda a, b, function=function: function(a) for function in functions]


ORDER = [lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32"])
def test_integers(dtype):
    operations = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, *SHIFTS, *ORDER[:2], *ORDER[4::3]]
    operations += [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    operations += unary(lax.neg, lax.sign, jnp.abs, lax.bitwise_not, lambda a: a**3)
    check_same(in_rows(operations), *pairs(dtype))


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats_that_are_exact(dtype):
    operations = [lax.add, lax.sub, lax.mul, *ORDER, lambda a, b: lax.clamp(b, a, -b)]
    operations += unary(lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round)
    check_same(in_rows([*operations, *unary(lax.is_finite, lax.square)]), *pairs(dtype))


@pytest.mark.optimized
def test_functions():
    first = [lax.div, lax.rem, lax.pow, lax.atan2, *unary(lambda a: a**-2, lax.cbrt, lax.sqrt)]
    first += unary(lax.rsqrt, lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.logistic)
    second = unary(lax.erf, lax.erfc, lax.sin, lax.cos, lax.tan, lax.asin, lax.acos, lax.atan)
    second += unary(lax.sinh, lax.cosh, lax.tanh)
    a, b = (np.where(np.isfinite(x), np.clip(x, -7, 7), x) for x in pairs("float32"))
    for operations in first, second:
        np.testing.assert_allclose(*both(in_rows(operations), a, b), rtol=2e-5, atol=1e-7)


@pytest.mark.parametrize("source", ["float32", "int32", "uint32"])
def test_conversions(source):
    def through(dtype):
        return lambda x: lax.convert_element_type(x, jnp.dtype(dtype)).astype(np.float32)

    targets = ["bool", *INTEGERS, "float16", "bfloat16"]
    rows, x = in_rows(list(map(through, targets))), jnp.asarray(extremes(source))
    # XLA may skip a rounding inside a program, so here it gets one conversion at a time.
    assert_same(both(rows, x)[0], np.stack([through(dtype)(x) for dtype in targets]))


def test_booleans_and_selection():
    def function(a, b, which):
        logic = in_rows([jnp.logical_and, jnp.logical_or, jnp.logical_xor, lambda a, b: ~a])(a, b)
        return lax.select_n(which, *(jnp.where(logic, i, -i) for i in (1, 2, 3)))

    check_same(function, random(9, bool), random(9, bool, 1), random((4, 9), np.int32) % 3)


class Moves:
    """Rearranges an array in the ways that a seed picks."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, x):
        moves = [self.transpose, self.reshape, self.slice, self.pad, self.join, self.update]
        moves += [self.reverse, self.broadcast, self.split, self.transpose, self.reshape]
        for _ in range(8):
            x = moves[self.rng.integers(len(moves))](x if x.ndim else x[None])
            x = x.ravel()[:500] if x.size > 5000 or x.ndim > 6 else x
        return x, x.sum(self.axes(x))

    def axes(self, x):
        return tuple(np.flatnonzero(self.rng.random(x.ndim) < 0.5).tolist())

    def below(self, limits):
        return self.rng.integers(0, limits).tolist()

    def transpose(self, x):
        return x.transpose(self.rng.permutation(x.ndim))

    def reshape(self, x):
        divisor = int(self.rng.choice([n for n in range(1, 13) if x.size % n == 0]))
        return x.reshape([(divisor, -1), (-1, 1, divisor), (*x.shape[:-2], -1)][self.below(3)])

    def slice(self, x):
        if self.below(2):
            return lax.dynamic_slice(x, self.below([9] * x.ndim), [-(-n // 2) for n in x.shape])
        return lax.slice(x, self.below(x.shape), x.shape, np.add(self.below([2] * x.ndim), 1))

    def pad(self, x):
        config = [
            (self.below(3) - (n > 2), self.below(3) - (n > 2), self.below(2)) for n in x.shape
        ]
        return lax.pad(x, x.ravel()[-1], config)

    def join(self, x):
        return [jnp.concatenate, jnp.stack][self.below(2)]([x, self.reverse(x)], self.below(x.ndim))

    def update(self, x):
        return lax.dynamic_update_slice(x, self.slice(x), self.below([4] * x.ndim))

    def reverse(self, x):
        return lax.rev(x, self.axes(x))

    def broadcast(self, x):
        if self.below(2) and x.ndim < 5:
            return jnp.tile(x, np.add(self.below([2] * x.ndim), 1).tolist())
        return x[..., None] + jnp.arange(3)

    def split(self, x):
        axis = self.below(x.ndim)
        if self.below(2):
            return jnp.unstack(x, axis=axis)[-1]
        return jnp.array_split(x, min(2, x.shape[axis]), axis)[-1]


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_movement(seed):
    x = random(np.random.default_rng(seed).integers(1, 7, seed % 4 + 1), np.int32, seed)
    check_same(lambda x: Moves(seed)(x + 1), x)


@pytest.mark.parametrize("shape", [(1, 49, 70), (3, 1, 1000), (700, 150, 3), (2, 40000, 1)])
def test_sums_over_any_axes(shape):
    subsets = [axes for n in (1, 2, 3) for axes in itertools.combinations(range(3), n)]
    check_same(lambda x: [x.sum(axes) for axes in subsets], random(shape, np.int32))


@pytest.mark.optimized
def test_other_reductions():
    x = np.round(random((5, 300)))
    x[1, [7, 200]], x[2] = np.nan, -np.inf
    check_same(lambda x: [x.max(1), x.argmax(1), (x > -3).all(1), (x > 2).any(1)], x)
    many = np.full(1 << 20, 0.1, np.float32)  # one running sum would be 1% out
    np.testing.assert_allclose(both(jnp.sum, many)[0], many.sum(dtype=np.float64), 1e-5)


def test_products():
    a, b = random((2, 3, 4, 5)), random((5, 2, 6, 3), seed=1)
    assert_close(*both(functools.partial(jnp.einsum, "bkml,lbnk->bmn"), a, b))


def test_large_arrays_move_in_vectors_only_where_they_are_aligned():
    def function(x, y):
        return [x[:, 4:] + x[:, 1:-3] * y[:, None] + x[::-1, 4:], x[:, 1:] - 1]

    check_same(function, random((130, 260), np.uint8), random(130, np.uint8, 1))


def test_a_formula_too_long_for_one_kernel():
    check_same(lambda x: sum(x[i : i + 5] for i in range(40)), random(50, np.int32))


@pytest.mark.parametrize("limit", [1, 48])
def test_reductions_in_small_work_groups(limit, monkeypatch):
    monkeypatch.setattr(OPENCL, "largest_group", lambda device, launch: limit)
    check_same(lambda x: [x.sum(0), x.sum(1)], random((300, 200), np.int32))


X = 4 * random((2, 3, 5, 4))
BYTES = acl.QuantizationInfo(0.031, 3, np.int8)
STORED = acl.QTensor(np.arange(-128, 128, dtype=np.int8), BYTES)
TIES = np.concatenate([np.arange(-300, 300, dtype=np.float32) * 0.0155, extremes("float32")])
SUMS = np.stack([random(200, np.int32, seed) >> seed * 7 for seed in range(4)], -1)
BOXES = np.abs(X[0, 0]).cumsum(-1)


@pytest.mark.parametrize(
    "call",
    [
        functools.partial(acl.quantize, TIES, BYTES),
        functools.partial(acl.quantize, STORED, acl.QuantizationInfo(0.062, 100, np.uint8)),
        functools.partial(acl.dequantize, STORED),
        functools.partial(acl.add, STORED, STORED, out_quantization=BYTES),
        functools.partial(
            acl.requantize, SUMS, [2**30, 2**31 - 1, 12345, -(2**31)], [24, 0, -2, 3]
        ),
        functools.partial(acl.requantize, SUMS, 3, 9, zero_point=5, stage="integer"),
    ],
    ids=lambda call: call.func.__name__,
)
def test_quantized_operators_give_the_same_bits(call):
    jax.tree.map(assert_same, call(backend="opencl"), call(backend="xla"))


@pytest.mark.parametrize(
    "call",
    [
        functools.partial(acl.activation, activation="gelu"),
        functools.partial(acl.softmax, axis=1, beta=2),
        functools.partial(acl.batch_norm, mean=X[0, 0, 0], var=BOXES[0], activation="relu"),
        lambda x, backend: acl.box_transform(BOXES, x[0, 1] / 9, (20, 30), backend=backend),
        lambda x, backend: acl.all_anchors(x[0, 0], (2, 3), 0.25, backend=backend),
    ],
    ids=["activation", "softmax", "batch_norm", "box_transform", "all_anchors"],
)
def test_float_operators_are_one_call(call):
    assert custom_calls(functools.partial(call, backend="opencl"), X) == ["acl_opencl"]
    assert_close(call(X, backend="opencl"), call(X, backend="xla"))


def test_only_the_keyword_takes_a_plain_operator_from_xla():
    assert not custom_calls(functools.partial(acl.add, backend="cpu"), X, X)
    with acl.use_backend("opencl"):
        assert not custom_calls(acl.add, X, X)
    with pytest.raises(
        acl.BackendError, match="gles back end cannot run softmax: it has no kernel"
    ):
        acl.softmax(X, backend=require("gles"))


def test_eager_calls_are_told_apart_by_their_numbers():
    for slope in 2, 3, 2:
        linear = acl.Activation("linear", slope)
        assert_same(acl.activation(X, linear, backend="opencl"), slope * X)


def test_a_plain_operator_has_derivatives_and_batches():
    def slopes(backend):
        return jax.vmap(jax.grad(lambda x: acl.activation(x, "square", backend=backend).sum()))(X)

    assert_same(slopes("opencl"), slopes("xla"))


def test_empty_arrays_work_and_float64_needs_a_device_that_has_it(x64, monkeypatch):
    assert_same(acl.quantize(X, BYTES, backend="opencl").values, acl.quantize(X, BYTES).values)
    assert acl.add(X[:0], X[:0], backend="opencl").shape == (0, 3, 5, 4)
    monkeypatch.setattr(devices.session("0"), "has_doubles", False)
    with pytest.raises(acl.BackendError, match="cannot run add: the device has no float64"):
        acl.add(np.ones(2), np.ones(2), backend="opencl")
