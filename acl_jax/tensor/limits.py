"""The sizes past which a call is refused, before anything of that size is built."""

from __future__ import annotations

import math
import mmap
import os
import resource
from collections.abc import Iterable, Sequence

import numpy as np
from jax.typing import DTypeLike

from acl_jax.errors import BackendError, ValidationError

MAX_BYTES = 2**47  # the address space of a process; beyond it XLA's own size arithmetic overflows
MAX_RANK = 64  # NumPy's
LONGEST_EXTENT = 2**31 - 1  # a window, stride, dilation or padding; two multiply within 64 bits
LONGEST_TABLE = 2**24  # rows in a table of taps or divisors, one for each output along a side
LARGEST_TABLE = 2**25  # entries in such a table
_SLOW_TABLE = 2**21  # rows from which a table takes seconds to build
MOST_LEVELS = 8  # of a feature pyramid; the kernels hold the same limit
MOST_PARTS = 2**16  # a roi's bins or a stride's phases along a side; each is planned separately


def most_roi_taps(samples: int, bins: int, length: int) -> int:
    """An upper bound on the taps of one roi along one axis.

    A sample reads two pixels, and neighbouring bins share two, or three after rounding. With
    `samples=0` their number adapts to the roi, so only the image's `length` bounds the taps.
    """
    shared = length + 3 * bins + 8
    return min(shared, 2 * samples * bins or shared)


def require_at_most(name: str, values: Iterable[int], limit: int) -> None:
    """Refuses any of `values` above `limit`. The symbolic sizes of `jax.export` pass."""
    for value in values:
        if isinstance(value, int) and value > limit:
            raise ValidationError(f"{name} must be at most {limit}, got {value}")


def require_addressable(shape: Sequence[int], dtype: DTypeLike) -> None:
    """Refuses a result with too many axes or bytes.

    An empty array counts without its empty axes, because its strides have to fit too.
    """
    require_at_most("the rank", [len(shape)], MAX_RANK)
    size = math.prod(n for n in shape if isinstance(n, int) and n) * np.dtype(dtype).itemsize
    if size > MAX_BYTES:
        raise ValidationError(
            f"the result would have shape {tuple(shape)} and take {size:,} bytes; "
            f"the limit is {MAX_BYTES:,}"
        )


def require_memory(subject: str, shape: Sequence[int], dtype: DTypeLike, at_least: int = 0) -> None:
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
    subject: str, rows: Iterable[int], shape: Sequence[int], dtype: DTypeLike
) -> None:
    """Refuses a result that cannot be allocated, before tables with these `rows` are built for it.

    Long tables take seconds and gigabytes to build.
    """
    require_addressable(shape, dtype)
    if any(isinstance(count, int) and count > _SLOW_TABLE for count in rows):
        require_memory(subject, shape, dtype)
