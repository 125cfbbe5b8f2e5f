"""The sizes past which a call is refused, before anything of that size is built."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from acl_jax.errors import ValidationError

MAX_BYTES = 2**47  # the address space of a process; beyond it XLA's own size arithmetic overflows
MAX_RANK = 64  # NumPy's
LONGEST_STEP = 2**31 - 1  # a window, stride, dilation or padding; two multiply within 64 bits
LONGEST_TABLE = 2**24  # the rows of a table that has one for each position along a side
LARGEST_TABLE = 2**25  # its entries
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
