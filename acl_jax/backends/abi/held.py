"""Hands large constants to `lowering/common/held.h`, which keeps them outside the executable."""

from __future__ import annotations

import hashlib
import weakref
from typing import Any

import numpy as np

from acl_jax.backends.abi import native
from acl_jax.backends.abi.plan import as_bytes
from acl_jax.tensor.arguments import environment_flag

WORTH_HOLDING = 128 << 10  # bytes


class Reference:
    """Owns a native reference to something held."""

    def __init__(self, address: int) -> None:
        weakref.finalize(self, native.handlers().acl_release, address)


class Held(Reference):
    def __init__(self, array: np.ndarray) -> None:
        contents, library = as_bytes(array), native.handlers()
        self.digest = int.from_bytes(hashlib.sha256(contents.data).digest()[:8], signed=True)
        reference = library.acl_hold(self.digest, contents.ctypes.data, contents.nbytes)
        if not reference:
            raise MemoryError(f"acl_jax: no memory for {contents.nbytes} bytes of weights")
        super().__init__(reference)


def embeds_weights() -> bool:
    """`ACL_JAX_EMBED_WEIGHTS=1` keeps constants in the program, so that it can be serialized."""
    return environment_flag("ACL_JAX_EMBED_WEIGHTS", False)


def is_worth_holding(operand: Any) -> bool:
    is_large = isinstance(operand, np.ndarray) and operand.nbytes >= WORTH_HOLDING
    return is_large and not embeds_weights()
