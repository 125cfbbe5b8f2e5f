"""In training on the CPU, a smooth activation and its derivative each run as one kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acl_jax as acl
from acl_jax.ops.norm.smooth_activation import activate
from tests.support import assert_close, random
from tests.support.graphs import X, conv, with_gradient

SMOOTH = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "logistic": lambda y: 1 / (1 + jnp.exp(-y)),
    "swish": lambda y: y * jax.nn.sigmoid(1.702 * y),
}


@jax.custom_jvp
def straight_through(y):
    return jax.nn.silu(y)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))

OTHERS = {
    "custom derivative": straight_through,
    "frozen gate": lambda y: y * lax.stop_gradient(jax.nn.sigmoid(y)),
    "kinks": jax.nn.hard_swish,
}


@pytest.mark.parametrize("name", [*SMOOTH, *OTHERS])
def test_the_derivative_is_the_models(name):
    def model(x):
        return (SMOOTH | OTHERS)[name](conv(x))

    step = jax.jit(with_gradient(acl.accelerate(model, backend="cpu")))
    assert ("times_slope" in str(step.trace(X).jaxpr)) == (name in SMOOTH)
    assert_close(step(X), with_gradient(model)(X))


@pytest.mark.parametrize("name", SMOOTH)
def test_slopes_keep_their_digits_in_the_tails(name):
    activation = acl.Activation(name)
    x = np.linspace(-9, 9, 3 * 67, dtype=np.float32).reshape(1, 3, 67)
    x[0, 0, :3] = np.nan, 1e4, -1e4
    got = jax.jit(jax.grad(lambda x: activate(x, activation, "cpu").sum()))(x)
    with jax.enable_x64():
        want = jax.grad(lambda x: activation(x).sum())(x.astype(np.float64))
    np.testing.assert_allclose(got, want, rtol=3e-5, atol=2e-7)


def test_second_derivatives_and_vmap():
    def model(x):
        return jax.nn.gelu(conv(x)).sum()

    def curvatures(function):
        forward = functools.partial(jax.jvp, jax.grad(function), (X,))
        backward = jax.grad(lambda x: (jax.grad(function)(x) ** 2).sum())
        return jax.vmap(lambda change: forward((change,))[1])(random((3, *X.shape))), backward(X)

    assert_close(jax.jit(lambda: curvatures(acl.accelerate(model)))(), curvatures(model), 1e-4)
