"""A convolution's geometry as the kernels take it; `kernels/cpu/conv.h` has the same structs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.launch import threads
from acl_jax.backends.plan import Image, ceil_div, encode
from acl_jax.core.geometry import Geometry

FUNCTIONS = (None, "clamp", "leaky_relu", "hard_swish", "swish", "logistic", "gelu", "gelu_tanh")
_CACHED = 128 << 10  # float32 values that a core's second-level cache can be trusted to keep


def activation_fields(activation: Any) -> tuple[int, float, float]:
    if activation is None:
        return 0, 0.0, 0.0
    if activation.bounds:
        return FUNCTIONS.index("clamp"), activation.bounds[1], activation.bounds[0]
    return FUNCTIONS.index(activation.name), activation.a, activation.b


class Filter(NamedTuple):
    """Strided weights. `channels` and `filters` are those of one group."""

    offset: int
    h: int
    w: int
    channels: int
    filters: int
    groups: int
    h_stride: int
    w_stride: int
    channel_stride: int
    filter_stride: int
    group_stride: int

    @classmethod
    def of(cls, hwio: Sequence[int], groups: int) -> Filter:
        h, w, channels, total = hwio
        strides = (w * channels * total, channels * total, total, 1, total // groups)
        return cls(0, h, w, channels, total // groups, groups, *strides)

    def transposed(self) -> Filter:
        """The same weights, flipped, with channels and filters changing places."""
        return self._replace(
            offset=(self.h - 1) * self.h_stride + (self.w - 1) * self.w_stride,
            channels=self.filters,
            filters=self.channels,
            h_stride=-self.h_stride,
            w_stride=-self.w_stride,
            channel_stride=self.filter_stride,
            filter_stride=self.channel_stride,
        )

    @property
    def is_depthwise(self) -> bool:
        return self.channels == self.filters == 1

    @property
    def depth(self) -> int:
        return self.h * self.w * self.channels


class Phase(NamedTuple):
    """The outputs along one axis that meet the same taps."""

    outputs: int
    first_output: int
    output_step: int
    taps: int
    first_tap: int
    tap_step: int
    first_input: int
    stride: int
    dilation: int


def _phases(geometry: Geometry, axis: int, outputs: int, window: int) -> list[Phase]:
    stride, dilation = geometry.stride[axis], geometry.dilation[axis]
    spacing, before = geometry.input_dilation[axis], geometry.padding[axis][0]
    period, tap_step = (spacing // math.gcd(spacing, step) for step in (stride, dilation))
    phases = []
    for first in range(min(period, outputs)):
        start = first * stride - before
        on_pixels = (
            k for k in range(min(tap_step, window)) if (start + k * dilation) % spacing == 0
        )
        tap = next(on_pixels, window)
        phases.append(
            Phase(
                outputs=ceil_div(outputs - first, period),
                first_output=first,
                output_step=period,
                taps=ceil_div(window - tap, tap_step),
                first_tap=tap % window,
                tap_step=tap_step,
                first_input=(start + tap * dilation) // spacing,
                stride=period * stride // spacing,
                dilation=tap_step * dilation // spacing,
            )
        )
    return phases


class Problem(NamedTuple):
    """One convolution, whichever operator or gradient it came from."""

    input: Image
    output: Image
    filter: Filter
    geometry: Geometry
    is_band: bool = False  # a part of a chain, which one thread runs on data in its cache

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

    def phases(self) -> tuple[list[Phase], list[Phase]]:
        return (
            _phases(self.geometry, 0, self.output.h, self.filter.h),
            _phases(self.geometry, 1, self.output.w, self.filter.w),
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
        n, h, w, c = self.output[1:5]
        residual = Image(0, n, h, w, c, h * w * c, w * c, c, 1)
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
