"""What the planners of `roi_pool` and `roi_align` share.

A first launch places each roi's bins in tables. The kernels then give an item a *pack* of
adjacent channels of one bin, so planar features are interleaved first if enough of them is read.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.launch import Argument, Launch
from acl_jax.backends.gpu.program import (
    WIDEST_UNIT,
    Divisor,
    Program,
    declarations,
    divisor,
    divisors,
    element,
)
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.image import Image
from acl_jax.core.call import Call, Operand
from acl_jax.core.job import Buffer

_MARKS_PER_WORD = 64  # `mark_readers` has a bit of a `ulong` for each roi
_MOST_LANES = 8  # each takes registers, however narrow it is in memory
_ROI_VALUES = 5  # an image and two corners
# The rest were measured on an H200.
_PIXELS_COPIED_PER_BIN = 128  # that take about as long as reading one bin from planes
# Neighbouring items that take adjacent packs of channels: where both sides are interleaved, where
# the results are planes, and where the source is.
_LANES, _LANES_TO_PLANES, _LANES_FROM_PLANES = 32, 8, 4


class Pixels(NamedTuple):
    """A launch's buffer, and the images in it."""

    buffer: Argument
    image: Image


def _walk(
    image: Image, pack: int, lanes: int, blocks_last: bool = True
) -> tuple[int, dict[str, Divisor]]:
    """The number of items that cover `image`, and their `Walk`.

    With `blocks_last`, a block of channels stays in the cache while all the rois read it.
    """
    blocks = ceil_div(image.c // pack, lanes)
    lanes = ceil_div(image.c // pack, blocks)
    walk = divisors(
        lanes=lanes, w=image.w, h=image.h, blocks=1 if blocks_last else blocks, n=image.n
    )
    return image.n * image.h * image.w * blocks * lanes, walk


def _table_buffer(struct: str, count: int) -> Buffer:
    """Scratch memory for `count` of a struct in `roi_tables.cl`."""
    return Buffer(declarations("roi_tables").size(struct) * count)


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
        self.call, self.target, self.roi_taps = call, target, taps
        self.launches: list[Launch] = []
        self.dtype, self.pooled = pooled.dtype, self.pixels(pooled).image
        count, first = self.pooled.n, self.pixels(features[0]).image
        self.bin_count = count * (self.pooled.h + self.pooled.w)
        self.origins = _table_buffer("Origin", count)
        self.bins = _table_buffer("Bin", self.bin_count)
        self.taps = _table_buffer("Tap", count * taps)
        self._lines = first.h + first.w
        wholes = [x.whole.size for x in (*features, pooled)]
        tables = (
            _ROI_VALUES * self.bin_count,
            count * taps,
            count * self._lines * ceil_div(first.n, _MARKS_PER_WORD),
        )
        self.largest = max(*wholes, *tables)

    def pixels(self, operand: Operand) -> Pixels:
        return Pixels(operand, Image.of(operand, self.call.options["layout"]))

    def add(
        self,
        file: str,
        kernel: str,
        items: int,
        buffers: Sequence[Argument],
        plan: Mapping[str, object],
        **macros: int | str,
    ) -> None:
        source = Program.of(file, self.largest, **macros)
        self.launches.append(Launch(source, kernel, items, buffers, plan))

    def grid(self, levels: int = 1) -> dict[str, object]:
        """The `Grid` of roi_bins.cl."""
        n, h, w = self.pooled[1:4]
        return {
            "rois": n,
            "rows": h,
            "columns": w,
            "bins": divisor(h + w),
            "last_level": levels - 1,
        }

    def pack(self, images: Sequence[Image]) -> int:
        """How many channels of these images an item loads at once."""
        size = min(WIDEST_UNIT // self.dtype.itemsize, _MOST_LANES)
        fits = all(
            x.c_stride == 1 and np.gcd.reduce([size, x.offset, *x[4:8]]) == size for x in images
        )
        return size if fits else 1

    def walk_bins(self, images: Sequence[Image]) -> tuple[int, dict[str, Divisor]]:
        """The items for all bins. Neighbours take adjacent channels, unless those are planes."""
        pack = self.pack(images)
        if images[0].c_stride != 1:
            return _walk(self.pooled, pack, lanes=1)
        if self.pooled.c_stride != 1:
            return _walk(self.pooled, pack, lanes=_LANES_TO_PLANES, blocks_last=False)
        return _walk(self.pooled, pack, lanes=_LANES)

    def prepare_features(self, operands: Sequence[Operand]) -> list[Pixels]:
        """The features as the bins should read them: interleaved first, if that pays."""
        given = list(map(self.pixels, operands))
        pixels = sum(math.prod(x.image[1:4]) for x in given)
        if pixels > _PIXELS_COPIED_PER_BIN * math.prod(self.pooled[1:4]):
            return given
        return list(map(self.interleave, given))

    def interleave(self, source: Pixels) -> Pixels:
        if source.image.c_stride == 1 or source.image.c == 1:
            return source
        image, size = source.image.interleaved(), self.dtype.itemsize
        copy, pack = Buffer(image.n * image.n_stride * size), self.pack([image])
        items, walk = _walk(image, pack, lanes=_LANES_FROM_PLANES, blocks_last=False)
        plan = {"source": source.image, "target": image, "walk": walk}
        buffers = source.buffer, copy
        self.add("channels_last", "channels_last", items, buffers, plan, UNIT_BYTES=size, PACK=pack)
        return Pixels(copy, image)

    def add_adjoint(self, change: Operand, maxima: Pixels | None = None) -> None:
        """Adds the launches that gather `change` into the features' cotangent.

        `maxima` are the places that `roi_pool` found, and the features that they are in.
        """
        result, (count, rows, columns) = self.pixels(self.call.result).image, self.pooled[1:4]
        lines, words = self._lines, ceil_div(count, _MARKS_PER_WORD)
        readers = _table_buffer("Readers", count * lines)
        marks = Buffer(_MARKS_PER_WORD // 8 * result.n * lines * words)
        plan: dict[str, object] = {
            "rois": count,
            "rows": rows,
            "columns": columns,
            "roi_taps": self.roi_taps,
            "images": result.n,
            "height": result.h,
            "words": words,
            "lines": divisor(lines),
        }
        sources = maxima.buffer if maxima else self.taps
        self.add("roi_readers", "find_readers", count * lines, (self.bins, sources, readers), plan)
        buffers: Sequence[Argument] = self.origins, readers, marks
        self.add("roi_readers", "mark_readers", result.n * lines * words, buffers, plan)
        terms = self.interleave(self.pixels(change))
        pack = self.pack([terms.image])
        # Neighbouring pixels mostly read the same bins, but larger tiles leave fewer items.
        is_large = self.call.result.size // (2 * 2 * pack) >= self.target.resident_items
        tile = self.target.choose("tile", (2, 1) if is_large else (1, 2))
        tiles = result._replace(h=ceil_div(result.h, tile), w=ceil_div(result.w, tile))
        items, walk = _walk(tiles, pack, lanes=_LANES, blocks_last=False)
        plan = {
            "features": (maxima or terms).image,
            "change": terms.image,
            "result": result,
            "walk": walk,
            "words": words,
            "roi_taps": self.roi_taps,
        }
        buffers = marks, readers, self.bins, sources, terms.buffer, self.call.result
        macros: dict[str, int | str] = {"DTYPE": element(self.dtype), "IS_POOL": bool(maxima)}
        self.add("roi_adjoint", "roi_adjoint", items, buffers, plan, PACK=pack, TILE=tile, **macros)


def level_table(
    images: Sequence[Image], scales: Sequence[float], zero_points: Sequence[int] = ()
) -> np.ndarray:
    """The `Level`s of roi_tables.cl."""
    levels = zip(images, scales, zero_points or [0] * len(images), strict=True)
    rows = ({"features": x, "scale": scale, "zero_point": zero} for x, scale, zero in levels)
    return declarations("roi_tables").table("Level", rows)
