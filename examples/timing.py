"""Times the examples' functions."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax


def median_seconds(functions: Sequence[Callable[..., Any]], *arguments: Any) -> list[float]:
    """The functions take turns, so that a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in functions]
    while len(times[0]) < 20 and sum(map(sum, times)) < 10:  # OpenCL on a CPU can be slow
        for function, own in zip(functions, times, strict=True):
            for _ in range(4):
                start = time.perf_counter()
                jax.block_until_ready(function(*arguments))
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]
