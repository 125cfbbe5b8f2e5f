"""Whole models give the same outputs and gradients, and are fused as they should be."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acl_jax as acl
from tests.support import assert_close, models

every_model = pytest.mark.parametrize("name", models.MODELS)


@functools.cache
def build(name):
    return models.MODELS[name]()


def with_gradients(apply):
    def loss(*args):
        outputs = apply(*args)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(outputs)), outputs

    return lambda *args: jax.grad(loss, range(len(args)), has_aux=True)(*args)


@functools.cache
def expected(name):
    model = build(name)
    return jax.jit(with_gradients(model.apply))(model.weights, model.batch(2))


@functools.cache
def report(name, batch):
    model = build(name)
    return acl.explain(functools.partial(model.apply, model.weights), model.batch(batch))


@every_model
def test_closed_over_weights(name):
    model, ((_, gradient), outputs) = build(name), expected(name)
    fast = acl.accelerate(functools.partial(model.apply, model.weights))
    assert_close(jax.jit(fast)(model.batch(2)), outputs, 1e-4)
    assert_close(jax.jit(with_gradients(fast))(model.batch(2))[0][0], gradient, 1e-4)


@every_model
def test_gradient_of_the_accelerated_model(name):
    model = build(name)
    fast = with_gradients(acl.accelerate(model.apply))
    assert_close(jax.jit(fast)(model.weights, model.batch(2)), expected(name), 1e-4)


@every_model
def test_accelerated_gradient(name):
    model = build(name)
    fast = acl.accelerate(with_gradients(model.apply))
    assert_close(jax.jit(fast)(model.weights, model.batch(2)), expected(name), 1e-4)
    left = {row.primitive for row in acl.explain(fast, model.weights, model.batch(2)).left}
    assert not left & {"conv_general_dilated", "select_and_scatter_add"}


@every_model
@pytest.mark.parametrize("batch", [1, 2])
def test_only_the_ends_of_a_model_change_layout(name, batch):
    left = {row.primitive: row.count for row in report(name, batch).left}
    assert left.get("transpose", 0) <= {"unet": 2, "dilated_head": 2, "excited": 1}.get(name, 0)
    assert not [name for name in left if name.startswith(("conv_", "dot_", "reduce_window"))]


@pytest.mark.parametrize("name", ["resnet", "mobilenet"])
def test_no_elementwise_work_is_left_on_images(name):
    assert all(row.elements < 100 for row in report(name, 2).left if row.primitive != "reduce_sum")


@every_model
def test_layer_names_ignore_the_batch_size(name):
    one, three = ([(row.name, row.computes) for row in report(name, n).layers] for n in (1, 3))
    assert one == three


def test_training_step():
    model = build("resnet")
    arguments = model.weights, model.batch(4), np.arange(4)
    want = jax.jit(models.training_step(model.apply))(*arguments)
    inside = models.training_step(acl.accelerate(model.apply))
    outside = acl.accelerate(models.training_step(model.apply))
    for step in inside, outside:
        assert_close(jax.jit(step)(*arguments), want, 1e-4)


def test_bfloat16_is_fused_through_its_conversions():
    model = models.mobilenet(dtype=jnp.bfloat16)
    plain, x = functools.partial(model.apply, model.weights), model.batch(2)
    got = jax.jit(acl.accelerate(plain))(x)
    assert got.dtype == jnp.bfloat16
    assert_close(got, jax.jit(plain)(x), 3e-2)
    assert acl.explain(plain, x).layers[0].computes.endswith("scale + bias + relu6")
