"""Compiles programs with NVRTC, which JAX's CUDA packages bring along."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import logging
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from acl_jax.backends.abi import native
from acl_jax.backends.gpu import binaries
from acl_jax.backends.gpu.program import Program
from acl_jax.errors import BackendError

_OPTIONS = (
    "--device-as-default-execution-space",
    "--fmad=false",  # bin edges must round as other back ends' do, so only `fma` fuses
    "--ftz=true",  # denormals are zero, as on the other back ends
    "--disable-warnings",
)
_SIGNATURES: native.Signatures = {
    "nvrtcVersion": (c_int, POINTER(c_int), POINTER(c_int)),
    "nvrtcGetNumSupportedArchs": (c_int, POINTER(c_int)),
    "nvrtcGetSupportedArchs": (c_int, POINTER(c_int)),
    "nvrtcCreateProgram": (c_int, POINTER(c_void_p), c_char_p, c_char_p, c_int, c_void_p, c_void_p),
    "nvrtcCompileProgram": (c_int, c_void_p, c_int, POINTER(c_char_p)),
    "nvrtcGetProgramLogSize": (c_int, c_void_p, POINTER(c_size_t)),
    "nvrtcGetProgramLog": (c_int, c_void_p, c_char_p),
    "nvrtcGetCUBINSize": (c_int, c_void_p, POINTER(c_size_t)),
    "nvrtcGetCUBIN": (c_int, c_void_p, c_char_p),
    "nvrtcDestroyProgram": (c_int, POINTER(c_void_p)),
}
_TURING = 75  # the oldest architecture that CUDA 13 builds for
_log = logging.getLogger("acl_jax")


def _candidates() -> Iterator[list[str]]:
    """For each place where NVRTC may be: the libraries to load, with NVRTC itself last."""
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        for file in sorted(Path(root).glob("*/lib/libnvrtc.so.*")):
            yield [*map(str, file.parent.glob("libnvrtc-builtins.so.*")), str(file)]
    yield from ([f"libnvrtc.so{version}"] for version in (".13", ".12", ""))


class Compiler(NamedTuple):
    """One installed version of NVRTC."""

    library: ctypes.CDLL
    major: int
    minor: int
    architectures: tuple[int, ...]  # that it builds for, such as 90 for sm_90

    def __str__(self) -> str:
        return f"NVRTC {self.major}.{self.minor}"


def installed() -> Iterator[Compiler]:
    """Loads each version of NVRTC in turn, those in Python packages first."""
    for *builtins, file in _candidates():
        try:
            for each in builtins:
                ctypes.CDLL(each)
            library = native.load_library(file, _SIGNATURES)
        except (OSError, AttributeError):  # it is not there, or too old to have these functions
            continue
        major, minor, count = c_int(), c_int(), c_int()
        library.nvrtcVersion(major, minor)
        library.nvrtcGetNumSupportedArchs(count)
        library.nvrtcGetSupportedArchs(architectures := (c_int * count.value)())
        yield Compiler(library, major.value, minor.value, tuple(architectures))


def choose(driver_major: int, architecture: int) -> Compiler:
    """The first NVRTC that builds for the GPU, and is no newer than the driver's CUDA."""
    unfit = {}
    for compiler in installed():
        if architecture not in compiler.architectures:
            unfit[str(compiler)] = f"cannot build for sm_{architecture}"
        elif compiler.major > driver_major:
            unfit[str(compiler)] = f"is too new for a driver of CUDA {driver_major}"
        else:
            return compiler
    found = " and ".join(f"{name} {why}" for name, why in unfit.items()) or "NVRTC was not found"
    suffix = "-cu12" if driver_major < 13 or architecture < _TURING else ""
    raise BackendError(f"{found}; pip install nvidia-cuda-nvrtc{suffix}")


@functools.cache
def cubin(compiler: Compiler, program: Program, architecture: int) -> bytes:
    source, options = program.source("cuda"), (*_OPTIONS, f"--gpu-architecture=sm_{architecture}")
    path = binaries.path_for(program.file, str(compiler), source, options)
    if binary := binaries.read(path):
        return binary
    _log.info("building CUDA program %s", program)
    binaries.write(path, binary := _compile(compiler, program.file, source, options))
    return binary


def _compile(compiler: Compiler, file: str, source: str, options: tuple[str, ...]) -> bytes:
    nvrtc, handle = compiler.library, c_void_p()

    def fetch(what: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(handle, size)
        getattr(nvrtc, f"nvrtcGet{what}")(handle, text := ctypes.create_string_buffer(size.value))
        return text.raw

    name = f"{file}.cl"
    if nvrtc.nvrtcCreateProgram(handle, source.encode(), name.encode(), 0, None, None):
        raise BackendError(f"{compiler} could not read {name}")
    try:
        listed = (c_char_p * len(options))(*map(str.encode, options))
        if nvrtc.nvrtcCompileProgram(handle, len(options), listed):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise BackendError(f"{compiler} could not build {name}: {log}")
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
