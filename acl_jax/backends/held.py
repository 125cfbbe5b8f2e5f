"""Hands large constants to native code, outside the compiled program; see `lowering/held.h`."""

from __future__ import annotations

import ctypes
import hashlib
import os
import weakref
from typing import Any

import numpy as np

from acl_jax.backends import native

_WORTH_HOLDING = 128 << 10  # bytes


class Held:
    def __init__(self, array: np.ndarray) -> None:
        contents, library = (
            np.ascontiguousarray(array).reshape(-1).view(np.uint8),
            native.handlers(),
        )
        self.digest = int.from_bytes(hashlib.sha256(contents.data).digest()[:8], signed=True)
        library.acl_hold.argtypes = ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
        library.acl_hold.restype = ctypes.c_void_p
        reference = library.acl_hold(self.digest, contents.ctypes.data, contents.nbytes)
        if not reference:
            raise MemoryError(f"acl_jax: no memory for {contents.nbytes} bytes of weights")
        weakref.finalize(self, library.acl_release, ctypes.c_void_p(reference))


def is_worth_holding(operand: Any) -> bool:
    """`ACL_JAX_EMBED_WEIGHTS=1` keeps constants in the program, so that it can be serialized."""
    is_large = isinstance(operand, np.ndarray) and operand.nbytes >= _WORTH_HOLDING
    return is_large and os.environ.get("ACL_JAX_EMBED_WEIGHTS", "") in ("", "0")
