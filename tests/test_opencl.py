"""The OpenCL runtime: devices, work-groups, the program cache and fork."""

import os

import pytest

import acl_jax as acl
from acl_jax.backends.gpu.program import Program
from acl_jax.backends.opencl import devices, programs
from tests.support import run_python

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
    script = """
        import os, sys, numpy as np, acl_jax as acl
        assert "pyopencl" not in sys.modules
        def compute():
            try:
                print(acl.pad(np.ones(1), 1, backend="opencl"), flush=True)
            except acl.BackendError as error:
                print(error, flush=True)
        def in_child():
            if os.fork() == 0:
                compute()
                os._exit(0)
            os.wait()
        in_child()
        compute()
        in_child()
    """
    first, second, third = run_python(script, JAX_PLATFORMS="cpu").splitlines()
    assert first == second == "[0. 1. 0.]"
    assert "before this process was forked" in third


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
        programs.built_kernel(devices.session("0"), Program("pad", ()), "pad")
