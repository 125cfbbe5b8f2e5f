"""Times kernels on a GPU through OpenCL and CUDA, without transfers or the cost of a call."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax

import acl_jax as acl
from acl_jax.backends.gpu import tuning_cache
from acl_jax.backends.gpu.tuner import Bench
from acl_jax.backends.opencl import devices


def gpu_backends() -> list[str]:
    """Those of `opencl` and `cuda` that have a GPU."""
    found = {device.backend for device in acl.devices() if device.kind == "gpu"}
    return [name for name, first in (("opencl", "opencl:0"), ("cuda", "cuda")) if first in found]


def home(backend: str) -> Any:
    """The JAX device that a back end's arrays live on."""
    return jax.devices("cuda" if backend == "cuda" else "cpu")[0]


def benches(backend: str, function: Callable[..., Any], *args: Any) -> list[Bench]:
    """One for each operator in `function(*args, backend=backend)`; `args` need only be shapes."""
    types = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    jax.clear_caches()  # an operator that was lowered before would not be planned again
    with tuning_cache.noting() as calls, jax.default_device(home(backend)):
        jax.jit(functools.partial(function, backend=backend)).lower(*types)
    return [Bench(*noted) for noted in calls]


def kernel_seconds(backend: str, function: Callable[..., Any], *args: Any) -> float:
    """With the untuned defaults, on random values."""
    return sum(bench.seconds({}) for bench in benches(backend, function, *args))


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written per second by the driver's own copy of 512 MB."""
    session, size = devices.session("0"), 512 << 20
    cl = session.cl
    queue = cl.CommandQueue(
        session.context, properties=cl.command_queue_properties.PROFILING_ENABLE
    )
    source, target = (cl.Buffer(session.context, cl.mem_flags.READ_WRITE, size) for _ in range(2))
    cl.enqueue_fill_buffer(queue, source, bytes(range(1, 17)), 0, size)
    events = [cl.enqueue_copy(queue, target, source) for _ in range(9)]
    queue.finish()
    return 2e9 * size / statistics.median(e.profile.end - e.profile.start for e in events)
