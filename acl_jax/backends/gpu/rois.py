"""What the planners of `roi_pool` and `roi_align` share.

A first launch places each region's bins in tables. The kernels then give an item a *pack* of
adjacent channels of one bin, so planar features are interleaved first if enough of them is read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.detection import repays_transposing
from acl_jax.backends.gpu.job import Buffer, Launch
from acl_jax.backends.gpu.program import Program, divisor, element
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.plan import Image, ceil_div, encode
from acl_jax.core.call import Call, Operand

_REGION_BYTES, _BIN_BYTES, _READERS_BYTES = 8, 16, 16  # of the structs in roi_tables.cl
_TAP_BYTES = 8


class Pixels(NamedTuple):
    buffer: Any
    image: Image


def interleaved(image: Image) -> Image:
    """A dense NHWC image of the same size."""
    n, h, w, c = image[1:5]
    return Image(0, n, h, w, c, h * w * c, w * c, c, 1)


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
        wholes = [(x if x.array is None else x.array).size for x in (*features, pooled)]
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

    def walk(self, name: str, image: Image, pack: int, lanes: Sequence[int]) -> tuple[int, Any]:
        """The number of items that cover `image`, and their `Walk`. `lanes` are candidates."""
        packs = image.c // pack
        fitting = dict.fromkeys(ceil_div(packs, ceil_div(packs, most)) for most in lanes)
        width = self.target.choose(f"{name}_lanes", list(fitting))
        blocks = ceil_div(packs, width)
        inner = self.target.choose(f"{name}_blocks", list(dict.fromkeys([blocks, 1])))
        items = image.n * image.h * image.w * blocks * width
        return items, [divisor(size) for size in (width, image.w, image.h, inner, image.n)]

    def walk_bins(self, images: Sequence[Image]) -> tuple[int, Any]:
        """Items that read the same cache line are adjacent, and then those of adjacent bins."""
        pack = self.pack(images)
        line = 128 // (pack * self.dtype.itemsize)
        lanes = (line, line // 2, 2 * line, 4 * line) if images[0].c_stride == 1 else (1,)
        return self.walk("bin", self.pooled, pack, lanes)

    def to_read(self, operands: Sequence[Operand]) -> list[Pixels]:
        """Features as the bins should read them."""
        given = list(map(self.pixels, operands))
        if not repays_transposing([x.image for x in given], self.pooled):
            return given
        return list(map(self.channels_last, given))

    def channels_last(self, source: Pixels) -> Pixels:
        if source.image.c_stride == 1:
            return source
        image, size = interleaved(source.image), self.dtype.itemsize
        copy, pack = Buffer(image.n * image.n_stride * size), self.pack([image])
        items, walk = self.walk("copy", image, pack, (4, 2, 8))
        plan = {"source": source.image, "target": image, "walk": walk}
        buffers = source.buffer, copy
        self.add("channels_last", "channels_last", items, buffers, plan, UNIT_BYTES=size, PACK=pack)
        return Pixels(copy, image)

    def add_adjoint(self, change: Operand, maxima: Pixels | None = None) -> None:
        """`maxima` are the places that `roi_pool` found, and the features that they are in."""
        result, (count, rows, columns) = self.pixels(self.call.result).image, self.pooled[1:4]
        lines, words = self._lines, ceil_div(count, 64)
        readers, marks = (
            Buffer(_READERS_BYTES * count * lines),
            Buffer(8 * result.n * lines * words),
        )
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
        items, walk = self.walk("pixel", result, pack, (8, 32, 16, 4))
        plan = {
            "images": ((maxima or terms).image, terms.image, result),
            "walk": walk,
            "words": words,
            "region_taps": self.region_taps,
        }
        buffers = marks, readers, self.bins, sources, terms.buffer, self.call.result
        macros: dict[str, Any] = {"DTYPE": element(self.dtype), "IS_POOL": bool(maxima)}
        self.add("roi_adjoint", "roi_adjoint", items, buffers, plan, PACK=pack, **macros)


def level_table(
    images: Sequence[Image], scales: Sequence[float], zero_points: Sequence[int] = ()
) -> np.ndarray:
    """The `Level`s of roi_tables.cl."""
    return encode(
        zip(images, map(np.float32, scales), zero_points or [0] * len(images), strict=True)
    )
