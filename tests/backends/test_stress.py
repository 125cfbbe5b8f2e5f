"""Many threads, many kernels at once, and many calls."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import acl_jax as acl
from tests.support import assert_close, random, run_python


def test_eight_threads_trace_compile_and_call_at_once(family):
    w, barrier = random((3, 3, 64, 64)) / 24, threading.Barrier(8, timeout=120)

    def block(x, backend):
        y = acl.conv2d(x, w, padding="SAME", activation="relu", backend=backend)
        return acl.pad(acl.pool2d(y, "max", 2, backend=backend), {1: 1}, "edge", backend=backend)

    def work(seed):
        x = random((1, 4, 4, 64), seed=seed)
        want = block(x, "xla")
        for _ in range(2):  # the threads share packed weights, and each frees its own program
            function = jax.jit(lambda x: block(x, family))
            barrier.wait()
            for _ in range(5):
                assert_close(function(x), want)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_sixteen_independent_convolutions_on_one_core():
    script = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numpy as np, acl_jax as acl
        w = np.ones((3, 3, 32, 32), "f4")
        run = jax.jit(lambda xs: [acl.conv2d(x, w, winograd=False, backend="cpu") for x in xs])
        xs = [jax.device_put(np.full((1, 34, 34, 32), i, "f4")) for i in range(16)]
        runs = [run(xs) for _ in range(20)]
        print(all(np.all(np.asarray(y) == 288 * i) for ys in runs for i, y in enumerate(ys)))
    """
    assert run_python(script, JAX_PLATFORMS="cpu").strip() == "True"


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
@pytest.mark.parametrize("name", ["cpu", pytest.param("opencl", marks=pytest.mark.large)])
def test_memory_stays_flat_over_100_000_calls(name):
    script = """
        import mmap, pathlib, sys, jax, numpy as np, acl_jax as acl
        w, x = np.ones((1, 1, 8, 8), "f4"), jax.device_put(np.ones((1, 4, 4, 8), "f4"))
        run = jax.jit(lambda x: acl.conv2d(x, w, backend=sys.argv[1]))
        def resident_after(calls):
            for _ in range(calls):
                run(x).block_until_ready()
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        before = resident_after(5_000)
        print(resident_after(100_000) - before)
    """
    # The smallest allocation, if every call leaked one, would add up to 3.2 MB.
    assert int(run_python(script, name, JAX_PLATFORMS="cpu")) < 2_000_000
