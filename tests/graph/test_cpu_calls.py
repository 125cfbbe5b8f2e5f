"""Consecutive CPU layers run as one call, under every transformation that keeps them together."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import acl_jax as acl
from tests.conftest import four_devices
from tests.support import assert_close, random
from tests.support.executables import custom_calls
from tests.support.graphs import block, cases, conv, with_gradient

X = random((4, 8, 6, 4))


def pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def model(x):
    y = block(x)
    return pool(jax.nn.relu(conv(block(y)) + y))


ONE_CALL = {
    "a residual and a pool": model,
    "a result that is also read": lambda x: (y := block(x), block(y)),
    "a concatenation": lambda x: pool(jnp.concatenate([block(x), conv(block(x))], -1)),
    "a reshape": lambda x: block(x).reshape(4, -1) @ random((192, 5)),
}


@cases("function", ONE_CALL)
def test_layers_that_nothing_interrupts_are_one_call(function, isa):
    fast = acl.accelerate(function, backend=isa)
    assert custom_calls(fast, X) == ["acl_cpu_layers"]
    assert_close(jax.jit(fast)(X), function(X))


def test_work_for_xla_ends_a_call():
    def function(x):
        return model(jnp.sin(model(x)))

    assert custom_calls(acl.accelerate(function), X) == ["acl_cpu_layers"] * 2
    assert_close(jax.jit(acl.accelerate(function))(X), function(X), 1e-4)


def test_vmap_and_gradients():
    fast, stack = acl.accelerate(model), np.stack([X, -X])
    assert custom_calls(jax.vmap(fast), stack) == ["acl_cpu_layers"]
    got, want = (jax.jit(jax.vmap(with_gradient(f)))(stack) for f in (fast, model))
    assert_close(got, want, 1e-4)


def test_int8_layers_are_one_call():
    fast = acl.accelerate(model, calibration=acl.calibrate(model, [X], progress=False))
    assert custom_calls(fast, X) == ["acl_cpu_layers"]
    assert_close(jax.jit(fast)(X), model(X), 0.05)


def test_a_sharded_batch():
    mesh = four_devices("cpu", axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("batch")))
    got = jax.jit(acl.accelerate(model))(x)
    assert got.sharding.is_equivalent_to(x.sharding, 4)
    assert_close(got, model(X))


def test_more_callers_than_threads():
    x, fast = random((2, 64, 64, 4)), jax.jit(acl.accelerate(model))
    want = np.asarray(fast(x))
    with concurrent.futures.ThreadPoolExecutor(8) as callers:
        for got in callers.map(lambda _: np.asarray(fast(x)), range(64)):
            np.testing.assert_array_equal(got, want)
