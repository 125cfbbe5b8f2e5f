"""Keeps built programs on disk.

A file is the magic line, which holds the format's version, the SHA-256 of the binary, and the
binary. Its name is a digest of the source and of whatever built it. A file that cannot be used is
built again and replaced.
"""

from __future__ import annotations

import hashlib
import logging
from pathlib import Path

from acl_jax.storage import cache_directory, write_atomically

_MAGIC = b"acl_jax OpenCL program 1\n"
_log = logging.getLogger("acl_jax")


def path_for(file: str, *ingredients: object) -> Path:
    name = hashlib.sha256(repr(ingredients).encode()).hexdigest()
    return cache_directory() / "programs" / f"{file}-{name[:32]}.bin"


def read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    binary = data[len(_MAGIC) + 32 :]
    return binary if data.startswith(_MAGIC + hashlib.sha256(binary).digest()) else None


def write(path: Path, binary: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _MAGIC + hashlib.sha256(binary).digest() + binary)
    except OSError as error:
        _log.warning("GPU programs are not being cached (%s); set ACL_JAX_CACHE_DIR", error)
