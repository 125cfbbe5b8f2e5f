"""Plans separable reductions: pooling and resizing. There is a kernel for each size of window.

rolling   a few rows and columns, which an item keeps in registers as it goes down a band
bands     larger ones, when there are enough outputs for an item to have several
windows   those that several items share
passes    either of those, first down the columns and then along the rows
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.launch import Argument, Launch
from acl_jax.backends.gpu.program import Program, divisors, element, largest_buffer
from acl_jax.backends.gpu.target import LINE, SECTOR, Target
from acl_jax.backends.gpu.walk import Walk, band_rows, choice, enough_items
from acl_jax.backends.shapes.image import Image
from acl_jax.core.call import Call, Operand
from acl_jax.core.job import Buffer
from acl_jax.tensor.layout import in_layout
from acl_jax.tensor.taps import Taps

MOST_ROLLING = 5  # rows or columns
BAND_INPUTS = 8  # rows that an item goes down; on an H200, more spread its reads too far
_SMALL_WINDOW = 25  # taps, which are too few to share among workers
_WIDEST_BAND = 32  # taps in a row, for the `bands` kernel
_MOST_REREADS = {"bands": 36, "windows": 4}  # of an input, before two passes cost less
_LONGEST_SHARE = 128  # taps for one worker, when there are too few workers to hide their latency
_GROUP = 256  # items, for the `windows` kernel
_TOTALS_BYTES = 64  # of local memory for each of them: eight lanes of a value and a code
# Taps that make a worker worth its set-up: if the device would be idle, if it has few items to
# balance, and if it helps to fill a cache line.
_TAPS_IF_IDLE, _TAPS_FOR_BALANCE, _TAPS_FOR_LINES = 2, 24, 12
# Multiples of `enough_items`: the workers that hide a long share's latency, and that balance well.
_WAVES_TO_HIDE, _WAVES_TO_BALANCE = 4, 8
_NEIGHBOURS = 4  # outputs side by side, whose reads together make good use of a cache line
_BAND_PER_OVERLAP = 4  # a band's input rows, for each that it shares with the band above


class Images(NamedTuple):
    """A launch's buffer, and the images in it."""

    buffer: Argument
    dtype: np.dtype
    image: Image

    @classmethod
    def of(cls, operand: Operand, layout: str) -> Images:
        return cls(operand, operand.dtype, Image.of(operand, layout))

    @classmethod
    def scratch(cls, nhwc: tuple[int, int, int, int], dtype: DTypeLike, layout: str) -> Images:
        dense = Operand.fresh((nhwc[0], *in_layout(*nhwc[1:], layout)), dtype)
        return cls(Buffer(dense.nbytes), dense.dtype, Image.of(dense, layout))


class AxisTaps(NamedTuple):
    """The taps along one axis, with the weights that the kernel uses: float32 or int32."""

    taps: Taps
    weights: np.ndarray

    @classmethod
    def of(cls, taps: Taps, dtype: DTypeLike = np.float32) -> AxisTaps:
        return cls(taps, taps.weights.astype(dtype))

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each tap's output and input, and the bits of its weight."""
        output, tap = np.nonzero(np.arange(self.taps.width) < self.taps.count[:, None])
        bits = self.weights.view(np.int32)[output, tap]
        if self.weights.dtype == np.float32:
            # Zero bits mean no tap, but a NaN spreads through this one.
            bits = np.where(bits == 0, np.float32(-0.0).view(np.int32), bits)
        return output, self.taps.first[output] + tap, bits

    def ends(self) -> np.ndarray:
        """For each output, the input after the last that it or an earlier one needs."""
        return np.maximum.accumulate(self.taps.first + self.taps.count)

    def reach(self) -> int:
        """The most inputs between an output's first and its entry in `ends`."""
        return int((self.ends() - self.taps.first).max(initial=1, where=self.taps.count > 0))

    def identity(self, length: int) -> AxisTaps:
        return AxisTaps.of(Taps.identity(length), self.weights.dtype)


