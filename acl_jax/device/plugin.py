"""Gives JAX the plugin in `lowering/pjrt`, and answers that plugin's calls to Python."""

from __future__ import annotations

import atexit
import concurrent.futures
import ctypes
import functools
import itertools
import logging
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import numpy as np

from acl_jax import compat
from acl_jax.backends.abi import native
from acl_jax.backends.opencl import devices
from acl_jax.backends.opencl.programs import build_kernel, plan_then_build
from acl_jax.backends.opencl.verdicts import trusted_session
from acl_jax.core.backend import choose
from acl_jax.core.choice import Choice
from acl_jax.core.fallbacks import Fallbacks
from acl_jax.device import kept
from acl_jax.device.compiler import HOST_WORK, compile_program
from acl_jax.device.host import HostWork, plain_jax
from acl_jax.device.reading import Reader
from acl_jax.errors import BackendError, ValidationError
from acl_jax.tensor.arguments import entry_point

_lock = threading.RLock()
_devices: dict[int, int] = {}  # the address of each in the plugin
_host_work: dict[int, list[HostWork]] = {}  # of each program that is still in use
_program_numbers = itertools.count(1)
_fallbacks = Fallbacks()
_errors: dict[int, ctypes.Array[ctypes.c_char]] = {}  # each thread's last


@entry_point
def jax_device(name: str = "opencl") -> jax.Device:
    """An OpenCL device as a `jax.Device`, for `jax.device_put` and `jax.default_device`.

    `name` picks one as `backend=` does: "opencl", "opencl:1" or "opencl:mali". Afterwards
    `jax.devices("opencl")` lists them all. JAX's default device stays as it is.
    """
    if not isinstance(name, str) or name.partition(":")[0].strip().lower() != kept.PLATFORM:
        raise ValidationError(f'name must be "opencl", or start with "opencl:"; got {name!r}')
    number = int(choose(name).device)
    jax.devices()  # so that JAX starts with its own choice of platforms
    register()
    compat.start_platforms("cpu", kept.PLATFORM)
    return next(device for device in jax.devices(kept.PLATFORM) if device.id == number)


def register() -> None:
    """Makes the platform known to JAX."""
    with _lock:
        _register()


@functools.cache
def _register() -> None:
    library = native.handlers()
    compat.register_platform(
        kept.PLATFORM, str(native.directory() / native.HANDLERS), _list_devices
    )
    kept.register_lowerings()
    library.acl_pjrt_set_hooks(ctypes.byref(_HOOKS))
    atexit.register(library.acl_pjrt_drain)


def _list_devices() -> None:
    """Called when JAX makes the client."""
    choose(kept.PLATFORM)  # raises the reason if the first cannot be used
    for number, device in enumerate(devices.driver().devices):
        if number not in _devices and not devices.why_unusable(device):
            kind = devices.describe(device).encode()
            _devices[number] = native.handlers().acl_pjrt_add_device(number, kind)


def _open(number: int) -> None:
    session = _apart_from_caller(trusted_session, str(number))
    limits = session.device.global_mem_size, session.device.max_mem_alloc_size
    with _lock:
        native.handlers().acl_pjrt_open(
            _devices[number], session.key, *limits, session.shares_host_memory
        )


def _compile(request: int, code: int, size: int, options: int, options_size: int) -> None:
    number, assignment = compat.only_device(ctypes.string_at(options, options_size))
    _apart_from_caller(_compile_for, number, assignment, ctypes.string_at(code, size), request)


def _compile_for(number: int, assignment: bytes, text: bytes, request: int) -> None:
    library, session = native.handlers(), trusted_session(str(number))
    while retired := library.acl_pjrt_take_retired():
        _host_work.pop(retired, None)
    choice = Choice(kept.PLATFORM, str(number), fallbacks=_fallbacks)
    reader = Reader(text, choice)
    plan = functools.partial(compile_program, reader.trace(), choice)
    code, slots = plan_then_build(session, plan, lambda planned: planned[0].launches)
    results, tables, program = reader.results(), code.tables, next(_program_numbers)
    lists = (
        assignment,
        reader.donated(),
        [each.number for each in results],
        [len(each.shape) for each in results],
        [length for each in results for length in each.shape],
        [word for table in tables for word in (table.ctypes.data, table.nbytes)],
        code.words(slots[: len(results)], lambda x: build_kernel(session, x.program, x.kernel).key),
    )
    words = np.array([program, *(word for each in lists for word in (len(each), *each))], np.int64)
    _host_work[program] = code.host_work
    if error := library.acl_pjrt_finish(request, _devices[number], words.ctypes.data, len(words)):
        raise BackendError(error.decode())


def _apart_from_caller(function: Callable[..., Any], *args: Any) -> Any:
    """Runs it on a new thread, which is in none of the caller's traces, meshes and settings."""

    def run() -> Any:
        with plain_jax():
            return function(*args)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _hook(function: Callable[..., None], *arguments: type) -> Any:
    """A C function that returns null, or the text of what was raised."""

    def call(*args: Any) -> int | None:
        try:
            function(*args)
        except BaseException as error:  # nothing can be raised through JAX's own frames
            logging.getLogger("acl_jax").debug("the OpenCL device failed", exc_info=True)
            text = f"{type(error).__name__}: {error}".encode(errors="replace")
            _errors[threading.get_ident()] = held = ctypes.create_string_buffer(text)
            return ctypes.addressof(held)
        return None

    return CFUNCTYPE(c_void_p, *arguments)(call)


_FUNCTIONS = (
    _hook(_open, c_int),
    _hook(_compile, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t),
    _hook(lambda number, arrays: HOST_WORK[number].run(arrays), c_int64, POINTER(c_void_p)),
)
_HOOKS = (c_void_p * len(_FUNCTIONS))(*(ctypes.cast(each, c_void_p) for each in _FUNCTIONS))
