"""Finds OpenCL devices and opens them, the first time that one is asked for."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from acl_jax.backends.abi import native
from acl_jax.backends.abi.plan import digest
from acl_jax.backends.gpu.target import Target
from acl_jax.errors import BackendError

if TYPE_CHECKING:
    import pyopencl

_REMEDY = (
    "install your GPU's newest OpenCL driver (Mesa's rusticl also needs RUSTICL_ENABLE set to the "
    "GPU's driver, such as iris or radeonsi), or a CPU one: Debian's pocl-opencl-icd, or "
    "`pip install 'pyopencl[pocl]'`"
)
_POCL = "Portable Computing Language"
_OLDEST_RUSTICL = 23  # Mesa 22's damages the heap, so that even checking it is not safe
_NVIDIA = 0x10DE  # its number as a vendor
_T = TypeVar("_T")
_log = logging.getLogger("acl_jax")
lock = threading.RLock()  # two threads may lower at once


@dataclasses.dataclass(frozen=True, eq=False)
class Driver:
    cl: ModuleType  # pyopencl, which is imported only when it is needed
    devices: tuple[pyopencl.Device, ...]  # those that can be used first, and among those the GPUs
    process: int


def _import_pyopencl() -> ModuleType:
    """Imports it with its own cache off, which is under HOME and fails if that is read-only."""
    is_set = "PYOPENCL_NO_CACHE" in os.environ
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")  # which is read once, on import
    try:
        return importlib.import_module("pyopencl")
    except ImportError as error:
        raise BackendError(f"pyopencl cannot be imported ({error}); pip install pyopencl") from None
    finally:
        if not is_set:
            del os.environ["PYOPENCL_NO_CACHE"]


@functools.cache
def _open_driver() -> Driver:
    cl = _import_pyopencl()
    platforms = _listed(cl, cl.get_platforms)
    found: dict[int, pyopencl.Device] = {}  # a platform can be listed twice
    for platform in platforms:
        found |= {d.int_ptr: d for d in _listed(cl, platform.get_devices) if d.available}
    if not found:
        raise BackendError(_why_no_device({platform.name.strip() for platform in platforms}))
    if not native.handlers().acl_opencl_load(os.fsencode(cl._cl.__file__)):
        raise BackendError(f"pyopencl's OpenCL loader lacks functions of OpenCL 1.2; {_REMEDY}")
    ordered = sorted(
        found.values(), key=lambda d: (bool(why_unusable(d)), not d.type & cl.device_type.GPU)
    )
    for device in ordered[1:]:
        if device.type & cl.device_type.GPU and not ordered[0].type & cl.device_type.GPU:
            _log.warning("%s is passed over: %s", describe(device), why_unusable(device))
    return Driver(cl, tuple(ordered), os.getpid())


def _why_no_device(platforms: set[str]) -> str:
    if _POCL in platforms:
        return (
            "no OpenCL device was found. PoCL is installed, but offers none, as when it cannot "
            "write its cache; set POCL_CACHE_DIR to a folder that it can write"
        )
    installed = f" by {' or '.join(sorted(platforms))}" if platforms else ""
    return f"no OpenCL device was found{installed}; {_REMEDY}"


def why_unusable(device: pyopencl.Device) -> str | None:
    """Why our kernels cannot run on the device, from what its driver says about it."""
    if _version(device.version) < (1, 2):
        return f"it has {device.version.strip()}, and the kernels need OpenCL 1.2"
    if not device.compiler_available:
        return "its driver has no compiler"
    if "EMBEDDED" in device.profile and "cles_khr_int64" not in device.extensions.split():
        return "it has no 64-bit integers"
    if device.platform.name == "rusticl" and _version(device.driver_version) < (_OLDEST_RUSTICL,):
        return f"Mesa {device.driver_version.strip()} computes wrong answers and damages memory"
    return None


def _version(text: str) -> tuple[int, ...]:
    """The first two numbers in it."""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _listed(cl: ModuleType, query: Callable[[], Sequence[_T]]) -> list[_T]:
    try:
        return list(query())
    except cl.Error:  # how OpenCL says that a list is empty
        return []


def driver() -> Driver:
    if _open_driver.cache_info().currsize and _open_driver().process != os.getpid():
        raise BackendError(
            "OpenCL was opened before this process was forked, and its driver does not survive "
            "that; use the 'spawn' start method, or fork before the first OpenCL call"
        )
    with lock:
        return _open_driver()


def describe(device: pyopencl.Device) -> str:
    return f"{device.name.strip()}, {device.platform.name.strip()}"


def identify(device: pyopencl.Device) -> str:
    """The device and its driver, as stored files name them."""
    return f"{describe(device)}, {device.version.strip()}, {device.driver_version.strip()}"


def find(request: str) -> int:
    """The index of the device with this number, or with this text in its name or vendor."""
    devices = driver().devices
    for index, device in enumerate(devices):
        text = f"{describe(device)} {device.vendor} {device.platform.version}".lower()
        if request == str(index) or (not request.isdigit() and request.lower() in text):
            if why := why_unusable(device):
                raise BackendError(f"{describe(device)} cannot be used: {why}; {_REMEDY}")
            return index
    known = "; ".join(f"opencl:{i} is {describe(device)}" for i, device in enumerate(devices))
    raise BackendError(f"no OpenCL device matches {request!r} ({known}); pick one, or {_REMEDY}")


class Session:
    """An open device. It lives as long as the process, because compiled programs refer to it."""

    def __init__(self, index: int) -> None:
        cl, device = self.cl, self.device = driver().cl, driver().devices[index]
        self.name = describe(device)
        self.identity = identify(device)
        self.key = digest(self.identity, index)
        self.shares_host_memory = bool(device.host_unified_memory)
        self.has_doubles = "cl_khr_fp64" in device.extensions.split()
        self.target = Target(
            units=device.max_compute_units,
            largest_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_bytes=device.local_mem_size,
            has_fast_local=device.local_mem_type == cl.device_local_mem_type.LOCAL,
            is_cpu=not device.type & cl.device_type.GPU,
            has_many_registers=device.vendor_id == _NVIDIA,
        )
        is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", "-cl-denorms-are-zero"]
        options += ["-cl-fp32-correctly-rounded-divide-sqrt"] if is_exact else []
        options += ["-DHAS_FMA"] if device.vendor_id == _NVIDIA else []
        self.build_options = " ".join(options)
        try:
            self.context = self.cl.Context([self.device])
            self.queue = self.cl.CommandQueue(self.context)
        except self.cl.Error as error:
            raise BackendError(f"cannot open {self.name}: {error}") from None
        native.handlers().acl_opencl_add_device(self.key, self.context.int_ptr, self.queue.int_ptr)


_sessions = functools.cache(Session)


def session(device: str) -> Session:
    driver()
    with lock:
        return _sessions(int(device))
