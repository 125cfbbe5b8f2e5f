"""Reads the times that jobs have noted; see `lowering/common/stopwatch.h`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from acl_jax.backends.abi import native

TRANSFERS = {-1: "upload", -2: "download"}  # the parts of a job that are no launch


class Lap(NamedTuple):
    tag: int
    part: int
    start: int  # in the nanoseconds of `now`
    end: int


def now() -> int:
    return int(native.handlers().acl_now())


def take_laps() -> list[Lap]:
    """Those noted since the last call, in the order in which they started."""
    laps, room = list[Lap](), np.empty((1024, len(Lap._fields)), np.int64)
    while count := native.handlers().acl_take_laps(room.ctypes.data, len(room)):
        laps += map(Lap._make, room[:count].tolist())
    return sorted(laps, key=lambda lap: lap.start)
