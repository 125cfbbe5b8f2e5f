"""What the planners of `roi_pool` and `roi_align` share.

A first launch places each region's bins in tables. The kernels then give an item a *pack* of
adjacent channels of one bin, so planar features are interleaved first if enough of them is read.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, encode
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import Program, divisor, element
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.image import Image
from acl_jax.core.call import Call, Operand
from acl_jax.core.job import Buffer

_REGION_BYTES, _BIN_BYTES, _READERS_BYTES = 8, 16, 16  # of the structs in roi_tables.cl
_TAP_BYTES = 8
# These, and the lanes of each walk, were measured on an H200.
_PIXELS_COPIED_PER_BIN = 128  # that take about as long as reading one bin from planes
_ITEMS_PER_UNIT = 2048  # that keep it busy


class Pixels(NamedTuple):
    buffer: Any
    image: Image


def _walk(image: Image, pack: int, lanes: int, blocks_last: bool = True) -> tuple[int, Any]:
    """The number of items that cover `image`, and their `Walk`.

    With `blocks_last`, a block of channels stays in the cache while all the regions read it.
    """
    blocks = ceil_div(image.c // pack, lanes)
    sizes = (
        ceil_div(image.c // pack, blocks),
        image.w,
        image.h,
        1 if blocks_last else blocks,
        image.n,
    )
    return math.prod(image[1:4]) * blocks * sizes[0], list(map(divisor, sizes))


class RoiPlanner:
    """Collects the launches of one call. `features` are its levels, or their cotangent."""

    def __init__(
        self,
        call: Call,
        target: Target,
        features: Sequence[Operand],
        pooled: Operand,
        taps: int = 0,
    ) -> None:
        self.call, self.target, self.region_taps = call, target, taps
        self.launches: list[Launch] = []
        self.dtype, self.pooled = pooled.dtype, self.pixels(pooled).image
        count, first = self.pooled.n, self.pixels(features[0]).image
        self.bin_count = count * (self.pooled.h + self.pooled.w)
        self.regions = Buffer(_REGION_BYTES * count)
        self.bins = Buffer(_BIN_BYTES * self.bin_count)
        self.taps = Buffer(_TAP_BYTES * count * taps)
        self._lines = first.h + first.w
        wholes = [x.whole.size for x in (*features, pooled)]
        tables = 5 * self.bin_count, count * taps, count * self._lines * ceil_div(first.n, 64)
        self.largest = max(*wholes, *tables)

    def pixels(self, operand: Operand) -> Pixels:
        return Pixels(operand, Image.of(operand, self.call.options["layout"]))

    def add(
        self,
        file: str,
        kernel: str,
        items: int,
        buffers: Sequence[Any],
        plan: Mapping[str, Any],
        **macros: int | str,
    ) -> None:
        source = Program.of(file, self.largest, **macros)
        self.launches.append(Launch(source, kernel, items, buffers, plan))

    def grid(self, levels: int = 1) -> tuple[Any, ...]:
        """The `Grid` of roi_bins.cl."""
        n, h, w = self.pooled[1:4]
        return n, h, w, divisor(h + w), levels - 1

    def pack(self, images: Sequence[Image]) -> int:
        """How many channels of these images an item loads at once."""
        size = min(16 // self.dtype.itemsize, 8)
        fits = all(
            x.c_stride == 1 and np.gcd.reduce([size, x.offset, *x[4:8]]) == size for x in images
        )
        return size if fits else 1

    def walk_bins(self, images: Sequence[Image]) -> tuple[int, Any]:
        """Adjacent items take adjacent channels, unless they read or write planes."""
        pack = self.pack(images)
        if images[0].c_stride != 1:
            return _walk(self.pooled, pack, lanes=1)
        if self.pooled.c_stride != 1:
            return _walk(self.pooled, pack, lanes=8, blocks_last=False)
        return _walk(self.pooled, pack, lanes=32)

    def to_read(self, operands: Sequence[Operand]) -> list[Pixels]:
        """Features as the bins should read them."""
        given = list(map(self.pixels, operands))
        pixels = sum(math.prod(x.image[1:4]) for x in given)
        if pixels > _PIXELS_COPIED_PER_BIN * math.prod(self.pooled[1:4]):
            return given
        return list(map(self.channels_last, given))

    def channels_last(self, source: Pixels) -> Pixels:
        if source.image.c_stride == 1 or source.image.c == 1:
            return source
        image, size = source.image.interleaved(), self.dtype.itemsize
        copy, pack = Buffer(image.n * image.n_stride * size), self.pack([image])
        items, walk = _walk(image, pack, lanes=4, blocks_last=False)
        plan = {"source": source.image, "target": image, "walk": walk}
        buffers = source.buffer, copy
        self.add("channels_last", "channels_last", items, buffers, plan, UNIT_BYTES=size, PACK=pack)
        return Pixels(copy, image)

    def add_adjoint(self, change: Operand, maxima: Pixels | None = None) -> None:
        """`maxima` are the places that `roi_pool` found, and the features that they are in."""
        result, (count, rows, columns) = self.pixels(self.call.result).image, self.pooled[1:4]
        lines, words = self._lines, ceil_div(count, 64)
        readers = Buffer(_READERS_BYTES * count * lines)
        marks = Buffer(8 * result.n * lines * words)
        plan: dict[str, Any] = {
            "bins": (count, rows, columns, self.region_taps),
            "marks": (result.n, result.h, words),
            "lines": divisor(lines),
        }
        sources = maxima.buffer if maxima else self.taps
        self.add("roi_readers", "find_readers", count * lines, (self.bins, sources, readers), plan)
        buffers: Sequence[Any] = self.regions, readers, marks
        self.add("roi_readers", "mark_readers", result.n * lines * words, buffers, plan)
        terms = self.channels_last(self.pixels(change))
        pack = self.pack([terms.image])
        # Neighbouring pixels mostly read the same bins, but larger tiles leave fewer items.
        is_large = self.call.result.size // (4 * pack) >= _ITEMS_PER_UNIT * self.target.units
        tile = self.target.choose("tile", (2, 1) if is_large else (1, 2))
        tiles = result._replace(h=ceil_div(result.h, tile), w=ceil_div(result.w, tile))
        items, walk = _walk(tiles, pack, lanes=32, blocks_last=False)
        plan = {
            "images": ((maxima or terms).image, terms.image, result),
            "walk": walk,
            "words": words,
            "region_taps": self.region_taps,
        }
        buffers = marks, readers, self.bins, sources, terms.buffer, self.call.result
        macros: dict[str, Any] = {"DTYPE": element(self.dtype), "IS_POOL": bool(maxima)}
        self.add("roi_adjoint", "roi_adjoint", items, buffers, plan, PACK=pack, TILE=tile, **macros)


def level_table(
    images: Sequence[Image], scales: Sequence[float], zero_points: Sequence[int] = ()
) -> np.ndarray:
    """The `Level`s of roi_tables.cl."""
    return encode(
        zip(images, map(np.float32, scales), zero_points or [0] * len(images), strict=True)
    )
