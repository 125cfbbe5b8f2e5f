"""Where acl_jax keeps files, and how it writes them so that no reader sees half of one."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path

import filelock
from platformdirs.unix import Unix


def cache_directory() -> Path:
    if chosen := os.environ.get("ACL_JAX_CACHE_DIR"):
        return Path(chosen)
    return Unix("acl_jax").user_cache_path  # `~/.cache` on macOS too


def lock_for(path: Path) -> filelock.BaseFileLock:
    """A lock that keeps out other threads and processes that ask for the same path."""
    return filelock.FileLock(path.with_suffix(".lock"))


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces `path` in one step, keeping its permissions. On a failure it stays as it was."""
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(FileNotFoundError):  # before anyone could read the data
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
