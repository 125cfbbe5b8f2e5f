"""One convolution's shapes, and the parts of a plan that all convolution kernels share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, encode
from acl_jax.backends.cpu.backend import threads
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.shapes.conv import (
    FilterBank,
    Phase,
    activation_fields,
    filter_and_geometry,
    phases,
)
from acl_jax.backends.shapes.image import Image
from acl_jax.core.call import Call
from acl_jax.core.geometry import Geometry

_CACHED = 128 << 10  # float32 values that a core's second-level cache can be trusted to keep


class Problem(NamedTuple):
    """One convolution, whichever operator or gradient it came from."""

    input: Image
    output: Image
    filter: FilterBank
    geometry: Geometry
    is_band: bool = False  # a part of a chain, which one thread runs on data in its cache

    @classmethod
    def of(cls, call: Call) -> Problem:
        images = Image.of(call.operands[0]), Image.of(call.result)
        return cls(*images, *filter_and_geometry(call)).flattened()

    @property
    def threads(self) -> int:
        return 1 if self.is_band else threads()

    @property
    def pixels(self) -> int:
        return self.output.n * self.output.h * self.output.w

    @property
    def merges_row(self) -> bool:
        """Whether a row of the window is contiguous, and so short that it should be one segment."""
        return (
            self.filter.groups == 1
            and self.filter.w > 1
            and self.input.w_stride == self.input.c < 16
            and self.filter.w * self.input.c <= 256
            and self.geometry.dilation[1] == self.geometry.input_dilation[1] == 1
        )

    def tiles(self, size: int) -> int:
        """How many of Winograd's cover the output."""
        return self.output.n * ceil_div(self.output.h, size) * ceil_div(self.output.w, size)

    def phases(self) -> tuple[list[Phase], list[Phase]]:
        return (
            phases(self.geometry, 0, self.output.h, self.filter.h),
            phases(self.geometry, 1, self.output.w, self.filter.w),
        )

    def phase_table(self) -> np.ndarray:
        return encode(self.phases()).view(np.uint8)

    def flattened(self) -> Problem:
        """A pointwise convolution of evenly spaced pixels, as one long row of them."""
        images = self.input, self.output
        if (
            self.filter.h * self.filter.w > 1
            or self.geometry != Geometry(dilation=self.geometry.dilation, groups=self.filter.groups)
            or any(i.h > 1 and i.h_stride != i.w * i.w_stride for i in images)
            or any(i.n > 1 and i.n_stride != i.h * i.w * i.w_stride for i in images)
            or self.filter.is_depthwise  # that kernel's threads split rows
        ):
            return self
        source, target = (image._replace(n=1, h=1, w=self.pixels) for image in images)
        return self._replace(input=source, output=target)

    @property
    def is_streamed(self) -> bool:
        """Whether the tensors are too large to be in the second-level caches."""
        size = self.pixels * self.output.c + math.prod(self.input[1:5])
        return not self.is_band and size > _CACHED * self.threads

    def layer_fields(self, activation: Any, lead_rows: int) -> list[Any]:
        """`lead_rows` is how many output rows a piece of work may span beyond its own share."""
        residual = self.output.interleaved()
        stride, reach = self.geometry.stride[0], (self.filter.h - 1) * self.geometry.dilation[0]
        streams = [
            _stream(image, rows, self.is_streamed and is_read_whole)
            for image, rows, is_read_whole in (
                (self.input, lead_rows * stride + reach // 2, stride <= self.filter.h),
                (self.output, lead_rows, True),
                (residual, lead_rows, True),
            )
        ]
        tensors = self.input, self.output, residual, self.filter
        return [*tensors, activation_fields(activation), streams]


def _stream(image: Image, lead_rows: int, is_wanted: bool) -> tuple[int, int, int]:
    size, row = math.prod(image[1:5]), image.w * image.c
    last = (
        (image.n - 1) * image.n_stride + (image.h - 1) * image.h_stride + image.w * image.w_stride
    )
    is_fetched = is_wanted and last == size and lead_rows * row <= _CACHED
    return 4 * image.offset, 4 * size * is_fetched, 4 * lead_rows * row


def block_columns(filters: int, isa: Isa) -> int:
    """The width of a panel: that of the best tile, unless it would leave a last block too thin."""
    best = 4 if isa.registers >= 32 else 2
    vectors = ceil_div(filters, isa.lanes)
    leaves_one = vectors % best == 1 and vectors % 3 != 1
    return isa.lanes * min(vectors, 3 if leaves_one else best)


def pieces_for_threads(work: int, threads: int) -> int:
    """How many items `work` multiply-adds are worth: enough to even out, few enough to be cheap."""
    return 1 if threads == 1 else max(1, min(4 * threads, work >> 18))
