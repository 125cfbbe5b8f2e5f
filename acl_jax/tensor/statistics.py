"""Which elements of an array share a norm's mean and variance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Extents(NamedTuple):
    """An array as `[samples, pixels, groups, members]`. A group's members are adjacent channels."""

    samples: int
    pixels: int
    groups: int
    members: int

    @property
    def channels(self) -> int:
        return self.groups * self.members


class Statistics(NamedTuple):
    """An array's axes are its samples', its pixels' and then its channels'.

    Each group of channels of each sample has its own statistics, over all of the pixels. Without
    `centres` the mean is taken to be zero.
    """

    epsilon: float
    centres: bool = True
    pixel_axes: int = 0
    channel_axes: int = 1
    groups: int = 1

    @property
    def rank(self) -> int:
        return self.pixel_axes + self.channel_axes

    def extents(self, shape: Sequence[int]) -> Extents:
        first, last = len(shape) - self.rank, len(shape) - self.channel_axes
        samples, pixels, channels = map(math.prod, (shape[:first], shape[first:last], shape[last:]))
        return Extents(samples, pixels, self.groups, channels // self.groups)
