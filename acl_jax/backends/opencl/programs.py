"""Builds OpenCL programs, and files their kernels with the handler."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from typing import TYPE_CHECKING, NamedTuple

from acl_jax.backends.abi import native
from acl_jax.backends.abi.plan import digest
from acl_jax.backends.gpu import binaries
from acl_jax.backends.gpu.program import Program
from acl_jax.backends.opencl.devices import Session, lock
from acl_jax.errors import BackendError

if TYPE_CHECKING:
    import pyopencl

_log = logging.getLogger("acl_jax")


class BuiltKernel(NamedTuple):
    key: int
    largest_group: int
    handle: pyopencl.Kernel


def build_kernel(session: Session, program: Program, name: str) -> BuiltKernel:
    with lock:
        return _build_kernel(session, program, name)


@functools.cache
def _build_kernel(session: Session, program: Program, name: str) -> BuiltKernel:
    cl = session.cl
    handle = cl.Kernel(build_program(session, program), name)
    limit = handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, session.device)
    key = digest(program.source("opencl"), name)
    native.handlers().acl_opencl_add_kernel(session.key, key, handle.int_ptr)
    return BuiltKernel(key, min(limit, session.target.largest_group), handle)


@functools.cache
def build_program(session: Session, program: Program) -> pyopencl.Program:
    cl, source, options = session.cl, program.source("opencl"), session.build_options
    path = binaries.path_for(program.file, session.identity, source, options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        if binary := binaries.read(path):
            with contextlib.suppress(cl.Error):
                return cl.Program(session.context, [session.device], [binary]).build(options)
        _log.info("building OpenCL program %s", program)
        try:
            built = cl.Program(session.context, source).build(options, cache_dir=False)
        except cl.Error as error:
            raise BackendError(
                f"{session.identity} could not build {program.file}.cl: {error}"
            ) from None
    binaries.write(path, bytes(built.binaries[0]))
    return built
