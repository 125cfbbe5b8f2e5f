"""The sizes past which a call is refused, before anything of that size is built."""

from __future__ import annotations

import math
import mmap
import os
import resource
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from acl_jax.errors import BackendError, ValidationError

MAX_BYTES = 2**47  # the address space of a process; beyond it XLA's own size arithmetic overflows
MAX_RANK = 64  # NumPy's
LONGEST_EXTENT = 2**31 - 1  # a window, stride, dilation or padding; two multiply within 64 bits
LONGEST_TABLE = 2**24  # the rows of a table that has one for each position along a side
LARGEST_TABLE = 2**25  # its entries
_SLOW_TABLE = 2**21  # rows
MOST_LEVELS = 8  # of a feature pyramid; the kernels hold the same limit
MOST_PARTS = 2**16  # bins or phases along a side, each of which is planned by itself


def most_roi_taps(samples: int, bins: int, length: int) -> int:
    """For a region along one axis. Neighbouring bins share two pixels, or three after rounding."""
    shared = length + 3 * bins + 8
    return min(shared, 2 * samples * bins or shared)


def require_at_most(name: str, values: Iterable[Any], limit: int) -> None:
    """The symbolic sizes of `jax.export` pass."""
    for value in values:
        if isinstance(value, int) and value > limit:
            raise ValidationError(f"{name} must be at most {limit}, got {value}")


def require_addressable(shape: Sequence[Any], dtype: Any) -> None:
    """An empty array counts without its empty axes, because its strides have to fit too."""
    require_at_most("the rank", [len(shape)], MAX_RANK)
    size = math.prod(n for n in shape if isinstance(n, int) and n) * np.dtype(dtype).itemsize
    if size > MAX_BYTES:
        raise ValidationError(
            f"the result would have shape {tuple(shape)} and take {size:,} bytes; "
            f"the limit is {MAX_BYTES:,}"
        )


def require_memory(subject: str, shape: Sequence[Any], dtype: Any, at_least: int = 0) -> None:
    """Refuses a result that is larger than this process may allocate, and than `at_least` bytes."""
    needed = math.prod(n for n in shape if isinstance(n, int)) * np.dtype(dtype).itemsize
    memory, cap = (
        os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE,
        resource.getrlimit(resource.RLIMIT_AS)[0],
    )
    memory = memory if cap == resource.RLIM_INFINITY else min(memory, cap)
    if needed > max(memory, at_least):
        raise BackendError(
            f"{subject} would run out of memory: its result has shape {tuple(shape)} and takes "
            f"{needed:,} bytes, and this process can have {memory:,}"
        )


def require_room_before_tables(
    subject: str, rows: Iterable[Any], shape: Sequence[Any], dtype: Any
) -> None:
    """Long tables take seconds and gigabytes to build, so the result is checked first."""
    require_addressable(shape, dtype)
    if any(isinstance(count, int) and count > _SLOW_TABLE for count in rows):
        require_memory(subject, shape, dtype)
