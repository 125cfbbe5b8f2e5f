"""How work-items are laid over batches of images: `walk.cl` and `image_lanes.cl`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from acl_jax.backends.gpu.program import divisor, widest_unit
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.plan import Image, ceil_div

_IMAGE_LANES = 4
_MOST_LANES = 8  # each takes registers, however narrow it is in memory


class Strides(NamedTuple):
    offset: int
    image: int
    plane: int
    row: int
    column: int
    channel: int


class Walk(NamedTuple):
    """Over batches that differ only in height and width. Channels and strides count packs."""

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
        planar = [Strides(b.offset, b.n_stride, b.c_stride, *b[6:8], 0) for b in batches]
        if n == 1 or all(each.image == c * each.plane for each in planar):
            return cls(n * c, 1, 1, [each._replace(image=each.plane) for each in planar])
        return cls(n, c, 1, planar)

    @classmethod
    def in_units(cls, batches: Sequence[Image], element_bytes: int) -> Walk:
        """For a kernel that only moves data."""
        return cls.of(batches, _widest_pack(batches, element_bytes))

    @classmethod
    def in_lanes(cls, batches: Sequence[Image], element_bytes: int) -> Walk:
        """For a kernel that computes: adjacent channels if it can have them, or else images."""
        if (pack := min(_widest_pack(batches, element_bytes), _MOST_LANES)) >= 4:
            return cls.of(batches, pack)
        walk = cls.of(batches)
        return walk._replace(image_lanes=_IMAGE_LANES if walk.images >= _IMAGE_LANES - 1 else 1)

    @property
    def lanes(self) -> int:
        return self.pack * self.image_lanes

    @property
    def macros(self) -> dict[str, int]:
        return {"LANES": self.lanes, "PACKED": self.pack > 1}

    def items(self, bands: int, columns: int) -> int:
        stacks = ceil_div(self.images, self.image_lanes)
        return stacks * self.planes * bands * columns * self.channels

    def fields(self, bands: int, columns: int) -> list[Any]:
        lengths = self.channels, columns, bands, self.planes
        return [self.items(bands, columns), *map(divisor, lengths)]


def _widest_pack(batches: Sequence[Image], element_bytes: int) -> int:
    if any(batch.c_stride != 1 for batch in batches):
        return 1
    counts = [(b.offset, b.c, b.n_stride, b.h_stride, b.w_stride) for b in batches]
    return widest_unit(element_bytes, [count for each in counts for count in each])


def steps(target: Target, unit_bytes: int) -> int:
    """How many units an item of a data-movement kernel has in flight."""
    return target.choose("steps", (2, 4, 1, 8) if unit_bytes == 16 else (8, 4, 16, 2))
