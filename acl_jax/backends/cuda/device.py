"""Asks the driver about JAX's CUDA devices, which are taken to be alike."""

from __future__ import annotations

import functools
from ctypes import POINTER, c_int
from typing import NamedTuple

import jax

from acl_jax.backends.abi import native
from acl_jax.backends.cuda import nvrtc
from acl_jax.backends.gpu.target import Target
from acl_jax.errors import BackendError

# CUdevice_attribute
_THREADS_PER_BLOCK, _SHARED_BYTES_PER_BLOCK, _MULTIPROCESSORS, _MAJOR, _MINOR = 1, 8, 16, 75, 76
_SIGNATURES: native.Signatures = {
    "cuDriverGetVersion": (c_int, POINTER(c_int)),
    "cuDeviceGet": (c_int, POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (c_int, POINTER(c_int), c_int, c_int),
}


class Description(NamedTuple):
    identity: str
    architecture: int  # 90 for sm_90
    compiler: nvrtc.Compiler
    target: Target


def jax_devices() -> list[jax.Device]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        raise BackendError(
            "JAX has no CUDA device; with an NVIDIA GPU, pip install 'jax[cuda13]'"
        ) from None


@functools.cache
def description() -> Description:
    first = jax_devices()[0]
    driver = native.load_library("libcuda.so.1", _SIGNATURES)

    def ask(function: str, *arguments: int) -> int:
        answer = c_int()
        if status := getattr(driver, function)(answer, *arguments):
            raise BackendError(f"CUDA failed in {function} (error {status})")
        return answer.value

    def attribute(number: int) -> int:
        return ask("cuDeviceGetAttribute", number, ask("cuDeviceGet", first.local_hardware_id))

    limits = map(attribute, (_MULTIPROCESSORS, _THREADS_PER_BLOCK, _SHARED_BYTES_PER_BLOCK))
    version, architecture = ask("cuDriverGetVersion"), 10 * attribute(_MAJOR) + attribute(_MINOR)
    compiler = nvrtc.choose(version // 1000, architecture)  # 12040 is 12.4
    return Description(
        f"{first.device_kind}, CUDA {version}, {compiler}",
        architecture,
        compiler,
        Target(
            next(limits),
            next(limits),
            next(limits),
            has_fast_local=True,
            is_cpu=False,
            has_many_registers=True,
        ),
    )
