"""Finds the compiled libraries and kernel sources, and registers handlers with XLA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Iterable
from pathlib import Path

import jax

from acl_jax.core import compat
from acl_jax.errors import BackendError

HANDLERS = "acl_lowering.so"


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
    library = ctypes.CDLL(str(directory() / HANDLERS))
    library.acl_jaxlib_version.restype = ctypes.c_char_p
    compat.require_jaxlib(library.acl_jaxlib_version().decode())
    library.acl_set_build(ctypes.c_int64(fingerprint()))
    return library


def register_targets(targets: Iterable[str], platform: str = "cpu", **stages: str) -> None:
    """One handler serves many targets, whose names make compiled programs and profiles readable."""
    bundle = {stage: jax.ffi.pycapsule(getattr(handlers(), name)) for stage, name in stages.items()}
    for target in targets:
        jax.ffi.register_ffi_target(target, bundle, platform=platform)
