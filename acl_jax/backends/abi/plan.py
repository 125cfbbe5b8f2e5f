"""The words that the handlers read, and the arithmetic that every planner needs."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable

import numpy as np


def encode(values: Iterable[object]) -> np.ndarray:
    """Joins integers into int64 words, flattening lists. For structs, see `declarations`."""
    return np.frombuffer(b"".join(map(_words, values)), np.int64)


def _words(value: object) -> bytes:
    if isinstance(value, np.ndarray) and value.dtype == np.int64:
        return value.tobytes()
    if isinstance(value, (list, tuple)):
        return b"".join(map(_words, value))
    return np.int64(operator.index(value)).tobytes()  # type: ignore[arg-type]


def counted_words(data: bytes) -> np.ndarray:
    """What `PlanReader::list` reads: a count, and that many words, padded with zeros."""
    count = ceil_div(len(data), 8)
    return encode([count, np.frombuffer(data.ljust(8 * count, b"\0"), np.int64)])


def digest(*parts: object) -> int:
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
