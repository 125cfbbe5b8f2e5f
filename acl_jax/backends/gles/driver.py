"""Asks the native side, which owns the EGL contexts, about devices and shaders."""

from __future__ import annotations

import ctypes
from typing import Any

from acl_jax.backends import native
from acl_jax.errors import BackendError


class Description(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("is_software", ctypes.c_int64),
        ("largest_buffer", ctypes.c_int64),  # in bytes
        ("most_groups", ctypes.c_int64),  # in one dispatch
    )


def _call(name: str, *args: Any) -> None:
    function = getattr(native.handlers(), name)
    function.restype = ctypes.c_char_p
    if failure := function(*args):
        raise BackendError(failure.decode(errors="replace"))


def devices() -> list[Description]:
    """GPUs first. The first call opens the driver."""
    found: list[Description] = []
    while True:
        device = Description()
        _call("acl_gles_describe", len(found), ctypes.byref(device))
        if device.name is None:
            return found
        found.append(device)


def build(device: int, source: str) -> None:
    """Builds a shader now, so that a failure is raised while compiling rather than running."""
    _call("acl_gles_build", device, source.encode())
