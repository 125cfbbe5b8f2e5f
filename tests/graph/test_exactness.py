"""`accelerate` keeps Winograd from a result that is used exactly, and only from that."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import acl_jax as acl
from acl_jax.graph.layers import Convolution
from acl_jax.graph.pipeline import fuse_layers
from acl_jax.graph.reading import read
from tests.support import assert_close, random
from tests.support.graphs import cases, conv

X, W = random((1, 24, 24, 16)), random((3, 3, 16, 16), seed=1) / 10


def exactness(function):
    """For each convolution of `function(x, w)`, whether it is kept from Winograd."""
    graph = fuse_layers(read(jax.make_jaxpr(function)(X, W)))
    return [node.op.is_exact for node in graph.walk() if isinstance(node.op, Convolution)]


MAGNIFIED = {
    "comparison": lambda y: y > 0,
    "mask beside a relu": lambda y: jax.nn.relu(y) + (y > 0),
    "selection of others": lambda y: jnp.where(y == 0, X, 2 * X),
    "root": lambda y: jnp.sqrt(y + 1e-8),
    "logarithm of a slice": lambda y: jnp.log(y.transpose(0, 3, 1, 2)[:, :3] * X[0, 0, 0, 0]),
    "divisor": lambda y: X / y,
    "guarded divisor": lambda y: X / jnp.where(y > 0, y, 1),
    "reciprocal": lambda y: y**-2,
    "integer": lambda y: y.astype(jnp.int32),
    "rounding": lambda y: jnp.round(jnp.pad(y, 1, "edge")),
    "peaks": lambda y: y == lax.reduce_window(y, -jnp.inf, lax.max, (1, 3, 3, 1), (1,) * 4, "SAME"),
    "in a branch": lambda y: lax.cond(X[0, 0, 0, 0] > 0, jnp.sqrt, jnp.negative, y),
    "in a checkpoint": jax.checkpoint(jnp.log),
    "scanned": lambda y: lax.map(jnp.log, y),
}
HIDDEN = {
    "nothing": lambda y: y,
    "numerator": lambda y: y / X,
    "relu": lambda y: jnp.sqrt(jax.nn.relu(y)),
    "unfused activations": lambda y: (jax.nn.leaky_relu(y), jax.nn.elu(y), jax.nn.softplus(y)),
    "normalization": lambda y: (y - y.mean()) / y.std(),
    "log softmax": jax.nn.log_softmax,
    "relu's derivative": lambda y: jax.value_and_grad(lambda y: jax.nn.relu6(y).sum())(y),
    "maximum's derivative": lambda y: jax.value_and_grad(lambda y: jnp.maximum(y, 0).sum())(y),
}


@cases("use", MAGNIFIED)
def test_a_use_that_magnifies_errors(use):
    assert exactness(lambda x, w: use(conv(x, w))) == [True]


@cases("use", HIDDEN)
def test_a_use_that_does_not(use):
    assert exactness(lambda x, w: use(conv(x, w))) == [False]


def test_only_the_last_layer_and_its_residual_are_exact():
    assert exactness(lambda x, w: conv(conv(x, w), w) > 0) == [False, True]
    assert exactness(lambda x, w: conv(x, w) + conv(-x, w) > 0) == [True, True]


def test_a_use_outside_the_body_or_in_the_next_step():
    assert exactness(lambda x, w: jax.checkpoint(conv)(x, w) > 0) == [True]
    assert exactness(lambda x, w: lax.fori_loop(0, 2, lambda _, x: conv(1 / x, w), x)) == [True]
    assert exactness(lambda x, w: lax.fori_loop(0, 2, lambda _, x: conv(x, w), x)) == [False]

    def until_small(x, w):
        return lax.while_loop(lambda x: x[0, 0, 0, 0] > 0, lambda x: conv(x, w), x)

    assert exactness(until_small) == [True]


def test_the_highest_precision():
    assert exactness(lambda x, w: conv(x, w, precision="highest")) == [True]
    with jax.default_matmul_precision("highest"):
        assert exactness(conv) == [True]


def test_sums_of_whole_numbers_stay_whole(backend):
    x, w = np.round(3 * X), np.round(30 * W)

    def model(x, traced):
        return conv(x, w), conv(x, traced).astype(jnp.int32), conv(x, traced, precision="highest")

    got = jax.jit(acl.accelerate(model, backend=backend))(x, w)
    for ours, plain in zip(got, jax.jit(model)(x, w), strict=True):
        np.testing.assert_array_equal(ours, plain)


def test_a_black_background_gives_no_gradient_through_a_relu():
    x = np.zeros_like(X)
    x[:, 5:19, 9:12] = X[:, 5:19, 9:12]

    def model(bias):
        return jax.nn.relu(conv(x * (1 + bias), W) + bias).sum()

    got, want = (jax.jit(jax.grad(f))(jnp.zeros(16)) for f in (acl.accelerate(model), model))
    assert_close(got, want, 1e-4)
