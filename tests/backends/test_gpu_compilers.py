"""Every GPU kernel builds with the compilers of devices that are not here."""

import importlib.util
import os

import pytest

from acl_jax.backends.cuda import nvrtc
from tests.support.gpu_programs import declared_kernels, planned_kernels


@pytest.mark.slow
def test_the_planned_programs_hold_every_kernel():
    assert set().union(*planned_kernels().values()) == declared_kernels()


@pytest.mark.slow
def test_nvrtc_builds_every_program(tmp_path, monkeypatch):
    if not (importlib.util.find_spec("nvidia") or os.environ.get("ACL_JAX_TEST_REQUIRE_DEVICES")):
        pytest.skip("needs nvidia-cuda-nvrtc")
    monkeypatch.setenv("ACL_JAX_CACHE_DIR", str(tmp_path))
    compiler = nvrtc.choose(driver_major=13, architecture=90)
    for program, kernels in planned_kernels().items():
        binary = nvrtc.cubin(compiler, program, 90)
        assert all(f".text.{kernel}\0".encode() in binary for kernel in kernels), program
