"""How work-items are laid over batches of images: `walk.cl` and `image_lanes.cl`.

A CPU gains little from loads in flight and is slow to build a program, so it gets few variants.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.program import divisors, widest_unit
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.image import Image

_T = TypeVar("_T")
_ITEMS_PER_UNIT = 1024  # that hide the latency of memory from one compute unit
_LONGEST_BAND = 32  # rows, unless the tuner finds that more are better
LANES = 4  # a 16-byte load of float32
_FEWEST_IMAGES = 3  # to be taken as lanes; with fewer, at least half the lanes would idle
_MOST_LANES = 8  # each takes registers, however narrow it is in memory
_STEPS = {1: 16, 2: 16, 4: 16, 8: 8, 16: 2}  # for each size of unit in bytes: up to 64 bytes in all


class Strides(NamedTuple):
    offset: int
    image: int
    plane: int
    row: int
    column: int
    channel: int


class Walk(NamedTuple):
    """The order in which items cover batches of images that differ only in height and width.

    Channels and strides count packs. There are `strides` for each batch.
    """

    images: int
    planes: int
    channels: int
    strides: list[Strides]
    pack: int = 1  # adjacent channels that an item takes at once
    image_lanes: int = 1  # images that it takes at once

    @classmethod
    def of(cls, batches: Sequence[Image], pack: int = 1) -> Walk:
        n, c = batches[0].n, batches[0].c
        if all(batch.c_stride == 1 for batch in batches):
            counts = [(b.offset, b.n_stride, 0, b.h_stride, b.w_stride, pack) for b in batches]
            packs = [Strides(*(count // pack for count in each)) for each in counts]
            return cls(n, 1, c // pack, packs, pack)
        planar = [
            Strides(b.offset, b.n_stride, b.c_stride, b.h_stride, b.w_stride, 0) for b in batches
        ]
        if n == 1 or all(each.image == c * each.plane for each in planar):
            return cls(n * c, 1, 1, [each._replace(image=each.plane) for each in planar])
        return cls(n, c, 1, planar)

    @classmethod
    def in_units(cls, batches: Sequence[Image], element_bytes: int) -> Walk:
        """For a kernel that only moves data."""
        return cls.of(batches, _widest_pack(batches, element_bytes))

    @classmethod
    def in_lanes(cls, target: Target, batches: Sequence[Image], element_bytes: int) -> Walk:
        """For a kernel that computes: adjacent channels if it can have them, or else images."""
        pack = min(_widest_pack(batches, element_bytes), _MOST_LANES)
        if pack >= LANES:
            return cls.of(batches, LANES if target.is_cpu else pack)
        walk = cls.of(batches)
        return (
            walk
            if target.is_cpu or walk.images < _FEWEST_IMAGES
            else walk._replace(image_lanes=LANES)
        )

    @property
    def lanes(self) -> int:
        return self.pack * self.image_lanes

    @property
    def macros(self) -> dict[str, int]:
        return {"LANES": self.lanes, "PACKED": self.pack > 1}

    def items(self, bands: int, columns: int) -> int:
        stacks = ceil_div(self.images, self.image_lanes)
        return stacks * self.planes * bands * columns * self.channels

    def fields(self, bands: int, columns: int) -> dict[str, object]:
        """The `Walk` of `walk.cl`."""
        lengths = divisors(channels=self.channels, columns=columns, bands=bands, planes=self.planes)
        return {"items": self.items(bands, columns), **lengths}


def _widest_pack(batches: Sequence[Image], element_bytes: int) -> int:
    if any(batch.c_stride != 1 for batch in batches):
        return 1
    counts = [(b.offset, b.c, b.n_stride, b.h_stride, b.w_stride) for b in batches]
    return widest_unit(element_bytes, [count for each in counts for count in each])


def steps(target: Target, unit_bytes: int) -> int:
    """How many units an item of a data-movement kernel has in flight."""
    usual = 2 if target.is_cpu else _STEPS[unit_bytes]
    return choice(target, "steps", usual, (1, 2, 4, 8, 16))


def band_rows(target: Target, walk: Walk, rows: int, columns: int, wanted: float) -> int:
    """The rows of a band that one item goes down: `wanted`, unless that leaves too few items."""
    affordable = walk.items(rows, columns) // (2 * enough_items(target))
    longest = max(1, min(round(wanted), _LONGEST_BAND, affordable))
    return choice(target, "band", ceil_div(rows, ceil_div(rows, longest)), (2, 4, 8, 16, 32, 64))


def enough_items(target: Target) -> int:
    """How many items keep the device busy while some of them wait for memory."""
    return _ITEMS_PER_UNIT * target.units


def choice(target: Target, name: str, usual: _T, others: Iterable[_T]) -> _T:
    """`Target.choose`, with `usual` as the default, whether or not it is among `others`."""
    return target.choose(name, list(dict.fromkeys([usual, *others])))
