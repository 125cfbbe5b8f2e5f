"""Plans separable filters: `filter_bands.cl` for small windows, else `filter_windows.cl`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.gpu.job import Buffer, Launch
from acl_jax.backends.gpu.program import Program, divisor, element, largest_buffer
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.walk import Walk
from acl_jax.backends.plan import Image, ceil_div
from acl_jax.core.call import Call, Operand
from acl_jax.tensor.layout import in_layout
from acl_jax.tensor.taps import Taps

_ITEMS_PER_UNIT = 512  # with fewer, a GPU waits for memory
_SMALL_WINDOW = 25  # taps
_WIDEST_BAND = 32  # taps in a row
_MOST_REREADS = 4  # of an input by the windows that hold it, before two passes cost less
_TAPS_PER_WORKER = 4
_LONGEST_WALK = 64  # taps for one worker, when there are too few workers to hide their latency
_GROUP = 256


class Images(NamedTuple):
    """A launch's buffer, and the images in it."""

    buffer: Any
    dtype: np.dtype
    image: Image

    @classmethod
    def of(cls, operand: Operand, layout: str) -> Images:
        return cls(operand, operand.dtype, Image.of(operand, layout))

    @classmethod
    def scratch(cls, nhwc: tuple[int, int, int, int], dtype: Any, layout: str) -> Images:
        dense = Operand.fresh((nhwc[0], *in_layout(*nhwc[1:], layout)), dtype)
        return cls(Buffer(dense.nbytes), dense.dtype, Image.of(dense, layout))


class Filter(NamedTuple):
    """The taps along one axis, with the weights that the kernel uses: float32 or int32."""

    taps: Taps
    weights: np.ndarray

    @classmethod
    def of(cls, taps: Taps, dtype: Any = np.float32) -> Filter:
        return cls(taps, taps.weights.astype(dtype))

    def identity(self, length: int) -> Filter:
        return Filter.of(Taps.identity(length), self.weights.dtype)


