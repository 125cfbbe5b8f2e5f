"""Runs and trains an accelerated model on two processes, each with its own half of the batch.

python examples/data_parallel.py [--cache DIRECTORY]

Both processes are started here and talk over loopback. With --cache, a second run compiles nothing.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import multiprocessing.connection
import os
import re
import socket
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import acl_jax as acl

PROCESSES, BATCH, CLASSES = 2, 16, 10
LOOPBACK = "127.0.0.1"
Parameters = dict[str, Any]


def model(parameters: Parameters, x: jax.Array) -> jax.Array:
    """Plain JAX, with a batch norm whose statistics span the processes."""

    def conv(x: jax.Array, w: jax.Array) -> jax.Array:
        numbers, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // w.shape[2]
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, groups)

    x = conv(x, parameters["stem"])
    x = jax.nn.relu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = jax.nn.relu(conv(conv(x, parameters["depthwise"]), parameters["pointwise"]))
    return x.mean((1, 2)) @ parameters["classifier"]


def train_step(apply: Any, parameters: Parameters, x: jax.Array, labels: jax.Array) -> Parameters:
    def loss(parameters: Parameters) -> jax.Array:
        scores = jax.nn.log_softmax(apply(parameters, x))
        return -(scores * jax.nn.one_hot(labels, CLASSES)).sum(-1).mean()

    return jax.tree.map(lambda p, g: p - 0.5 * g, parameters, jax.grad(loss)(parameters))


def problem() -> tuple[Parameters, np.ndarray, np.ndarray]:
    """Seeded weights, images and labels, which are the same in every process."""
    rng = np.random.default_rng(0)
    shapes = {
        "stem": (3, 3, 3, 32),
        "depthwise": (3, 3, 1, 32),
        "pointwise": (1, 1, 32, 1024),
        "classifier": (1024, CLASSES),
    }
    parameters = {
        name: rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    images = rng.standard_normal((BATCH, 16, 16, 3), np.float32)
    return parameters, images, rng.integers(0, CLASSES, BATCH, np.int32)


def join(process: int, port: int) -> None:
    """On a cluster, `jax.distributed.initialize()` takes the place of all this."""
    # CPU collectives listen on the host's public address, and JAX has no setting for that.
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=LOOPBACK
    )
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        f"{LOOPBACK}:{port}",
        PROCESSES,
        process,
        coordinator_bind_address=f"{LOOPBACK}:{port}",
        cluster_detection_method="deactivate",
    )


def use_cache(directory: str) -> None:
    """Each process writes a cache of its own, so that none reads a file that another is writing."""
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX lets only process 0 write, yet up to 0.12.1 each process on CPUs has its own keys. The
    # others would never hit, and 0.12.1 hangs when a cached program meets a freshly compiled one.
    from jax._src import distributed

    jax.devices()  # the back end takes its real process number first
    distributed.global_state.process_id = 0


def report(name: str, executable: Any, got: Any, want: Any) -> None:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    error = max(np.abs(np.asarray(a) - b).max() / np.abs(b).max() for a, b in pairs)
    text = executable.as_text()
    kernels = text.count('custom_call_target="acl_')
    collectives = sorted(set(re.findall(r" (all-[a-z-]+|collective-[a-z]+)\(", text)))
    say(f"{name}: {kernels} kernels, collectives {collectives}, {error:.1e} from one process")


def say(line: str) -> None:
    sys.stdout.write(f"process {jax.process_index()}, {line}\n")  # one write: lines do not mix
    sys.stdout.flush()


def work(process: int, port: int, cache: str | None, want: tuple[Any, Any]) -> None:
    join(process, port)
    events: list[str] = []
    if cache:
        use_cache(os.path.join(cache, f"process_{process}"))
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))

    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (jax.sharding.AxisType.Auto,))
    split, whole = jax.NamedSharding(mesh, jax.P("batch")), jax.NamedSharding(mesh, jax.P())
    mine = slice(process * BATCH // PROCESSES, (process + 1) * BATCH // PROCESSES)
    parameters, images, labels = problem()
    x, y = jax.make_array_from_process_local_data(split, (images[mine], labels[mine]))

    infer = jax.jit(acl.accelerate(lambda x: model(parameters, x)), out_shardings=split)
    executable = infer.lower(x).compile()
    logits = np.concatenate([shard.data for shard in executable(x).addressable_shards])
    report("inference", executable, logits, want[0][mine])

    weights = jax.make_array_from_process_local_data(whole, parameters)
    step = jax.jit(functools.partial(train_step, acl.accelerate(model)), out_shardings=whole)
    executable = step.lower(weights, x, y).compile()
    report("training step", executable, executable(weights, x, y), want[1])
    if cache:
        say(f"cache: {sum(name.endswith('cache_hits') for name in events)} of 2 programs found")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cache", metavar="DIRECTORY", help="for JAX's compilation cache")
    cache = parser.parse_args().cache
    jax.config.update("jax_platforms", "cpu")
    alone = jax.jit(lambda p, x, y: (model(p, x), train_step(model, p, x, y)))
    want = jax.device_get(alone(*problem()))

    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=work, args=(i, port, cache, want)) for i in range(PROCESSES)]
    for worker in workers:
        worker.start()
    try:
        while not any(w.exitcode for w in workers) and (
            running := [w.sentinel for w in workers if w.is_alive()]
        ):
            multiprocessing.connection.wait(running)
    finally:
        for worker in workers:  # one whose peer has failed would wait for minutes
            worker.kill()
    if any(worker.exitcode != 0 for worker in workers):
        sys.exit("a process failed")


if __name__ == "__main__":
    main()
