"""Padding, space/batch, pooling and resizing on a GPU, against its copy bandwidth and XLA.

OpenCL's kernel times come from the driver's events. CUDA's are what one more launch adds to a
queue, so a share can read a little over 100%.

Targets: 80% of a copy's bandwidth; for whole calls, 3x `jnp.pad` and 8x `jax.image.resize`.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from acl_jax.backends.gpu import tuning_cache
from acl_jax.backends.gpu.tuner import Bench
from benchmarks.gpu_harness import copy_bandwidth, gpu_backends, home
from benchmarks.harness import milliseconds, race, ratio, selected
from benchmarks.report import Table

_CHECKED_IMAGES = 4  # through OpenCL, which has to upload them
_QUEUED_CALLS = 20
_ROWS_AT_ONCE = 4  # each takes a few gigabytes of the device


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, int, int, int]
    dtype: Any
    layout: str = "NHWC"


FEATURES = Tensor("32x224x224x64 float32", (32, 224, 224, 64), np.float32)
TENSORS = (
    FEATURES,
    Tensor("NCHW", (32, 64, 224, 224), np.float32, "NCHW"),
    Tensor("float16", (32, 224, 224, 64), np.float16),
    Tensor("32x1024x1024x3 uint8", (32, 1024, 1024, 3), np.uint8),
)


class Work(NamedTuple):
    function: Callable[..., Any]  # of `x`, perhaps a cotangent, and `backend=`
    share_read: float = 1  # of `x`
    forward: Callable[..., Any] | None = None  # whose result the cotangent is like


def _ring(layout: str) -> list[tuple[int, int]]:
    return [(0, 0), (3, 3), (3, 3), (0, 0)] if layout == "NHWC" else [(0, 0)] * 2 + [(3, 3)] * 2


def _gradient(forward: Callable[..., Any]) -> Work:
    def gradient(x: jax.Array, cotangent: jax.Array, backend: str) -> jax.Array:
        return jax.vjp(functools.partial(forward, backend=backend), x)[1](cotangent)[0]

    return Work(gradient, forward=forward)


def _sides(tensor: Tensor) -> dict[str, int]:
    return {"up 2x": 2 * tensor.shape[2], "down 2x": tensor.shape[2] // 2}


def works(tensor: Tensor) -> Iterator[tuple[str, Work]]:
    def op(function: Callable[..., Any], **options: Any) -> Work:
        return Work(functools.partial(function, layout=tensor.layout, **options))

    for mode in ("constant", "reflect", "symmetric", "edge", "wrap")[
        : 5 if tensor is FEATURES else 2
    ]:
        yield (
            f"pad, {mode}",
            Work(functools.partial(acl.pad, pad_width=_ring(tensor.layout), mode=mode)),
        )
    yield "space_to_batch", op(acl.space_to_batch, block_shape=2)
    yield "batch_to_space", op(acl.batch_to_space, block_shape=2)
    overlapping = op(acl.pool2d, kind="max", window=3, stride=2, padding=1)
    yield "max pool 3x3, stride 2", overlapping
    if tensor.dtype != np.uint8:  # whose means are finished by XLA
        yield "its gradient", _gradient(overlapping.function)
        yield "avg pool 3x3, stride 2", op(acl.pool2d, kind="avg", window=3, stride=2, padding=1)
        yield "global avg pool", op(acl.pool2d, kind="avg")
    yield "max pool 3x3, stride 1", op(acl.pool2d, kind="max", window=3, stride=1, padding=1)
    for method in ("nearest", "bilinear", "bicubic", "area")[: 4 if tensor is FEATURES else 3]:
        for direction, side in _sides(tensor).items():
            work = op(acl.resize, size=side, method=method)
            if (method, direction) == ("nearest", "down 2x"):
                # Half of the rows are skipped, and half of the pixels if they fill cache lines.
                is_deep = tensor.layout == "NHWC" and tensor.shape[3] >= 64
                work = work._replace(share_read=0.25 if is_deep else 0.5)
            yield f"{method}, {direction}", work


@functools.cache
def _random(shape: tuple[int, ...], dtype: Any, backend: str) -> jax.Array:
    """Repeats a random run of prime length, which is much quicker than drawing every value."""
    run = np.random.default_rng(0).uniform(0, 255, 65521).astype(dtype)
    return jax.device_put(np.resize(run, shape), home(backend))


def _arguments(work: Work, tensor: Tensor, images: int) -> list[jax.ShapeDtypeStruct]:
    x = jax.ShapeDtypeStruct((images, *tensor.shape[1:]), tensor.dtype)
    return [x] if work.forward is None else [x, jax.eval_shape(work.forward, x)]


@jax.jit
def _difference(got: jax.Array, want: jax.Array) -> jax.Array:
    return jnp.abs(got.astype(jnp.float32) - want).max() / want.max()


def _require_close(name: str, got: jax.Array, want: jax.Array) -> None:
    """`harness.require_agreement`, without bringing gigabytes back from the device."""
    error = float(_difference(jax.device_put(got, want.sharding), want))
    if not error <= (2e-3 if want.dtype == np.float16 else 1e-4):
        raise SystemExit(f"{name}: outputs differ by {error:.2g} of the largest value")


def _queued_seconds(function: Callable[..., Any], *args: Any) -> float:
    """What one more call adds to a queue of them, which hides the cost of making it."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*args)
        result.block_until_ready()
        return time.perf_counter() - start

    return (
        statistics.median(seconds(2 + _QUEUED_CALLS) - seconds(2) for _ in range(3)) / _QUEUED_CALLS
    )


