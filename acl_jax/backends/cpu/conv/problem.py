"""One convolution's shapes, and the parts of a plan that all convolution kernels share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import threads
from acl_jax.backends.cpu.epilogue import activation_fields
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.sources import encode_table
from acl_jax.backends.shapes.conv import (
    FilterBank,
    Phase,
    Planes,
    filter_and_geometry,
    phases,
)
from acl_jax.backends.shapes.image import Image
from acl_jax.core.call import Call
from acl_jax.core.geometry import Geometry

_CACHED = 128 << 10  # float32 values that a core's second-level cache can be trusted to keep
_FEW_CHANNELS = 16  # below this, starting on a tap costs as much as its products
_LONGEST_MERGED_ROW = 256  # values; a row that hangs over the image's side is copied
_LONGEST_INNER_ROW = 2048  # the same, if few rows hang over
_FEWEST_COLUMNS = 8  # of one channel's output; with fewer, most of each vector would be wasted
_LONGEST_REACH = 1 << 18  # of a row of its window, whose inputs are copied to scratch memory
_ITEM_WORK = 1 << 18  # multiply-adds; less is not worth a piece of work of its own


class Problem(NamedTuple):
    """One convolution, whichever operator or gradient it came from."""

    input: Image
    output: Image
    bank: FilterBank
    geometry: Geometry  # in the plane
    planes: Planes
    is_band: bool = False  # a part of a chain, which one thread runs on data in its cache

    @classmethod
    def each(cls, call: Call) -> list[Problem]:
        """One for each phase of the depth. The first has the most outputs."""
        (x, w), (bank, geometry) = call.operands[:2], filter_and_geometry(call)
        output, problems = Image.of(call.result), []
        for planes in Planes.each(geometry, x.shape, w.shape, call.result.shape):
            own = output._replace(n=output.n // planes.outputs * planes.phase.outputs)
            problems.append(cls(Image.of(x), own, bank, geometry.plane, planes).flatten())
        return problems

    @property
    def threads(self) -> int:
        return 1 if self.is_band else threads()

    @property
    def pixels(self) -> int:
        return self.output.n * self.output.h * self.output.w

    @property
    def merges_row(self) -> bool:
        """Whether a row of the window is contiguous, and so short that it should be one segment."""
        few_hang_over = 8 * sum(self.geometry.padding[1]) <= self.input.w
        longest = _LONGEST_INNER_ROW if few_hang_over else _LONGEST_MERGED_ROW
        return (
            self.bank.groups == 1
            and self.bank.w > 1
            and self.input.w_stride == self.input.c < _FEW_CHANNELS
            and self.bank.w * self.input.c <= longest
            and self.geometry.dilation[1] == self.geometry.input_dilation[1] == 1
        )

    @property
    def is_one_channel(self) -> bool:
        """Whether it is for the kernels whose vectors run along the rows of a single channel."""
        return (
            self.input.c == self.output.c == 1
            and self.planes == Planes.flat(self.bank.h)
            and self.input.w_stride == self.output.w_stride == 1
            and runs_along_rows(self.geometry, self.output.w, self.bank.w)
        )

    def tiles(self, size: int) -> int:
        """How many of Winograd's cover the output."""
        return self.output.n * ceil_div(self.output.h, size) * ceil_div(self.output.w, size)

    def phases(self) -> tuple[list[Phase], list[Phase]]:
        return (
            phases(self.geometry, 0, self.output.h, self.planes.window_rows),
            phases(self.geometry, 1, self.output.w, self.bank.w),
        )

    def phase_table(self) -> np.ndarray:
        rows, columns = self.phases()
        return encode_table("conv", "Phase", [*rows, *columns])

    def phase_grid(self) -> Fields:
        return dict(zip(("rows", "columns"), map(len, self.phases()), strict=True))

    def flatten(self) -> Problem:
        """A pointwise convolution of evenly spaced pixels, as one long row of them."""
        images = self.input, self.output
        if (
            self.bank.h * self.bank.w > 1
            or not self.planes.is_identity
            or self.geometry != Geometry(dilation=self.geometry.dilation, groups=self.bank.groups)
            or any(i.h > 1 and i.h_stride != i.w * i.w_stride for i in images)
            or any(i.n > 1 and i.n_stride != i.h * i.w * i.w_stride for i in images)
            or self.bank.is_depthwise  # that kernel's threads split rows
        ):
            return self
        source, target = (image._replace(n=1, h=1, w=self.pixels) for image in images)
        return self._replace(input=source, output=target, planes=Planes.flat(1))

    @property
    def is_streamed(self) -> bool:
        """Whether the tensors are too large to be in the second-level caches."""
        size = self.pixels * self.output.c + math.prod(self.input[1:5])
        return not self.is_band and size > _CACHED * self.threads

    def tensor_fields(self) -> dict[str, Any]:
        """What float and 8-bit layers have in common."""
        residual = self.output.interleaved()
        return {"input": self.input, "output": self.output, "residual": residual, "bank": self.bank}

    def layer_fields(self, activation: Any, lead_rows: int = 0) -> Fields:
        """`lead_rows` is how many output rows a piece of work may span beyond its own share."""
        stride, rows = self.geometry.stride[0], self.planes.window_rows
        reach = (rows - 1) * self.geometry.dilation[0]
        is_read_whole = self.is_streamed and stride <= rows
        streams = {
            "input": _stream(self.input, lead_rows * stride + reach // 2, is_read_whole),
            "output": _stream(self.output, lead_rows, self.is_streamed),
            "residual": _stream(self.output.interleaved(), lead_rows, self.is_streamed),
        }
        fields = {"planes": self.planes, "activation": activation_fields(activation)}
        return self.tensor_fields() | fields | {"streams": streams}


def _stream(image: Image, lead_rows: int, is_wanted: bool) -> Fields:
    """How a kernel fetches a float32 tensor ahead. Only one without gaps is fetched."""
    size, row = math.prod(image[1:5]), image.w * image.c
    last = (
        (image.n - 1) * image.n_stride + (image.h - 1) * image.h_stride + image.w * image.w_stride
    )
    is_fetched = is_wanted and last == size and lead_rows * row <= _CACHED
    return {
        "first_byte": 4 * image.offset,
        "bytes": 4 * size * is_fetched,
        "lead": 4 * lead_rows * row,
    }


def runs_along_rows(geometry: Geometry, columns: int, window_columns: int) -> bool:
    """Whether a convolution of one channel, with so many output columns, gets its own kernel."""
    return (
        geometry.input_dilation == (1, 1)
        and geometry.stride[1] == 1
        and columns >= _FEWEST_COLUMNS
        and window_columns * geometry.dilation[1] <= _LONGEST_REACH
    )


def block_columns(filters: int, isa: Isa) -> int:
    """The width of a panel: that of the best tile, unless it would leave a last block too thin."""
    best = 4 if isa.registers >= 32 else 2
    vectors = ceil_div(filters, isa.lanes)
    leaves_one = vectors % best == 1 and vectors % 3 != 1
    return isa.lanes * min(vectors, 3 if leaves_one else best)


def pieces_for_threads(work: int, threads: int) -> int:
    """How many items `work` multiply-adds are worth: enough to even out, few enough to be cheap."""
    return 1 if threads == 1 else max(1, min(4 * threads, work // _ITEM_WORK))
