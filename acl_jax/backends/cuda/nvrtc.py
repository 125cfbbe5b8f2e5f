"""Compiles programs with NVRTC, which JAX's CUDA packages bring along."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import logging
from collections.abc import Iterator
from pathlib import Path

from acl_jax.backends.gpu import binaries
from acl_jax.backends.gpu.program import Program
from acl_jax.errors import BackendError

# Bin edges must round as other back ends' do, so a multiply and an add fuse only by asking.
_OPTIONS = ("--device-as-default-execution-space", "--fmad=false", "--disable-warnings")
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
    for files in _candidates():
        with contextlib.suppress(OSError):
            return [ctypes.CDLL(file) for file in files][-1]
    raise BackendError("NVRTC was not found; pip install nvidia-cuda-nvrtc, or 'jax[cuda13]'")


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"NVRTC {major.value}.{minor.value}"


@functools.cache
def cubin(program: Program, architecture: str) -> bytes:
    source, options = program.source("cuda"), (*_OPTIONS, f"--gpu-architecture={architecture}")
    path = binaries.path_for(program.file, version(), source, options)
    if binary := binaries.read(path):
        return binary
    _log.info("building CUDA program %s", program)
    binaries.write(path, binary := _compiled(program.file, source, options))
    return binary


def _compiled(file: str, source: str, options: tuple[str, ...]) -> bytes:
    nvrtc, handle = library(), ctypes.c_void_p()

    def fetched(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(handle, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(handle, text := ctypes.create_string_buffer(size.value))
        return text.raw

    name = f"{file}.cl"
    if nvrtc.nvrtcCreateProgram(
        ctypes.byref(handle), source.encode(), name.encode(), 0, None, None
    ):
        raise BackendError(f"{version()} could not read {name}")
    try:
        listed = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if nvrtc.nvrtcCompileProgram(handle, len(options), listed):
            log = fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise BackendError(f"{version()} could not build {name}: {log}")
        return fetched("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(handle))
