"""`matmul` against NumPy in float64, and against `jnp.matmul`'s derivatives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acl_jax as acl
from acl_jax.backends.cpu.matmul import matmul as cpu_planner
from acl_jax.ops.matmul.matmul import multiply
from acl_jax.tensor.factors import Factors
from tests.support import assert_close, random, run_on_each
from tests.support.contract import Contract, Example

# Below, at and above the edges of vectors, register tiles and strips.
SIZES = st.sampled_from([1, 2, 5, 7, 12, 13, 16, 33, 64, 65, 130])
ORDERS = list(itertools.product([False, True], repeat=2))


def exact(a, b):
    return np.float64(a) @ np.float64(b)


def stored(a, b, order):
    return [x.swapaxes(-1, -2) if flips else x for x, flips in zip((a, b), order, strict=True)]


@given(
    rows=SIZES,
    depth=SIZES,
    columns=SIZES,
    batches=st.sampled_from([((), ()), ((3,), ()), ((), (2,)), ((2, 1), (1, 3)), ((2,), (2,))]),
    bias_rank=st.sampled_from([None, 0, 1, 2]),
    is_known=st.booleans(),
)
def test_equals_numpy(everywhere, rows, depth, columns, batches, bias_rank, is_known):
    a, b = random((*batches[0], rows, depth)), random((*batches[1], depth, columns), seed=1)
    bias = None if bias_rank is None else random((rows, columns)[2 - bias_rank :], seed=2)
    want = exact(a, b) if bias is None else np.maximum(exact(a, b) + bias, 0)

    def ours(a, given_b, backend):
        options = {} if bias is None else {"bias": bias, "activation": "relu"}
        return acl.matmul(a, b if is_known else given_b, **options, backend=backend)

    for got in everywhere(ours, a, b):
        np.testing.assert_allclose(got, want, atol=1e-5 * depth)


@pytest.mark.parametrize(
    "shapes",
    [[(40,), (40,)], [(40,), (40, 9)], [(9, 40), (40,)], [(2, 9, 40), (40,)], [(40,), (2, 40, 9)]],
)
def test_vectors(everywhere, shapes):
    a, b = random(shapes[0]), random(shapes[1], seed=1)
    for got in everywhere(acl.matmul, a, b):
        assert_close(got, np.float32(exact(a, b)))


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("sizes", [(70, 1100, 150), (3, 2100, 1030), (500, 70, 3), (20, 4000, 20)])
def test_large_operands_in_every_order(isas, monkeypatch, sizes, threads):
    monkeypatch.setattr(cpu_planner, "threads", lambda: threads)
    jax.clear_caches()
    rows, depth, columns = sizes
    a, b = random((1, rows, depth)), random((1, depth, columns), seed=1)
    residual = random((1, rows, columns), seed=2)

    def in_each_order(a, b, backend):
        return [
            multiply(
                *stored(a, b, order),
                None,
                residual,
                factors=Factors("batched", *order),
                activation=acl.Activation("relu"),
                backend=backend,
            )
            for order in ORDERS
        ]

    want = np.float32(np.maximum(exact(a, b) + residual, 0))
    for got in run_on_each(isas, in_each_order, a, b):
        assert_close(got, [want] * len(ORDERS))


@pytest.mark.parametrize(
    "shapes", [[(2, 1, 7, 20), (3, 20, 9)], [(3, 7, 20), (20, 9)], [(7, 20), (20,)]]
)
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_gradients(everywhere, shapes, activation):
    a, b = random(shapes[0]), random(shapes[1], seed=1)
    bias = random(exact(a, b).shape[-1:], seed=2)
    written = (
        jax.nn.relu if activation == "relu" else functools.partial(jax.nn.gelu, approximate=False)
    )

    def ours(*args, backend):
        def loss(a, b, bias):
            return jnp.sin(
                acl.matmul(a, b, bias=bias, activation=activation, backend=backend)
            ).sum()

        return jax.grad(loss, (0, 1, 2))(*args)

    want = jax.grad(lambda a, b, bias: jnp.sin(written(a @ b + bias)).sum(), (0, 1, 2))(a, b, bias)
    for got in everywhere(ours, a, b, bias):
        assert_close(got, want, 1e-4)


def test_what_is_not_finite_stays_in_its_row_and_column(everywhere):
    a, b = random((37, 131)), random((131, 35), seed=1)
    a[5, 0], b[0, 7], b[-1, -1] = np.nan, np.inf, np.nan
    for rows in a, a[4:7]:
        for got in everywhere(acl.matmul, rows, b):
            with np.errstate(invalid="ignore"):
                np.testing.assert_allclose(got, rows @ b, atol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_floats_are_summed_in_float32(everywhere, dtype):
    for got in everywhere(acl.matmul, np.ones((2, 3, 4096), dtype), np.ones((2, 4096, 5), dtype)):
        assert got.dtype == dtype
        np.testing.assert_array_equal(np.float32(got), np.full((2, 3, 5), 4096))


@pytest.mark.parametrize("sizes", [(0, 3, 4), (3, 0, 4), (3, 2, 0)])
def test_empty_arrays(family, sizes):
    a, b, bias = jnp.ones(sizes[:2]), jnp.ones(sizes[1:]), jnp.ones(sizes[2])
    np.testing.assert_array_equal(acl.matmul(a, b, bias=bias, backend=family), a @ b + bias)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.float32(1)}, "at least one axis"),
        ({"a": random((2, 5, 7))}, "a has 7 columns, but b has 8 rows"),
        ({"a": random((3, 5, 8))}, "batch axes of a and b do not broadcast"),
        ({"b": np.ones((2, 8, 6), int)}, "b must hold floats"),
        ({"bias": random((5,))}, "bias must broadcast to"),
        ({"activation": "rel"}, "activation"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(change, message):
    operands = {"a": random((2, 5, 8)), "b": random((2, 8, 6))}
    with pytest.raises(acl.ValidationError, match=f"^matmul: .*{message}"):
        jax.eval_shape(lambda: acl.matmul(**operands | change))


class TestContract(Contract):
    examples = (
        Example(
            "batched",
            lambda a, b, bias, backend: acl.matmul(
                a, b, bias=bias, activation="relu", backend=backend
            ),
            (random((8, 12, 6)) / 2, random((8, 6, 5), seed=1), random((5,), seed=2)),
            lambda a, b, bias: jax.nn.relu(a @ b + bias),
            differentiable=(0, 1, 2),
            batched=(0, 1),
        ),
        Example(
            "one matrix",
            acl.matmul,
            (random((8, 12, 6)) / 2, random((6, 5), seed=1)),
            jnp.matmul,
            differentiable=(0, 1),
        ),
    )
