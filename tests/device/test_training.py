"""Whole training steps, written without acl_jax, on the OpenCL device."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import acl_jax as acl
from tests.support.models import flax_nnx

rng = np.random.default_rng(0)
IMAGES, LABELS = rng.standard_normal((4, 8, 8, 3), np.float32), np.int32([0, 2, 1, 2])


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(8, (3, 3), use_bias=False)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        x = x + nn.Conv(8, (3, 3), feature_group_count=8)(x)
        x = nn.Conv(8, (1, 1), 2)(x).mean((1, 2))
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=False)(x))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, (4, 4), 4)(x).reshape(len(x), 4, 16)
        x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        x = x + nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.LayerNorm()(x)), approximate=False))
        return nn.Dense(3)(x[:, 0])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Convolutional(), {"conv_weight_adjoint", "depthwise"}),
        pytest.param(Transformer(), {"attention", "attention_adjoint"}, marks=pytest.mark.slow),
    ],
)
def test_a_step_of_adamw(agrees, launches, model, expected):
    schedule = optax.cosine_decay_schedule(1e-2, 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, eps=1e-3))

    def step(variables, key):
        def loss(params):
            logits, statistics = model.apply(
                variables | {"params": params}, IMAGES, rngs=key, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, LABELS
            ).mean(), statistics

        params = variables["params"]
        results, gradient = jax.value_and_grad(loss, has_aux=True)(params)
        return results, gradient, optimizer.update(gradient, optimizer.init(params), params)

    agrees(step, jax.jit(model.init)(jax.random.key(0), IMAGES), jax.random.key(1), tolerance=1e-4)
    assert expected <= {launch.program.file for launch in launches}


@pytest.mark.slow
def test_an_accelerated_step_is_one_region(opencl):
    model, optimizer = Convolutional(), optax.adamw(1e-3)

    def step(variables, state, key):
        def loss(params):
            given = variables | {"params": params}
            logits, _ = model.apply(given, IMAGES, rngs=key, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()

        return optimizer.update(jax.grad(loss)(variables["params"]), state, variables["params"])

    variables = jax.jit(model.init)(jax.random.key(0), IMAGES)
    given = variables, optimizer.init(variables["params"]), jax.random.key(1)
    assert len(acl.explain(acl.accelerate(step, backend=opencl), *given).regions) == 1


@pytest.mark.slow
def test_nnx_trains_eagerly_and_under_jit(device):
    nnx = flax_nnx()

    def train():
        model = nnx.Linear(192, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: m(IMAGES.reshape(4, -1)).var())(model))

        step(model, optimizer)
        nnx.jit(step)(model, optimizer)
        return model.kernel[...]

    with jax.default_device(device):
        found = train()
    assert found.devices() == {device}
    np.testing.assert_allclose(found, train(), atol=1e-5)
