"""Measures the float32 operations a second that all threads can do at our vector width."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from acl_jax.backends.cpu import isa
from benchmarks.harness import THREADS


@functools.cache
def _loop() -> Callable[..., float]:
    width = isa.load(isa.resolve("")).vector_bytes
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cc"), Path(folder) / "fma.so"
        flags = ["-O2", "-march=native", "-mtune=generic", "-ffp-contract=fast", "-shared", "-fPIC"]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run(
            [compiler, *flags, f"-DVECTOR_BYTES={width}", source, "-o", library], check=True
        )
        function = ctypes.CDLL(str(library)).multiply_add
    function.restype = ctypes.c_double
    return function


def operations_per_second() -> float:
    """The best of a few tries, with every thread busy."""
    loop = _loop()

    def rate(_: int) -> float:
        start = time.perf_counter()
        done = loop(ctypes.c_long(4_000_000), ctypes.byref(ctypes.c_float(0.5)))
        return done / (time.perf_counter() - start)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        return max(sum(pool.map(rate, range(THREADS))) for _ in range(7))
