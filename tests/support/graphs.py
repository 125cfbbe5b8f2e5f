"""Small functions to accelerate, and a check that `accelerate` keeps their results."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import acl_jax as acl
from tests.support import assert_close, random

X = random((2, 6, 4, 4))  # the channels equal the width
W = random((3, 3, 4, 4), seed=1) / 3
A, B = random((4,), seed=2), random((4,), seed=3)
NHWC = "NHWC", "HWIO", "NHWC"


def conv(x, w=W, stride=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x, w, stride, padding, dimension_numbers=NHWC, **options)


def batch_norm(y, scale, axes=(0, 1, 2)):
    return (y - y.mean(axes)) * (lax.rsqrt(y.var(axes) + 1e-3) * scale) + B


def logsumexp(x, axis):
    """As `jax.nn` spells it before 0.12, which gives it a derivative of its own."""
    largest = x.max(axis, keepdims=True)
    shift = lax.stop_gradient(jnp.where(jnp.isfinite(largest), largest, 0))
    return jnp.log(jnp.abs(jnp.exp(x - shift).sum(axis, keepdims=True))) + shift


def block(x, w=W):
    return jax.nn.relu(conv(x, w) * A + B)


@jax.custom_jvp
def tripled_slope(x):
    return block(x)


tripled_slope.defjvp(lambda primals, tangents: (block(*primals), 3 * tangents[0]))


@jax.custom_vjp
def reversed_slope(x):
    return block(x)


reversed_slope.defvjp(lambda x: (block(x), None), lambda _, g: (-g,))


def while_loop(x):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, block(s[1])), (0, x))[1]


def with_gradient(function):
    def run(*args):
        outputs, pull_back = jax.vjp(function, *args)
        return outputs, pull_back(jax.tree.map(jnp.cos, outputs))

    return run


def check(function, *args, gradient=True):
    """Compares with the plain function. Returns what each layer computes, and what is left."""
    args, wrap = args or (X,), with_gradient if gradient else lambda f: f
    fast = acl.accelerate(function)
    got, want = jax.jit(lambda *a: [(f(*a), wrap(f)(*a)) for f in (fast, function)])(*args)
    assert_close(got, want, 2e-5)
    report = acl.explain(fast, *args)
    return [row.computes for row in report.layers], {row.primitive for row in report.left}


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)
