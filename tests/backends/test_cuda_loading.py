"""Which NVRTC builds the CUDA kernels, and when they are loaded. None of it needs a GPU."""

import jax
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.cuda import backend as cuda
from acl_jax.backends.cuda import nvrtc
from acl_jax.backends.gpu.known_answers import known_answers
from acl_jax.core.backend import select
from acl_jax.core.choice import Choice
from acl_jax.core.job import Buffer, Job
from tests.backends.fakes import build_fake
from tests.support import assert_same, run_python

NVRTC_12 = nvrtc.Compiler(None, 12, 9, (61, 70, 75, 90))
NVRTC_13 = nvrtc.Compiler(None, 13, 0, (75, 90, 110))


@pytest.mark.parametrize(
    ("driver", "architecture", "chosen"),
    [(13, 90, NVRTC_13), (13, 70, NVRTC_12), (12, 61, NVRTC_12), (12, 90, NVRTC_12)],
)
def test_nvrtc_suits_the_driver_and_the_gpu(driver, architecture, chosen, monkeypatch):
    monkeypatch.setattr(nvrtc, "installed", lambda: [NVRTC_13, NVRTC_12])
    assert nvrtc.choose(driver, architecture) == chosen


@pytest.mark.parametrize(
    ("installed", "driver", "architecture", "message"),
    [
        ([NVRTC_13], 13, 70, "13.0 cannot build for sm_70; pip install nvidia-cuda-nvrtc-cu12"),
        ([NVRTC_13], 12, 90, "too new for a driver of CUDA 12; pip install nvidia-cuda-nvrtc-cu12"),
        ([], 13, 90, "not found; pip install nvidia-cuda-nvrtc$"),
    ],
)
def test_no_suitable_nvrtc_is_explained(installed, driver, architecture, message, monkeypatch):
    monkeypatch.setattr(nvrtc, "installed", lambda: installed)
    with pytest.raises(acl.BackendError, match=message):
        nvrtc.choose(driver, architecture)


def test_auto_leaves_the_work_to_xla_if_no_nvrtc_suits(monkeypatch):
    call = known_answers()[0].call()
    favoured = {call.name: cuda.CUDA.implementations["nms"]}  # which always beats XLA
    monkeypatch.setattr(cuda.CUDA, "implementations", favoured)
    monkeypatch.setattr("acl_jax.core.backend.why_cannot_run", lambda *_: None)
    monkeypatch.setattr(nvrtc, "installed", lambda: [NVRTC_13])
    for architecture, is_ours in (90, True), (70, False):
        monkeypatch.setattr(cuda, "description", lambda a=architecture: nvrtc.choose(13, a))
        assert (select(Choice("auto"), call, "cuda") is not None) == is_ours


def test_a_job_without_launches_makes_no_call():
    x = np.arange(3, dtype=np.float32)
    buffer, types = Buffer(x.nbytes), [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    (got,) = cuda.CUDA.emit("", Job([], [buffer], [buffer]), [x], types, None)
    assert_same(got, x)


@pytest.mark.slow
def test_each_device_loads_a_program_once_before_anything_runs(tmp_path):
    script = """
        import ctypes, sys
        fake = ctypes.CDLL(sys.argv[1])  # before a real driver can be loaded
        import jax
        from unittest import mock
        from acl_jax.backends.abi import native
        from acl_jax.backends.cuda import backend as cuda
        from acl_jax.backends.gpu.backend import plan_launches
        from acl_jax.backends.gpu.known_answers import known_answers
        from acl_jax.core.call import buffer_types
        from acl_jax.core.job import Job
        from tests.support.gpu_programs import GPU

        call = known_answers()[0].call()
        job, _ = Job.of(call, plan_launches(call, GPU, lambda launch: GPU.largest_group)[0])
        cuda.description, cuda.nvrtc.cubin = mock.Mock(), lambda *_: b"pool\\0"
        jax.ffi.ffi_call = mock.MagicMock()
        cuda.CUDA.emit("", job, [], buffer_types(call.results), None)
        arguments, attributes = jax.ffi.ffi_call.return_value.call_args
        plan, handlers = attributes["plan"], native.handlers()
        stages = handlers.acl_cuda_initialize, handlers.acl_cuda_handler
        for stage, device in (0, 0), (0, 1), (1, 1), (0, 0), (1, 0):
            words = ctypes.c_size_t(len(plan))
            fake.call(stages[stage], stage, device, plan.ctypes, words, len(arguments))
        assert fake.fits_command_buffers(handlers.acl_cuda_handler)
    """
    fake = build_fake("cuda", tmp_path, f"-I{jax.ffi.include_dir()}", "-Wl,-soname,libcuda.so.1")
    assert run_python(script, fake, JAX_PLATFORMS="cpu").splitlines() == [
        *("initialize", "load pool on 0", "initialize", "load pool on 1"),
        *("execute", "launch on 1", "initialize", "execute", "launch on 0"),
    ]