def _timer(name: str, work: Work, tensor: Tensor, backend: str) -> Callable[[], float]:
    """Builds and checks the work, and gives what times it."""
    whole = _arguments(work, tensor, tensor.shape[0])
    checked = whole if backend == "cuda" else _arguments(work, tensor, _CHECKED_IMAGES)
    args = [_random(arg.shape, arg.dtype, backend) for arg in checked]
    ours, xla = (jax.jit(functools.partial(work.function, backend=b)) for b in (backend, "xla"))
    want = xla(*jax.device_put(args, jax.devices()[0]))
    _require_close(f"{name}, {tensor.name}, {backend}", ours(*args), want)
    if backend == "cuda":
        return functools.partial(_queued_seconds, ours, *args)
    with tuning_cache.noting() as calls, jax.default_device(home(backend)):
        ours.lower(*whole)
    return functools.partial(Bench(*calls[-1]).seconds, {})


def _bytes_moved(work: Work, tensor: Tensor) -> float:
    x, *others = args = _arguments(work, tensor, tensor.shape[0])
    result = jax.eval_shape(functools.partial(work.function, backend="xla"), *args)
    return (work.share_read * x.size + sum(a.size for a in (*others, result))) * x.dtype.itemsize


def _kernels(backends: list[str]) -> None:
    title = f"Kernels, as a share of a copy's {copy_bandwidth() / 1e12:.2f} TB/s"
    table = Table(f"{title}: {' / '.join(backends)}", ["Work", *(t.name for t in TENSORS)])
    rows: dict[str, dict[Tensor, Work]] = {}
    for tensor in TENSORS:
        for name, work in works(tensor):
            rows.setdefault(name, {})[tensor] = work
    names = list(filter(selected, rows))
    for start in range(0, len(names), _ROWS_AT_ONCE):
        some = names[start : start + _ROWS_AT_ONCE]
        with ThreadPoolExecutor() as pool:  # most of the time goes into compiling
            timers = {
                (name, tensor, backend): pool.submit(_timer, name, work, tensor, backend)
                for name in some
                for tensor, work in rows[name].items()
                for backend in backends
            }
        for name in some:
            cells = dict.fromkeys(TENSORS, "")
            for tensor, work in rows[name].items():
                ideal = _bytes_moved(work, tensor) / copy_bandwidth()
                times = [timers.pop((name, tensor, backend)).result()() for backend in backends]
                cells[tensor] = " / ".join(f"{ideal / seconds:.0%}" for seconds in times)
            table.row(name, *cells.values())


def _whole_calls() -> None:
    table = Table(
        f"Whole jitted calls on CUDA, {FEATURES.name}", ["Work", "ms", "XLA, ms", "Ratio"]
    )
    x, ours = _random(FEATURES.shape, np.dtype(FEATURES.dtype), "cuda"), dict(works(FEATURES))
    peers = {"pad, reflect": lambda x: jnp.pad(x, _ring("NHWC"), "reflect")}
    for method in "nearest", "bilinear":  # JAX's cubic has another shape
        for direction, side in _sides(FEATURES).items():
            shape = len(x), side, side, x.shape[3]
            peers[f"{method}, {direction}"] = functools.partial(
                jax.image.resize, shape=shape, method=method, antialias=False
            )
    for name in filter(selected, peers):
        functions = {
            "ours": jax.jit(functools.partial(ours[name].function, backend="cuda")),
            "xla": jax.jit(peers[name]),
        }
        _require_close(name, functions["ours"](x), functions["xla"](x))
        times = race({k: lambda f=f: f(x).block_until_ready() for k, f in functions.items()})
        table.row(name, *map(milliseconds, times.values()), ratio(times, "xla"))


def main() -> None:
    if not (backends := gpu_backends()):
        print("\nThere is no GPU, so data movement on one is not timed.")
        return
    _kernels(backends)
    if "cuda" in backends:
        _whole_calls()
