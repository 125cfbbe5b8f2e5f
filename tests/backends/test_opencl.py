"""The OpenCL runtime: devices, work-groups, the program cache and fork."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.abi import native
from acl_jax.backends.gpu.program import Program
from acl_jax.backends.opencl import devices, programs
from tests.support import assert_close, assert_same, check_forking, compiled, random, run_python

pytestmark = pytest.mark.usefixtures("opencl")

TWENTY_SHAPES = """
    import logging, sys, numpy as np, acl_jax as acl
    logging.getLogger("acl_jax").addHandler(logging.StreamHandler(sys.stdout))
    logging.getLogger("acl_jax").setLevel("INFO")
    for n in range(1, 21):
        x = np.arange(3 * n, dtype="float32").reshape(n, 3)
        assert np.array_equal(acl.pad(x, n, "wrap", backend="opencl"), np.pad(x, n, "wrap"))
"""


def test_programs_are_built_once_and_a_damaged_file_is_replaced(tmp_path):
    def builds():
        return run_python(TWENTY_SHAPES, ACL_JAX_CACHE_DIR=str(tmp_path)).count("building")

    assert [builds(), builds()] == [1, 0]
    (file,) = (tmp_path / "programs").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [builds(), builds()] == [1, 0]


def test_an_unwritable_cache_is_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    assert "not being cached" in run_python(TWENTY_SHAPES, ACL_JAX_CACHE_DIR=str(tmp_path / "file"))


@pytest.mark.parametrize("limit", ["1", "64"])
def test_small_work_group_limits(limit):
    script = """
        import numpy as np, acl_jax as acl
        x, ring = np.arange(11 * 249 * 3).reshape(1, 11, 249, 3), [(0, 0), (1, 1), (1, 1), (0, 0)]
        print(np.array_equal(acl.pad(x, ring, "edge", backend="opencl"), np.pad(x, ring, "edge")))
    """
    assert run_python(script, POCL_MAX_WORK_GROUP_SIZE=limit).strip() == "True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_before_opening_works_and_after_is_a_clear_error():
    check_forking("opencl", unopened='"pyopencl" not in sys.modules')


def test_no_driver_is_an_error_with_a_remedy():
    script = """
        import pyopencl, acl_jax as acl
        pyopencl.get_platforms = list
        assert not any("opencl" in device.backend for device in acl.devices())
        try:
            acl.pad([1], 1, backend="opencl")
        except acl.BackendError as error:
            print(error)
    """
    assert "pyopencl[pocl]" in run_python(script)


def test_a_failed_build_carries_the_compilers_log():
    with pytest.raises(acl.BackendError, match=r"(?s)could not build pad\.cl.*AXES"):
        programs.build_kernel(devices.session("0"), Program("pad", ()), "pad")


@pytest.fixture
def own_memory(monkeypatch):
    """Treats the device as one with memory of its own, which PoCL is not."""
    monkeypatch.setattr(devices.session("0"), "shares_host_memory", False)
    jax.clear_caches()
    yield
    jax.clear_caches()


def allocated_bytes():
    gc.collect()
    count = native.handlers().acl_opencl_allocated_bytes
    return count()


def test_transfers_larger_than_the_staging_memory(own_memory):
    x = np.arange(9_000_001, dtype=np.int32)
    assert_same(acl.pad(x, 3, "wrap", backend="opencl"), np.pad(x, 3, "wrap"))
    image = random((2, 9, 9, 3))
    got, want = (acl.fill_border(image, 2, "edge", backend=name) for name in ("opencl", "xla"))
    assert_same(got, want)


def test_device_memory_goes_with_the_compiled_function(own_memory):
    before, x, w = allocated_bytes(), random((1, 32, 32, 64)), random((1, 1, 64, 512))
    function = compiled(lambda x: acl.conv2d(x, w, backend="opencl"), x)
    assert allocated_bytes() - before == w.nbytes  # uploaded once, before any call
    for _ in range(2):
        assert_close(function(x), x @ w[0, 0])
        assert allocated_bytes() >= w.nbytes + 9 * x.nbytes
    del function
    jax.clear_caches()
    assert allocated_bytes() <= before


def test_threads_share_the_arena_safely(own_memory):
    def work(seed):
        x, w = random((1, 5 + seed, 9, 8), seed=seed), random((1, 1, 8, 8), seed=seed)
        function = jax.jit(lambda x: acl.conv2d(x, w, backend="opencl"))
        for _ in range(30):
            assert_close(function(x), x @ w[0, 0])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_more_than_the_device_holds_is_a_clear_error():
    side = int(devices.session("0").device.global_mem_size ** 0.5)
    with pytest.raises(acl.BackendError, match=r"out of memory: this needs .* bytes"):
        jax.jit(lambda x: acl.pad(x, side, backend="opencl")).lower(np.ones((1, 1), "f4"))


def test_an_executable_builds_its_kernels_in_another_process(tmp_path):
    script = """
        import pathlib, pickle, sys, jax, numpy as np, acl_jax as acl
        from jax.experimental import serialize_executable as portable
        file, x = pathlib.Path(sys.argv[1]), np.ones((1, 4, 4, 8), "f4")
        if file.exists():
            loaded = portable.deserialize_and_load(*pickle.loads(file.read_bytes()))
            print(np.asarray(loaded(x)).sum())
        else:
            layer = lambda x: acl.conv2d(x, np.ones((1, 1, 8, 8), "f4"), backend="opencl")
            file.write_bytes(pickle.dumps(portable.serialize(jax.jit(layer).lower(x).compile())))
    """
    run_python(script, tmp_path / "layer", ACL_JAX_EMBED_WEIGHTS="1")
    assert run_python(script, tmp_path / "layer").strip() == "1024.0"
