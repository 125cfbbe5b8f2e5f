"""Flax NNX modules as arguments of an accelerated function."""

import jax
import jax.numpy as jnp
import pytest

import acl_jax as acl
from tests.support import assert_close, custom_calls, random
from tests.support.models import flax_nnx

nnx = flax_nnx()
X = random((2, 6, 6, 4))


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(4, 3, (3, 3), rngs=rngs)
        self.drop = self.drop_again = nnx.Dropout(0.5, rngs=rngs)
        self.norm = self.norm_again = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.calls, self.total = nnx.Variable(jnp.array(0)), jnp.array(0.0)

    def __call__(self, x):
        y = self.conv(x)
        self.calls, self.features = nnx.Variable(self.calls[...] + 1), nnx.Intermediate(y)
        self.total += y.sum()
        return self.norm(self.drop(y)) * self.norm_again(self.drop_again(y) + 5)


def call(model, x):
    return model(x)


@pytest.mark.parametrize("transform", [nnx.jit, lambda f: f], ids=["jit", "eager"])
def test_shared_layers_and_every_kind_of_update_are_kept(transform):
    def after_two_steps(function):
        model, step = Stateful(), transform(function)
        return step(model, X), step(x=X, model=model), nnx.state(model, nnx.Not(nnx.RngKey))

    assert_close(after_two_steps(acl.accelerate(call)), after_two_steps(call), 1e-4)


def test_gradients():
    def gradients(function):
        return nnx.jit(nnx.grad(lambda model: (function(model, X) * X[..., :3]).sum()))(Stateful())

    assert_close(gradients(acl.accelerate(call)), gradients(call), 1e-4)


def test_a_change_of_mode_is_kept():
    model = Stateful()
    acl.accelerate(lambda model, x: (model.eval(), model.conv(x)))(model, X)
    assert model.drop.deterministic


def test_a_module_from_outside_the_jit_can_be_read():
    conv, fast = Stateful().conv, acl.accelerate(call)
    assert custom_calls(lambda x: fast(conv, x), X)
    assert_close(jax.jit(lambda x: fast(conv, x))(X), conv(X))