class _Table:
    """All of a launch's tables in one array of words, each on a 16-byte boundary."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> int:
        words = values.ravel().view(np.int32) if values.itemsize == 4 else values.astype(np.int32)
        offset = sum(map(len, self._parts))
        self._parts.append(np.pad(words, (0, -len(words) % 4)))
        return offset

    def add_filter(self, axis: Filter) -> list[int]:
        return [
            axis.taps.outputs,
            *map(self.add, (axis.taps.first, axis.taps.count, axis.weights.T)),
        ]

    def array(self) -> np.ndarray:
        return np.concatenate(self._parts)


@dataclasses.dataclass(frozen=True)
class Separable:
    """One reduction of `reduction.cl` over every window of a batch of images."""

    call: Call
    reduction: str
    source: Images
    result: Images
    rows: Filter
    columns: Filter
    shift: int = 0  # fraction bits that are rounded off an integer result
    constants: tuple[float, float, float] = (0, 0, 0)
    macros: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def launches(self, target: Target) -> list[Launch]:
        methods = [self._usual_method(target), "bands", "windows"]
        methods += ["passes"] if self._can_split else []
        return self._by(target.choose("method", list(dict.fromkeys(methods))), target)

    def _by(self, method: str, target: Target) -> list[Launch]:
        if method == "passes":
            return [
                launch
                for each in self._passes()
                for launch in each._by(each._usual_method(target), target)
            ]
        return [self._bands(target) if method == "bands" else self._windows(target)]

    @property
    def _walk(self) -> Walk:
        return Walk.in_lanes([self.source.image, self.result.image], self.source.dtype.itemsize)

    @property
    def _area(self) -> int:
        return self.rows.taps.width * self.columns.taps.width

    @property
    def _can_split(self) -> bool:
        is_flat = 1 in (self.rows.taps.width, self.columns.taps.width)
        return self.reduction in ("SUM", "MAXIMUM") and not is_flat

    def _usual_method(self, target: Target) -> str:
        rows, columns, walk = self.rows.taps, self.columns.taps, self._walk
        outputs, enough = walk.items(rows.outputs, columns.outputs), _ITEMS_PER_UNIT * target.units
        # Items whose windows are far apart in a plane would each read a cache line of their own.
        is_coalesced = walk.channels * walk.pack * 8 * columns.outputs >= columns.inputs
        suits_bands = outputs >= 2 * enough and columns.width <= _WIDEST_BAND and is_coalesced
        if self._area <= _SMALL_WINDOW or suits_bands:
            return "bands"
        taps = self._area * rows.outputs * columns.outputs
        is_repetitive = taps > _MOST_REREADS * rows.inputs * columns.inputs
        is_long = self._area > _LONGEST_WALK * _GROUP // min(walk.channels, 8)
        is_slow = is_repetitive or (is_long and outputs * _GROUP < 8 * enough)
        return "passes" if is_slow and self._can_split else "windows"

    def _passes(self) -> list[Separable]:
        """Down the columns into scratch memory, and then along the rows."""
        image = self.source.image
        shape = image.n, self.rows.taps.outputs, image.w, image.c
        dtype = self.source.dtype if self.reduction == "MAXIMUM" else self.rows.weights.dtype
        between = Images.scratch(shape, dtype, "NHWC" if image.c_stride == 1 else "NCHW")
        return [
            dataclasses.replace(self, result=between, columns=self.rows.identity(image.w), shift=0),
            dataclasses.replace(self, source=between, rows=self.rows.identity(shape[1])),
        ]

    def _bands(self, target: Target) -> Launch:
        rows, columns, walk = self.rows.taps, self.columns.taps, self._walk
        # A CPU gains nothing from more loads in flight, and is slow to build each program.
        taps = 2 if target.is_cpu else min(columns.width, 4)
        height = target.choose("rows", [4, 2, 8, 1])
        depth = target.choose("depth", [1, 2, 4] if target.is_cpu or taps > 2 else [2, 1, 4])
        table = _Table()
        fields = [
            table.add_filter(self.columns),
            rows.outputs,
            *map(table.add, _entries(self.rows, height, depth)),
        ]
        bands = ceil_div(rows.outputs, height)
        macros = {"ROWS": height, "TAPS": taps, "DEPTH": depth}
        items = walk.items(bands, columns.outputs)
        return self._launch("filter_bands", items, bands, table, fields, macros)

    def _windows(self, target: Target) -> Launch:
        rows, columns, walk = self.rows.taps, self.columns.taps, self._walk
        group = _power_below(min(_GROUP, target.largest_group, target.local_bytes // 64))
        outputs = walk.items(rows.outputs, columns.outputs)
        # Neighbouring items should read neighbouring addresses: channels, taps or outputs.
        is_along_taps = walk.channels < 8 and columns.width >= 4
        neighbours = _power_below(walk.channels if is_along_taps else 8)
        wanted = max(
            32 // neighbours if is_along_taps else 1, 4 * _ITEMS_PER_UNIT * target.units // outputs
        )
        useful = ceil_div(self._area, _TAPS_PER_WORKER)
        workers = _power_below(min(wanted, 2 * useful - 1, group // neighbours))
        workers = min(
            group,
            target.choose("workers", list(dict.fromkeys([workers, 4, 8, 16, 32, 64, 128, 256]))),
        )
        spacing = min(neighbours if is_along_taps else group, group // workers)
        table = _Table()
        fields = [
            *map(table.add_filter, (self.rows, self.columns)),
            *map(divisor, (columns.width, workers, spacing)),
        ]
        launch = self._launch(
            "filter_windows", outputs * workers, rows.outputs, table, fields, {"GROUP": group}
        )
        return launch.replace(group=group)

    def _launch(
        self,
        kernel: str,
        items: int,
        bands: int,
        table: _Table,
        fields: Any,
        macros: dict[str, int],
    ) -> Launch:
        walk, source, result = self._walk, self.source, self.result
        is_integer = source.dtype.kind in "iu"
        limits = np.iinfo(result.dtype if is_integer else np.int32)
        plan = {
            "walk": walk.fields(bands, self.columns.taps.outputs),
            "images": walk.images,
            "strides": walk.strides,
            "rounding": (self.shift, limits.min, limits.max),
            "constants": list(map(np.float32, self.constants)),
            "kernel's own": fields,
        }
        sizes = [math.prod(each.image[1:5]) for each in (source, result)]
        program = Program.of(
            kernel,
            max(largest_buffer(self.call), *sizes),
            REDUCTION=self.reduction,
            SOURCE=element(source.dtype),
            RESULT=element(result.dtype),
            INTEGERS=is_integer,
            **walk.macros | macros | dict(self.macros),
        )
        return Launch(program, kernel, items, [source.buffer, table.array(), result.buffer], plan)


def _entries(rows: Filter, height: int, depth: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each band's first entry, and each entry's input row and weights; see `filter_bands.cl`."""
    taps, weights = rows
    output, tap = np.nonzero(np.arange(taps.width) < taps.count[:, None])
    bits = weights.view(np.int32)[output, tap]
    if weights.dtype == np.float32:
        bits = np.where(bits == 0, np.float32(-0.0).view(np.int32), bits)  # still a tap, to a NaN
    keys = output // height * taps.inputs + taps.first[output] + tap
    used, entry = np.unique(keys, return_inverse=True)
    band, row = np.divmod(used, taps.inputs)
    counts = np.bincount(band, minlength=ceil_div(taps.outputs, height))
    padded = counts + -counts % depth
    places = np.arange(len(used)) + np.cumsum([0, *padded - counts])[band]
    inputs, table = np.zeros(padded.sum(), np.int32), np.zeros((padded.sum(), height), np.int32)
    inputs[np.minimum(places + 1, len(inputs) - 1)] = row  # a filler reads a row that is cached
    inputs[places], table[places[entry], output % height] = row, bits
    return np.cumsum(np.r_[0, padded]), inputs, table


def _power_below(limit: int) -> int:
    """The largest power of two up to `limit`, and at least one."""
    return 1 << max(int(limit).bit_length() - 1, 0)


def filtered(call: Call, reduction: str, rows: Filter, columns: Filter, layout: str) -> Separable:
    """From the call's first operand to its result."""
    source, result = Images.of(call.operands[0], layout), Images.of(call.result, layout)
    return Separable(call, reduction, source, result, rows, columns)
