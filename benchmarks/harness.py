"""Times contenders in one interleaved run, after checking that their outputs agree."""

from __future__ import annotations

import math
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import acl_jax as acl

Contender = Callable[[], Any]

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
ROUNDS = int(os.environ.get("BENCH_ROUNDS", 7))
_BURST_SECONDS = 0.03
_PAUSE_SECONDS = 0.03  # peers' workers spin for a while after a call


def selected(name: str) -> bool:
    """Whether the regular expression in `BENCH_FILTER` lets this row run."""
    return re.search(os.environ.get("BENCH_FILTER", ""), name) is not None


def random(shape: Sequence[int], dtype: Any = np.float32, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if np.issubdtype(dtype, np.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)


def random_rois(count: int, images: int, height: float, width: float, seed: int = 0) -> np.ndarray:
    """Rows `(image, x1, y1, x2, y2)` inside the image, with sides of 5% to 60% of its own."""
    rng = np.random.default_rng(seed)
    size = rng.uniform(0.05, 0.6, (count, 2))
    corner = rng.uniform(0, 1 - size)
    boxes = np.hstack([corner, corner + size]) * (width, height, width, height)
    return np.column_stack([rng.integers(0, images, count), boxes]).astype(np.float32)


def jitted(function: Callable[..., Any], *args: Any) -> Contender:
    """A contender that runs `jax.jit(function)` on arrays that are already on the device."""
    compiled, arrays = jax.jit(function), jax.device_put(args)
    if isinstance(compiled(*arrays), jax.Array):
        return lambda: compiled(*arrays).block_until_ready()
    return lambda: jax.block_until_ready(compiled(*arrays))


def torch_module() -> Any:
    import torch

    torch.set_num_threads(THREADS)
    return torch


def require_agreement(name: str, got: Any, want: Any, tolerance: float = 0.0) -> None:
    """Stops the run unless `got` is within `tolerance` of the largest value in `want`."""
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        raise SystemExit(f"{name}: shape {got.shape} differs from {want.shape}")
    if np.array_equal(got, want):
        return
    error = np.abs(got.astype(np.float32) - want).max() / np.abs(want.astype(np.float32)).max()
    if not error <= tolerance:
        raise SystemExit(f"{name}: outputs differ by {error:.2g} of the largest value")


def race_for_best(contenders: Mapping[str, Contender], seconds: float) -> dict[str, float]:
    """Seconds per call: the least in interleaved bursts, which last about `seconds` together."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            deadline = time.perf_counter() + seconds / ROUNDS / len(contenders)
            best[name] = min(best[name], _timed(run))
            while time.perf_counter() < deadline:
                best[name] = min(best[name], _timed(run))
    return best


def race(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """Seconds per call: the median over the rounds of the median within a burst of calls."""
    bursts: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            first = _timed(run)
            if first > 10 * _BURST_SECONDS:  # too slow for warm caches to matter
                bursts[name].append(first)
                continue
            times, deadline = [_timed(run)], time.perf_counter() + _BURST_SECONDS
            while time.perf_counter() < deadline:
                times.append(_timed(run))
            bursts[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in bursts.items()}


def _timed(run: Contender) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name}, {THREADS} threads, {acl.devices()[0].backend}, JAX {jax.__version__}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def ratio(times: Mapping[str, float], peer: str) -> str:
    """How many times as fast as `peer` the contender named `ours` is."""
    return f"{times[peer] / times['ours']:.2f}x" if peer in times else "n/a"
