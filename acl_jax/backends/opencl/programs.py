"""Builds OpenCL programs, and registers their kernels with the handler."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from acl_jax.backends.abi import native
from acl_jax.backends.abi.plan import digest
from acl_jax.backends.gpu import binaries
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import Program
from acl_jax.backends.opencl.devices import Session, lock
from acl_jax.errors import BackendError

if TYPE_CHECKING:
    import pyopencl

_T = TypeVar("_T")
_log = logging.getLogger("acl_jax")


class BuiltKernel(NamedTuple):
    key: int
    largest_group: int
    handle: pyopencl.Kernel


class _Builds(threading.local):
    are_put_off = False


_builds = _Builds()


def largest_group(session: Session, program: Program, name: str) -> int:
    if _builds.are_put_off:
        return session.target.largest_group
    return build_kernel(session, program, name).largest_group


def plan_then_build(
    session: Session, plan: Callable[[], _T], launches_of: Callable[[_T], Sequence[Launch]]
) -> _T:
    """`plan()`, with its programs built side by side afterwards and not one by one on the way.

    It is planned again in the usual way if a built kernel does not allow its work-group.
    """
    _builds.are_put_off = True
    try:
        planned = plan()
    finally:
        _builds.are_put_off = False
    launches = {(x.program, x.kernel, x.group or 1): None for x in launches_of(planned)}
    with lock, _ignoring_warnings(session), ThreadPoolExecutor(os.cpu_count()) as threads:
        programs = dict.fromkeys(program for program, _, _ in launches)
        list(threads.map(functools.partial(build_program, session), programs))
    allowed = (group <= largest_group(session, program, name) for program, name, group in launches)
    return planned if all(allowed) else plan()


def build_kernel(session: Session, program: Program, name: str) -> BuiltKernel:
    with lock:
        return _build_kernel(session, program, name)


@functools.cache
def _build_kernel(session: Session, program: Program, name: str) -> BuiltKernel:
    handle, limit = create_kernel(session, build_program(session, program), name)
    key = digest(program.source("opencl"), name)
    native.handlers().acl_opencl_add_kernel(session.key, key, handle.int_ptr)
    return BuiltKernel(key, limit, handle)


def create_kernel(
    session: Session, built: pyopencl.Program, name: str
) -> tuple[pyopencl.Kernel, int]:
    """The kernel, and its largest work-group. Some drivers, such as Apple's, compile only now."""
    cl = session.cl
    try:
        handle = cl.Kernel(built, name)
        limit = handle.get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, session.device
        )
    except cl.Error as error:
        log = built.get_build_info(session.device, cl.program_build_info.LOG)
        raise BackendError(
            f"{session.identity} could not build {name}: {error}\n{log}".strip()
        ) from None
    except OSError as error:  # the program had imported pyopencl already, with its cache on
        raise BackendError(
            f"pyopencl cannot write its cache ({error}); set PYOPENCL_NO_CACHE=1"
        ) from None
    return handle, min(limit, session.target.largest_group)


@functools.cache
def build_program(session: Session, program: Program) -> pyopencl.Program:
    """Loads the program from the cache on disk, or else compiles it and stores it there."""
    cl, source, options = session.cl, program.source("opencl"), session.build_options
    path = binaries.path_for(program.file, session.identity, source, options)
    if binary := binaries.read(path):
        with contextlib.suppress(cl.Error), _ignoring_warnings(session):
            return cl.Program(session.context, [session.device], [binary]).build(options)
    _log.info("building OpenCL program %s", program)
    built = compile_program(session, program)
    binaries.write(path, bytes(built.binaries[0]))
    return built


def compile_program(session: Session, program: Program) -> pyopencl.Program:
    """Compiles the program from its source, without the cache."""
    try:
        with _ignoring_warnings(session):
            unbuilt = session.cl.Program(session.context, program.source("opencl"))
            return unbuilt.build(session.build_options, cache_dir=False)
    except session.cl.Error as error:
        raise BackendError(
            f"{session.identity} could not build {program.file}.cl: {error}"
        ) from None


def _ignoring_warnings(session: Session) -> warnings.catch_warnings:
    return warnings.catch_warnings(action="ignore", category=session.cl.CompilerWarning)
