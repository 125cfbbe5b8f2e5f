"""Plans as native code reads them: structs whose fields are all eight bytes wide."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def encode(fields: Mapping[str, Any] | Iterable[Any]) -> np.ndarray:
    """The fields in order, nested ones flattened: integers as int64, floats as float64.

    A float32 scalar takes the first half of its field, since not every GPU has float64.
    """
    return np.frombuffer(b"".join(_words(fields)), np.int64)


def _words(value: Any) -> Iterable[bytes]:
    if isinstance(value, bytes):
        yield value.ljust(round_up(len(value), 8), b"\0")
    elif isinstance(value, np.float32):
        yield struct.pack("=f4x", value)
    elif isinstance(value, float):
        yield struct.pack("=d", value)
    elif isinstance(value, (int, np.integer, np.bool_)):
        yield struct.pack("=q", int(value))
    else:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _words(item)


def digest(*parts: Any) -> int:
    """A name for native code that is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], signed=True)


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def fill_pattern(fill: bytes) -> bytes:
    """A `fill` option repeated to sixteen bytes, the size of the widest element."""
    return (fill * 16)[:16] if fill else bytes(16)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
