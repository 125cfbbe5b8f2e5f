"""Every GPU kernel builds with the compilers of devices that are not here."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from acl_jax.backends.cuda import nvrtc
from tests.support import ROOT
from tests.support.gpu_programs import NVIDIA, declared_kernels, planned_kernels

pytestmark = pytest.mark.slow

CLANG = shutil.which("clang-15")  # the version that Debian 12's rocm-device-libs are made for
ROCM = next(Path("/usr/lib").glob("*/amdgcn/bitcode"), None)


def require(is_there, package):
    if not is_there:
        (pytest.fail if os.environ.get("ACL_JAX_TEST_REQUIRE_DEVICES") else pytest.skip)(
            f"needs {package}"
        )


def clang(program, *options):
    """The assembly of a program, as OpenCL 1.2."""
    require(CLANG, "Debian's clang-15")
    done = subprocess.run(
        [CLANG, "-x", "cl", "-cl-std=CL1.2", "-w", "-S", *options, "-o", "-", "-"],
        input=program.source("opencl"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{program}\n{done.stderr}"
    return done.stdout


def test_the_planned_programs_hold_every_kernel_and_file():
    assert set().union(*planned_kernels().values()) == declared_kernels()
    sources = [
        each.source(language) for each in planned_kernels() for language in ("opencl", "cuda")
    ]
    for file in (ROOT / "kernels/opencl").rglob("*.cl"):
        own_text = max(re.split(r"#include .*", file.read_text()), key=len)
        assert any(own_text in source for source in sources), f"no case builds {file.name}"


def test_nvrtc_builds_every_program(tmp_path, monkeypatch):
    require(importlib.util.find_spec("nvidia"), "nvidia-cuda-nvrtc")
    monkeypatch.setenv("ACL_JAX_CACHE_DIR", str(tmp_path))
    compiler = nvrtc.choose(driver_major=13, architecture=90)
    for program, kernels in planned_kernels(NVIDIA).items():
        binary = nvrtc.cubin(compiler, program, 90)
        assert all(f".text.{kernel}\0".encode() in binary for kernel in kernels), program


def test_spir64_builds_every_program_with_fma_only_where_it_must_be_exact():
    for program, kernels in planned_kernels().items():
        code = clang(program, "--target=spir64", "-emit-llvm", "-O0")
        assert kernels <= set(re.findall(r"define .*spir_kernel void @(\w+)", code)), program
        assert ("@_Z3fmafff" in code) == (program.file in ("nms", "roi_bins", "interpreter")), (
            program
        )


def test_amdgcn_builds_every_program_without_spilling():
    require(ROCM, "Debian's rocm-device-libs")
    target = "--target=amdgcn-amd-amdhsa", "-mcpu=gfx1030", f"--rocm-device-lib-path={ROCM}"
    for program, kernels in planned_kernels().items():
        code = clang(program, *target, "-O3")
        assert kernels <= set(re.findall(r"\.amdhsa_kernel (\w+)", code)), program
        assert set(re.findall(r"\.vgpr_spill_count: *(\d+)", code)) == {"0"}, program
