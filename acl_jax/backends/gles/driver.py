"""Asks the native side, which owns the EGL contexts, about devices and shaders."""

from __future__ import annotations

import functools
import json
import subprocess
import sys

from acl_jax.backends.abi import native
from acl_jax.backends.gles import listing
from acl_jax.errors import BackendError

_LISTING_SECONDS = 60


def devices() -> list[listing.Description]:
    """GPUs first. The first call opens the driver."""
    found, failure = listing.describe(native.handlers())
    if failure:
        raise BackendError(failure)
    return found


@functools.cache
def listed() -> list[tuple[str, bool]]:
    """Each device's name and whether it is software, without opening the driver in this process."""
    command = [sys.executable, "-I", listing.__file__, str(native.directory() / native.HANDLERS)]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=_LISTING_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        raise BackendError(f"the OpenGL ES driver did not list its devices: {error}") from error
    found, failure = json.loads(done.stdout.splitlines()[-1])
    if failure:
        raise BackendError(failure)
    return found


def build(device: int, source: str) -> None:
    """Builds a shader now, so that a failure is raised while compiling rather than running."""
    if failure := native.handlers().acl_gles_build(device, source.encode()):
        raise BackendError(failure.decode(errors="replace"))
