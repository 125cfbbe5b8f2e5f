"""Programs on the OpenCL device give what JAX's CPU device gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from acl_jax.backends.gpu.glue import interpreter
from acl_jax.backends.opencl import devices

rng = np.random.default_rng(0)
X = rng.standard_normal((5, 6, 7), np.float32)
WILD = np.array([3, -1, 0, 99, 3, -99, 4, 2**31 - 1, -(2**31)], np.int32)
ODD = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1.5, -1.5, 1.5, 3e38], np.float32)
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


@pytest.fixture(params=["interpreted", "generated"])
def both_ways(request, monkeypatch):
    if request.param == "generated":
        monkeypatch.setattr(interpreter, "_WORK_ON_CPU", 0)
        monkeypatch.setattr(interpreter, "_WORK_ON_GPU", 0)
    jax.clear_caches()


@pytest.mark.optimized
def test_float_arithmetic(agrees, both_ways):
    names = [
        "exp",
        "tanh",
        "sin",
        "logistic",
        "erf",
        "erfc",
        "floor",
        "sign",
        "asinh",
        "square",
        "neg",
        "round",
        "is_finite",
    ]
    agrees(lambda x: [getattr(lax, name)(x) for name in names], np.append(X[0, 0], ODD[:-1]))
    agrees(lambda x, y: [x / y, jnp.maximum(x, y), x < y, x % 2, x**3], ODD, ODD[::-1])


@pytest.mark.optimized
def test_float64(agrees, device):
    def function(x, odd):
        narrowed = x.astype(np.float32).astype(x.dtype) - x
        casts = [(odd * 1e3).astype(dtype) for dtype in ("int8", "uint32", "int64", "uint64")]
        return narrowed * 1e8, jnp.exp(x @ x.T) ** 0.3, x.cumsum(1).max(0), jnp.sort(odd), casts

    if not devices.session(str(device.id)).has_doubles:
        pytest.skip("the device has no float64")
    with jax.enable_x64():
        agrees(function, X[0] / np.float64(3), ODD.astype(float), tolerance=1e-12)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic(agrees, dtype):
    info = np.iinfo(dtype)
    edges = np.array([0, 1, 7, info.bits, info.min, info.max, info.max // 3, -1 & info.max], dtype)
    names = [
        "add",
        "mul",
        "div",
        "rem",
        "max",
        "shift_left",
        "shift_right_logical",
        "shift_right_arithmetic",
    ]

    def function(x, y):
        unary = lax.clz(x), lax.population_count(x), -x, abs(x), x.astype(np.float32)
        return jnp.stack([getattr(lax, name)(x[:, None], y[None]) for name in names]), unary

    with jax.enable_x64():
        agrees(function, edges, np.append(edges, ~edges[:1]))
        agrees(lambda x: x.astype(dtype), ODD)


@pytest.mark.parametrize("dtype", ["uint32", "int32", "uint8", "uint16"])
def test_bit_casts(agrees, dtype):
    def function(x):
        bits = lax.bitcast_convert_type(x * 2, dtype)
        return bits, lax.bitcast_convert_type(bits ^ 1, np.float32)

    agrees(function, X, tolerance=0)


@pytest.mark.parametrize("mode", ["clip", pytest.param("fill", marks=pytest.mark.optimized)])
def test_gathers_stay_inside(agrees, both_ways, mode):
    def function(x, i):
        along = jnp.take_along_axis(x, i[None, None] + np.arange(5)[:, None, None], 2, mode=mode)
        return x.at[i].get(mode=mode), x.at[:, i, i].get(mode=mode), along

    agrees(function, X, WILD)


@pytest.mark.parametrize("name", ["set", "add", "subtract", "multiply", "min", "max"])
@pytest.mark.parametrize("mode", ["clip", "drop"])
def test_scatters_stay_inside(agrees, name, mode):
    new = rng.standard_normal((5, len(WILD), 7), np.float32)
    agrees(lambda x, i, new: getattr(x.at[:, i], name)(new, mode=mode), X, WILD, new)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["float32", "int32", "int16"])
def test_many_updates_of_few_places(agrees, like_a_gpu, dtype):
    places = rng.integers(-2, 12, 3000).astype(np.int32)
    agrees(lambda i: jnp.zeros(10, dtype).at[i].add(1), places)


@pytest.mark.parametrize("start", [-100, -1, 2, 100])
def test_slices_at_traced_positions(agrees, start):
    def function(x, i):
        part = lax.dynamic_slice(x, (i, 1, i + 1), (2, 3, 4))
        return part, lax.dynamic_update_slice(x, part * 2, (1, i, i)), x

    agrees(function, X, start)


def test_an_update_may_read_what_it_overwrites(agrees):
    def function(x, i):
        return lax.fori_loop(0, 3, lambda _, x: lax.dynamic_update_slice(x, x[:4] + 1, (i,)), x)

    agrees(function, X[0, 0], 2)


@pytest.mark.parametrize("length", [1, 8, 9, pytest.param(700, marks=pytest.mark.optimized)])
def test_sorting(agrees, length):
    x = rng.choice(np.append(ODD, X[0]), (length, 3))
    groups = rng.integers(-2, 2, x.shape).astype(np.int32)
    agrees(lambda x, g: (jnp.argsort(x, 0), lax.sort((g, x), 0, num_keys=2)), x, groups)
    agrees(lambda x: lax.top_k(x.T, min(length, 5)), x)


@pytest.mark.parametrize("reverse", [False, True])
def test_cumulative_operations(agrees, reverse):
    functions = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp
    agrees(lambda x: [f(x, 1, reverse) for f in functions], X.reshape(3, 35, 2))


def test_windows(agrees):
    geometry = (2, 1, 3), (1, 2, 2), ((1, 0), (0, 1), (-1, 2)), (1, 2, 1), (2, 1, 1)
    cases = (0.0, lax.add), (-np.inf, lax.max), (1.0, lax.mul)
    agrees(lambda x: [lax.reduce_window(x, *case, *geometry) for case in cases], X)


def test_reductions_with_several_results(agrees):
    def function(x):
        def best(a, b):
            return jax.tree.map(functools.partial(jnp.where, a[0] >= b[0]), a, b)

        places = lax.broadcasted_iota(np.int32, x.shape, 2)
        return lax.reduce((x, places), (-np.inf, 0), best, (0, 2)), x.argmin(1), (x > 0).all(0)

    agrees(function, X)


def test_random_bits_are_the_same(agrees, both_ways):
    def function(seed):
        first, second = jax.random.split(jax.random.fold_in(jax.random.key(seed), 3))
        return jax.random.bits(first, (3, 50)), jax.random.permutation(second, 20)

    agrees(function, 7)
    agrees(lambda seed: jax.random.uniform(jax.random.key(seed), (99,)), 1, tolerance=0)


def test_loops_and_branches(agrees):
    def function(x, n):
        grown = lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[2], s[1] * 2), (0, x, -x))
        rows = lax.scan(lambda total, row: (total + row, total.sum()), x[0], x, reverse=True)
        return grown, rows, lax.switch(n - 2, [jnp.sin, lambda x: x, jnp.zeros_like], x)

    for n in 0, 3, 9:
        agrees(function, X, n)
    agrees(jax.grad(lambda x: lax.scan(lambda h, r: (jnp.tanh(h * r), h), x[0], x)[1].sum()), X)


def test_empty_arrays(agrees):
    def function(x, none):
        joined = jnp.concatenate([none, x])
        return none + 1, none.sum(0), joined, jnp.sort(none, 0), none.T @ none, jnp.pad(none, 1)

    agrees(function, X[0], X[0, :0])


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize("length", [1, 10, 300])
def test_constants(agrees, dtype, length):
    values = np.resize(ODD[:-1] if dtype[0] != "i" else WILD, length).astype(jnp.dtype(dtype))
    agrees(lambda: (jnp.asarray(values), jnp.full(3, values[-1])), on_host=dtype == "complex64")


def test_reduced_precision(agrees):
    agrees(lambda x: lax.reduce_precision(x, 5, 7), np.append(X * 1e-4, ODD), tolerance=0)


def test_our_operators(agrees):
    def layers(x, w):
        y = acl.conv2d(x, w, padding="SAME", activation="relu")
        return acl.softmax(acl.pool2d(y, "max", 2)).std()

    image, weights = X[None], rng.standard_normal((3, 3, 7, 4), np.float32)
    agrees(jax.value_and_grad(layers, (0, 1)), image, weights)
    agrees(jax.vmap(layers, (None, 0)), image, np.stack([weights, -weights]))
    agrees(acl.accelerate(lambda x: layers(x, weights), backend="opencl"), image)
    agrees(lambda x: acl.pad(x, 1, backend="opencl"), X)


def _random_step(rng, x):
    """A function that keeps the dtype and the rank."""
    axis, number = int(rng.integers(x.ndim)), int(rng.integers(1, 4))
    places, order = rng.integers(-9, 9, x.shape[axis] + 1), rng.permutation(x.ndim)
    at = (*[slice(None)] * axis, places)
    steps = [
        lambda x: jnp.tanh(x) * number,
        lambda x: x - x.mean(axis, keepdims=True),
        lambda x: jnp.maximum(x, jnp.flip(x, axis)),
        lambda x: x.transpose(order),
        lambda x: x.reshape(x.shape[::-1]),
        lambda x: jnp.roll(x, number, axis) + x,
        lambda x: jnp.cumsum(x, axis),
        lambda x: jnp.sort(x, axis),
        lambda x: x.at[at].get(mode="fill", fill_value=1),
        lambda x: x.at[at].add(x.at[at].get(mode="clip")),
        lambda x: jax.nn.softmax(x, axis),
        lambda x: x @ jnp.swapaxes(x, -1, -2) / x.shape[-1],
        lambda x: lax.fori_loop(0, number, lambda i, y: y.at[i].set(y[i - 1] / 2), x),
        lambda x: lax.cond(x.ravel()[0] > 0.123, jnp.cos, jnp.negative, x),
        lambda x: x * jax.random.bernoulli(jax.random.key(number), 0.8, x.shape),
    ]
    return steps[rng.integers(len(steps))](x)


@pytest.mark.parametrize(
    "seed",
    [
        *(pytest.param(n, marks=pytest.mark.optimized) for n in range(3)),
        *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 16)),
    ],
)
def test_random_programs(agrees, seed):
    def program(x):
        rng = np.random.default_rng(seed)
        return functools.reduce(lambda x, _: _random_step(rng, x), range(5), x)

    own = np.random.default_rng(seed)
    x = own.standard_normal(own.integers(1, 9, own.integers(2, 5)), np.float32)
    agrees(
        lambda x: (program(x), jax.grad(lambda x: jnp.sin(program(x)).sum())(x)), x, tolerance=1e-4
    )
