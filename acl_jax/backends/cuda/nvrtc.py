"""Compiles programs with NVRTC, which JAX's CUDA packages bring along."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import logging
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from acl_jax.backends.abi import native
from acl_jax.backends.gpu import binaries
from acl_jax.backends.gpu.program import Program
from acl_jax.errors import BackendError

# Bin edges must round as other back ends' do, so a multiply and an add fuse only by asking.
_OPTIONS = (
    "--device-as-default-execution-space",
    "--fmad=false",
    "--ftz=true",
    "--disable-warnings",
)
_SIGNATURES: native.Signatures = {
    "nvrtcVersion": (c_int, POINTER(c_int), POINTER(c_int)),
    "nvrtcCreateProgram": (c_int, POINTER(c_void_p), c_char_p, c_char_p, c_int, c_void_p, c_void_p),
    "nvrtcCompileProgram": (c_int, c_void_p, c_int, POINTER(c_char_p)),
    "nvrtcGetProgramLogSize": (c_int, c_void_p, POINTER(c_size_t)),
    "nvrtcGetProgramLog": (c_int, c_void_p, c_char_p),
    "nvrtcGetCUBINSize": (c_int, c_void_p, POINTER(c_size_t)),
    "nvrtcGetCUBIN": (c_int, c_void_p, c_char_p),
    "nvrtcDestroyProgram": (c_int, POINTER(c_void_p)),
}
_log = logging.getLogger("acl_jax")


def _candidates() -> Iterator[list[str]]:
    """For each place where NVRTC may be: the libraries to load, with NVRTC itself last."""
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        for file in sorted(Path(root).glob("*/lib/libnvrtc.so.*")):
            yield [*map(str, file.parent.glob("libnvrtc-builtins.so.*")), str(file)]
    yield from ([f"libnvrtc.so{version}"] for version in (".13", ".12", ""))


@functools.cache
def library() -> ctypes.CDLL:
    for *builtins, file in _candidates():
        with contextlib.suppress(OSError):
            for each in builtins:
                ctypes.CDLL(each)
            return native.load_library(file, _SIGNATURES)
    raise BackendError("NVRTC was not found; pip install nvidia-cuda-nvrtc, or 'jax[cuda13]'")


def version() -> str:
    major, minor = c_int(), c_int()
    library().nvrtcVersion(major, minor)
    return f"NVRTC {major.value}.{minor.value}"


@functools.cache
def cubin(program: Program, architecture: str) -> bytes:
    source, options = program.source("cuda"), (*_OPTIONS, f"--gpu-architecture={architecture}")
    path = binaries.path_for(program.file, version(), source, options)
    if binary := binaries.read(path):
        return binary
    _log.info("building CUDA program %s", program)
    binaries.write(path, binary := _compile(program.file, source, options))
    return binary


def _compile(file: str, source: str, options: tuple[str, ...]) -> bytes:
    nvrtc, handle = library(), c_void_p()

    def fetch(what: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(handle, size)
        getattr(nvrtc, f"nvrtcGet{what}")(handle, text := ctypes.create_string_buffer(size.value))
        return text.raw

    name = f"{file}.cl"
    if nvrtc.nvrtcCreateProgram(handle, source.encode(), name.encode(), 0, None, None):
        raise BackendError(f"{version()} could not read {name}")
    try:
        listed = (c_char_p * len(options))(*map(str.encode, options))
        if nvrtc.nvrtcCompileProgram(handle, len(options), listed):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise BackendError(f"{version()} could not build {name}: {log}")
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
