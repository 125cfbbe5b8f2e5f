"""Builds OpenCL programs, and keeps their binaries on disk.

A cache file is the magic line, which holds the format's version, the SHA-256 of the binary, and
the binary. Its name is a digest of the source, the options, the device and the driver. A file
that cannot be used is built again and replaced.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import logging
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from acl_jax.backends import native
from acl_jax.backends.opencl.devices import Session, digest, lock
from acl_jax.errors import BackendError
from acl_jax.storage import cache_directory, write_atomically

_MAGIC = b"acl_jax OpenCL program 1\n"
_log = logging.getLogger("acl_jax")


class Program(NamedTuple):
    """A file in `kernels/opencl` and its macros. Values are our own numbers and type names."""

    file: str
    macros: tuple[tuple[str, int | str], ...]

    @property
    def source(self) -> str:
        folder = native.directory() / "opencl"
        return "\n".join((folder / f"{name}.cl").read_text() for name in ("common", self.file))

    @property
    def options(self) -> str:
        return " ".join(f"-D{name}={value}" for name, value in self.macros)


class BuiltKernel(NamedTuple):
    key: int
    largest_group: int
    handle: Any


def built_kernel(session: Session, program: Program, name: str) -> BuiltKernel:
    with lock:
        return _built_kernel(session, program, name)


@functools.cache
def _built_kernel(session: Session, program: Program, name: str) -> BuiltKernel:
    cl = session.cl
    handle = cl.Kernel(_built_program(session, program), name)
    limit = handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, session.device)
    key = digest(program.source, program.options, name)
    native.handlers().acl_opencl_add_kernel(
        ctypes.c_int64(session.key), ctypes.c_int64(key), ctypes.c_void_p(handle.int_ptr)
    )
    return BuiltKernel(key, min(limit, session.device.max_work_item_sizes[0]), handle)


@functools.cache
def _built_program(session: Session, program: Program) -> Any:
    cl, source = session.cl, program.source
    name = hashlib.sha256(repr((session.identity, source, program.options)).encode()).hexdigest()
    path = cache_directory() / "programs" / f"{program.file}-{name[:32]}.bin"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        if binary := _read(path):
            with contextlib.suppress(cl.Error):
                return cl.Program(session.context, [session.device], [binary]).build(
                    program.options
                )
        _log.info("building OpenCL program %s %s", program.file, program.options)
        try:
            built = cl.Program(session.context, source).build(program.options, cache_dir=False)
        except cl.Error as error:
            raise BackendError(
                f"{session.identity[0]} could not build {program.file}.cl: {error}"
            ) from None
    _write(path, bytes(built.binaries[0]))
    return built


def _read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    binary = data[len(_MAGIC) + 32 :]
    return binary if data.startswith(_MAGIC + hashlib.sha256(binary).digest()) else None


def _write(path: Path, binary: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _MAGIC + hashlib.sha256(binary).digest() + binary)
    except OSError as error:
        _log.warning("OpenCL programs are not being cached (%s); set ACL_JAX_CACHE_DIR", error)
