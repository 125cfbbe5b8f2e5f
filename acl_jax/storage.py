"""Where acl_jax keeps files, and how it writes them so that no reader sees half of one."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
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
                _copy_permissions(path.stat(), file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, owner, group)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
