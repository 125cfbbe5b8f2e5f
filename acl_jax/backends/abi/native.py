"""Finds the compiled libraries and kernel sources, and registers handlers with XLA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Iterable, Mapping
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import jax

from acl_jax import compat
from acl_jax.errors import BackendError

HANDLERS = "acl_lowering.so"

# For each C function: the type of its result, or None, and then those of its arguments.
Signatures = Mapping[str, tuple[type | None, *tuple[type, ...]]]
KernelBuilder = ctypes.CFUNCTYPE(None, c_char_p)

# `acl_gles_describe` is declared in gles/listing.py, which also runs without this package.
_SIGNATURES: Signatures = {
    "acl_jaxlib_version": (c_char_p,),
    "acl_set_build": (None, c_int64),
    "acl_checksum": (c_int64, c_char_p, c_size_t),
    "acl_hold": (c_void_p, c_int64, c_void_p, c_int64),
    "acl_release": (None, c_void_p),
    "acl_held_count": (c_int64,),
    "acl_now": (c_int64,),
    "acl_take_laps": (c_int64, c_void_p, c_int64),
    "acl_cpu_has": (c_int, c_char_p),
    "acl_cpu_install": (None, c_int, c_void_p),
    "acl_cpu_kernel_name": (c_char_p, c_int),
    "acl_cpu_run": (c_int, c_void_p, c_void_p),
    "acl_opencl_load": (c_int, c_char_p),
    "acl_opencl_set_builder": (None, KernelBuilder),
    "acl_opencl_add_device": (None, c_int64, c_void_p, c_void_p),
    "acl_opencl_add_kernel": (None, c_int64, c_int64, c_void_p),
    "acl_opencl_hold": (c_void_p, c_int64, c_int64, c_void_p, c_int64),
    "acl_opencl_claim_arena": (c_void_p, c_int64, c_int64),
    "acl_opencl_allocated_bytes": (c_int64,),
    "acl_pjrt_set_hooks": (None, c_void_p),
    "acl_pjrt_add_device": (c_void_p, c_int, c_char_p),
    "acl_pjrt_open": (None, c_void_p, c_int64, c_int64, c_int64, c_int),
    "acl_pjrt_finish": (c_char_p, c_void_p, c_void_p, c_void_p, c_int64),
    "acl_pjrt_take_retired": (c_int64,),
    "acl_pjrt_drain": (None,),
    "acl_gles_build": (c_char_p, c_int, c_char_p),
}


def load_library(path: str | Path, signatures: Signatures) -> ctypes.CDLL:
    """Opens a shared library, whose listed functions then take and return plain Python values."""
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def directory() -> Path:
    """Where the build put the native files: in the package, or beside an editable install."""
    if chosen := os.environ.get("ACL_JAX_NATIVE_DIR"):  # for `make sanitize`
        return Path(chosen)
    candidates = [Path(__file__).parents[2] / "_native"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        installed = importlib.metadata.distribution("acl_jax").locate_file("acl_jax/_native")
        candidates.append(Path(str(installed)))
    for candidate in candidates:
        if (candidate / HANDLERS).exists():
            return candidate
    raise BackendError(
        f"acl_jax's native code is not built (no {HANDLERS} in {candidates[0]}); "
        "run `pip install .` or `make build` in the checkout"
    )


@functools.cache
def fingerprint() -> int:
    """Tells this build's libraries and kernel sources from those of any other."""
    summed = hashlib.sha256()
    for file in sorted(directory().rglob("*")):
        if file.suffix in (".so", ".cl", ".comp"):
            summed.update(file.read_bytes())
    return int.from_bytes(summed.digest()[:8], signed=True)


@functools.cache
def handlers() -> ctypes.CDLL:
    library = load_library(directory() / HANDLERS, _SIGNATURES)
    compat.require_jaxlib(library.acl_jaxlib_version().decode())
    library.acl_set_build(fingerprint())
    return library


def register_targets(targets: Iterable[str], platform: str = "cpu", **stages: str) -> None:
    """One handler serves many targets, whose names make compiled programs and profiles readable."""
    bundle = {stage: jax.ffi.pycapsule(getattr(handlers(), name)) for stage, name in stages.items()}
    for target in targets:
        jax.ffi.register_ffi_target(target, bundle, platform=platform)