class _Table:
    """All of a launch's tables in one array of words, each on a 16-byte boundary."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> int:
        words = values.ravel().view(np.int32) if values.itemsize == 4 else values.astype(np.int32)
        offset = sum(map(len, self._parts))
        self._parts.append(np.pad(words, (0, -len(words) % 4)))
        return offset

    def add_taps(self, axis: AxisTaps) -> dict[str, int]:
        """Returns the `AxisTaps` of `reduction.cl`, which says where they are."""
        return {
            "outputs": axis.taps.outputs,
            "first": self.add(axis.taps.first),
            "count": self.add(axis.taps.count),
            "weights": self.add(axis.weights.T),
        }

    def array(self) -> np.ndarray:
        return np.concatenate(self._parts)


@dataclasses.dataclass(frozen=True)
class Separable:
    """One reduction of `reduction.cl` over every window of a batch of images."""

    call: Call
    reduction: str
    source: Images
    result: Images
    rows: AxisTaps
    columns: AxisTaps
    shift: int = 0  # fraction bits that are rounded off an integer result
    constants: tuple[float, float, float] = (0, 0, 0)  # alpha, beta and kappa of RESPONSE_NORM
    macros: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, call: Call, reduction: str, rows: AxisTaps, columns: AxisTaps, layout: str
    ) -> Separable:
        """From the call's first operand to its result."""
        source, result = Images.of(call.operands[0], layout), Images.of(call.result, layout)
        return cls(call, reduction, source, result, rows, columns)

    def launches(self, target: Target) -> list[Launch]:
        possible = {
            "rolling": self._can_roll,
            "bands": True,
            "windows": True,
            "passes": self._can_split,
        }
        methods = [name for name in possible if possible[name]]
        return self._plan(choice(target, "method", self._usual_method(target), methods), target)

    def _plan(self, method: str, target: Target) -> list[Launch]:
        if method == "passes":
            first, second = (
                each._plan(each._usual_method(target), target) for each in self._passes()
            )
            return first + second
        plan = {
            "rolling": self._plan_rolling,
            "bands": self._plan_bands,
            "windows": self._plan_windows,
        }[method]
        return [plan(target, self._walk(target))]

    def _walk(self, target: Target) -> Walk:
        batches = self.source.image, self.result.image
        return Walk.in_lanes(target, batches, self.source.dtype.itemsize)

    @property
    def _can_roll(self) -> bool:
        return max(self.rows.reach(), self.columns.taps.width) <= MOST_ROLLING

    @property
    def _area(self) -> int:
        return self.rows.taps.width * self.columns.taps.width

    @property
    def _can_split(self) -> bool:
        is_flat = 1 in (self.rows.taps.width, self.columns.taps.width)
        return self.reduction in ("SUM", "MAXIMUM") and not is_flat

    def _usual_method(self, target: Target) -> str:
        rows, columns, walk = self.rows.taps, self.columns.taps, self._walk(target)
        if self._can_roll and not target.is_cpu:
            return "rolling"
        outputs, enough = walk.items(rows.outputs, columns.outputs), enough_items(target)
        # Items whose windows are far apart in a plane would each read a cache line of their own.
        is_coalesced = walk.channels * walk.pack * SECTOR * columns.outputs >= columns.inputs
        suits_bands = outputs >= enough and columns.width <= _WIDEST_BAND and is_coalesced
        is_small = self._area <= _SMALL_WINDOW
        method = "bands" if target.is_cpu or is_small or suits_bands else "windows"
        rereads = self._area * rows.outputs * columns.outputs / (rows.inputs * columns.inputs)
        workers = _GROUP // _neighbours(walk, columns)
        is_long = (
            self._area > _LONGEST_SHARE * workers and outputs * workers < _WAVES_TO_HIDE * enough
        )
        is_slow = rereads > _MOST_REREADS[method] or (method == "windows" and is_long)
        return "passes" if is_slow and self._can_split and not is_small else method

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

    def _plan_rolling(self, target: Target, walk: Walk) -> Launch:
        rows, columns, reach = self.rows.taps, self.columns.taps, self.rows.reach()
        (output, source, bits), ends = self.rows.entries(), self.rows.ends()
        # For each output row, its end and a weight for each row of reach, in whole `uint4`s.
        words = np.zeros((rows.outputs, 4 if reach < 4 else 8), np.int32)
        words[:, 0], words[output, 1 + reach + source - ends[output]] = ends, bits
        # Each band reduces again the rows that it shares with the one above.
        step = rows.inputs / rows.outputs
        longest = max(BAND_INPUTS, _BAND_PER_OVERLAP * (reach - step)) / min(step, reach)
        height, table = band_rows(target, walk, rows.outputs, columns.outputs, longest), _Table()
        fields = {
            "columns": table.add_taps(self.columns),
            "input_rows": rows.inputs,
            "rows": rows.outputs,
            "band_rows": height,
            "row_words": table.add(words),
        }
        # Input rows that are loaded ahead: two if an output row takes about two new ones.
        depth = choice(target, "depth", 2 if step > 1.5 else 1, (1, 2))
        macros = {"ROWS": reach, "TAPS": columns.width, "DEPTH": depth}
        return self._launch(
            "separable_rolling", walk, ceil_div(rows.outputs, height), table, fields, macros
        )

    def _plan_bands(self, target: Target, walk: Walk) -> Launch:
        rows, columns = self.rows.taps, self.columns.taps
        shrinks = rows.inputs >= 2 * rows.outputs
        # Rows for an item, entries loaded ahead and taps loaded at once: each takes registers.
        height = choice(target, "rows", 2 if shrinks and walk.lanes > 4 else 4, (2, 4, 8))
        depth = choice(target, "depth", 1 if target.is_cpu else 2, (1, 2))
        taps = 2 if target.is_cpu else min(columns.width, 4)
        table = _Table()
        first_entries, entry_rows, entry_weights = _band_entries(self.rows, height, depth)
        fields = {
            "columns": table.add_taps(self.columns),
            "rows": rows.outputs,
            "first_entries": table.add(first_entries),
            "entry_rows": table.add(entry_rows),
            "entry_weights": table.add(entry_weights),
        }
        macros = {"ROWS": height, "TAPS": taps, "DEPTH": depth}
        return self._launch(
            "separable_bands", walk, ceil_div(rows.outputs, height), table, fields, macros
        )

    def _plan_windows(self, target: Target, walk: Walk) -> Launch:
        rows, columns = self.rows.taps, self.columns.taps
        group = _power_below(min(_GROUP, target.largest_group, target.local_bytes // _TOTALS_BYTES))
        outputs, neighbours = walk.items(rows.outputs, columns.outputs), _neighbours(walk, columns)
        for_idle = min(enough_items(target) // outputs, self._area // _TAPS_IF_IDLE)
        for_balance = min(
            _WAVES_TO_BALANCE * enough_items(target) // outputs, self._area // _TAPS_FOR_BALANCE
        )
        for_lines = (
            min(LINE // neighbours, self._area // _TAPS_FOR_LINES)
            if neighbours < _NEIGHBOURS
            else 1
        )
        usual = _power_below(min(max(for_idle, for_balance, for_lines), group // neighbours))
        workers = min(group, choice(target, "workers", usual, (2, 4, 8, 16, 32, 64, 128, 256)))
        spacing = min(neighbours if neighbours < _NEIGHBOURS else group, group // workers)
        table = _Table()
        fields = {
            "rows": table.add_taps(self.rows),
            "columns": table.add_taps(self.columns),
            **divisors(width=columns.width, workers=workers, spacing=spacing),
        }
        macros = {"GROUP": group, "TAPS": target.choose("taps", (4, 8))}
        launch = self._launch("separable_windows", walk, rows.outputs, table, fields, macros)
        return launch.replace(items=launch.items * workers, group=group)

    def _launch(
        self,
        kernel: str,
        walk: Walk,
        bands: int,
        table: _Table,
        fields: Mapping[str, object],
        macros: dict[str, int],
    ) -> Launch:
        source, result, columns = self.source, self.result, self.columns.taps.outputs
        is_integer = source.dtype.kind in "iu"
        limits = np.iinfo(result.dtype if is_integer else np.int32)
        alpha, beta, kappa = self.constants
        reduction = {
            "walk": walk.fields(bands, columns),
            "images": walk.images,
            "source": walk.strides[0],
            "result": walk.strides[1],
            "shift": self.shift,
            "lowest": limits.min,
            "highest": limits.max,
            "alpha": alpha,
            "beta": beta,
            "kappa": kappa,
        }
        plan = {"reduction": reduction, **fields}
        words = table.array()
        sizes = [words.size, *(math.prod(each.image[1:5]) for each in (source, result))]
        program = Program.of(
            kernel,
            max(largest_buffer(self.call), *sizes),
            REDUCTION=self.reduction,
            SOURCE=element(source.dtype),
            RESULT=element(result.dtype),
            INTEGERS=is_integer,
            **walk.macros | macros | dict(self.macros),
        )
        buffers = [source.buffer, words, result.buffer]
        return Launch(program, kernel, walk.items(bands, columns), buffers, plan)


def _band_entries(
    rows: AxisTaps, height: int, depth: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each band's first entry, and each entry's input row and weights; see `separable_bands.cl`."""
    taps, (output, source, bits) = rows.taps, rows.entries()
    keys = output // height * taps.inputs + source
    used, entry = np.unique(keys, return_inverse=True)
    band, row = np.divmod(used, taps.inputs)
    counts = np.bincount(band, minlength=ceil_div(taps.outputs, height))
    padded = counts + -counts % depth
    places = np.arange(len(used)) + np.cumsum([0, *padded - counts])[band]
    inputs, table = np.zeros(padded.sum(), np.int32), np.zeros((padded.sum(), height), np.int32)
    inputs[np.minimum(places + 1, len(inputs) - 1)] = row  # a filler reads a row that is cached
    inputs[places], table[places[entry], output % height] = row, bits
    return np.cumsum(np.r_[0, padded]), inputs, table


def _neighbours(walk: Walk, columns: Taps) -> int:
    """How many outputs have their workers side by side in a work-group.

    With fewer than four, the workers of one output are needed to fill the cache lines.
    """
    is_wide = columns.width >= _NEIGHBOURS
    return _power_below(min(walk.channels, _NEIGHBOURS)) if is_wide else _NEIGHBOURS


def _power_below(limit: int) -> int:
    """The largest power of two up to `limit`, and at least one."""
    return 1 << max(int(limit).bit_length() - 1, 0)
