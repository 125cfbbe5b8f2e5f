"""Trains a small depthwise network on scikit-learn's digits, with acl_jax's layers and with lax's.

python examples/train_digits.py [--epochs N] [--device opencl]
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import acl_jax as acl

BATCH = 64
Parameters = list[tuple[jax.Array, jax.Array]]
Network = Callable[[Parameters, jax.Array], jax.Array]


def initial_parameters() -> Parameters:
    """A stem, two depthwise-separable blocks and a classifier."""
    shapes = [
        (3, 3, 1, 32),
        (3, 3, 1, 32),
        (1, 1, 32, 64),
        (3, 3, 1, 64),
        (1, 1, 64, 64),
        (256, 10),
    ]
    keys = jax.random.split(jax.random.key(0), len(shapes))
    initializer = jax.nn.initializers.he_normal()
    return [
        (initializer(k, shape), jnp.zeros(shape[-1])) for k, shape in zip(keys, shapes, strict=True)
    ]


def with_acl(parameters: Parameters, x: jax.Array) -> jax.Array:
    stem, *blocks, classifier = parameters
    x = acl.conv2d(x, *stem, padding="SAME", activation="relu")
    for depthwise, pointwise in zip(blocks[::2], blocks[1::2], strict=True):
        x = acl.depthwise_conv2d(x, *depthwise, padding="SAME", activation="relu")
        x = acl.pool2d(acl.conv2d(x, *pointwise, activation="relu"), "max", 2)
    return acl.fully_connected(x.reshape(len(x), -1), *classifier)


def with_lax(parameters: Parameters, x: jax.Array) -> jax.Array:
    def conv(x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
        numbers, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // w.shape[2]
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, groups)
        return jax.nn.relu(y + bias)

    stem, *blocks, (w, bias) = parameters
    x = conv(x, *stem)
    for depthwise, pointwise in zip(blocks[::2], blocks[1::2], strict=True):
        x = conv(conv(x, *depthwise), *pointwise)
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return x.reshape(len(x), -1) @ w + bias


def train(
    network: Network, images: np.ndarray, labels: np.ndarray, epochs: int
) -> tuple[Parameters, float]:
    """The trained parameters, and the median seconds per step."""
    optimizer = optax.adam(3e-3)

    def loss(parameters: Parameters, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(network(parameters, x), y).mean()

    @jax.jit
    def step(parameters: Parameters, state: Any, x: jax.Array, y: jax.Array) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(parameters, x, y), state)
        return optax.apply_updates(parameters, updates), state

    parameters, rng, times = initial_parameters(), np.random.default_rng(0), []
    state = optimizer.init(parameters)
    for _ in range(epochs):
        for batch in rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(
            -1, BATCH
        ):
            start = time.perf_counter()
            parameters, state = jax.block_until_ready(
                step(parameters, state, images[batch], labels[batch])
            )
            times.append(time.perf_counter() - start)
    return parameters, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", help="an OpenCL device to train on, such as opencl or opencl:1")
    arguments = parser.parse_args()
    epochs = arguments.epochs
    try:
        if arguments.device:
            jax.config.update("jax_default_device", acl.jax_device(arguments.device))
    except (acl.BackendError, acl.ValidationError) as error:
        parser.error(str(error))
    if epochs < 1:
        parser.error(f"--epochs must be at least 1, got {epochs}")
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    x, test_x, y, test_y = train_test_split(images, digits.target, test_size=0.2, random_state=0)

    seconds = []
    for name, network in ("acl_jax", with_acl), ("plain JAX", with_lax):
        parameters, step_time = train(network, x, y, epochs)
        accuracy = np.mean(jax.jit(network)(parameters, test_x).argmax(-1) == test_y)
        print(
            f"{name:<10} test accuracy {accuracy:.1%}, {step_time * 1e3:.2f} ms per step of {BATCH}"
        )
        seconds.append(step_time)
    if not arguments.device:  # which runs both networks on the same kernels
        print(f"acl_jax trains {seconds[1] / seconds[0]:.1f} times as fast")


if __name__ == "__main__":
    main()
