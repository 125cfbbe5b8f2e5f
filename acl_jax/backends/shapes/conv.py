"""A convolution's weights, phases and activation as the kernels of every back end describe them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.core.call import Call
from acl_jax.core.geometry import Geometry


class FilterBank(NamedTuple):
    """Strided weights. `channels` and `filters` are those of one group.

    The planes of a 3-D window lie one below the other, and `h` counts the rows of them all.
    """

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
    def of(cls, hwio: Sequence[int], groups: int) -> FilterBank:
        h, (w, channels, total) = math.prod(hwio[:-3]), hwio[-3:]
        strides = (w * channels * total, channels * total, total, 1, total // groups)
        return cls(0, h, w, channels, total // groups, groups, *strides)

    def transposed(self) -> FilterBank:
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


def filter_and_geometry(call: Call) -> tuple[FilterBank, Geometry]:
    """Of a convolution, or of its gradient in the input, which is another convolution."""
    (source, w), geometry = call.operands[:2], call.options["geometry"]
    filter = FilterBank.of(w.shape, geometry.groups)
    if not call.name.endswith("input_adjoint"):
        return filter, geometry
    sizes = geometry.size_of(call.result.shape), geometry.size_of(source.shape), w.shape[:-2]
    return filter.transposed(), geometry.transposed(*sizes)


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


def phases(geometry: Geometry, axis: int, outputs: int, window: int) -> list[Phase]:
    stride, dilation = geometry.stride[axis], geometry.dilation[axis]
    spacing, before = geometry.input_dilation[axis], geometry.padding[axis][0]
    period, tap_step = (spacing // math.gcd(spacing, step) for step in (stride, dilation))
    found = []
    for first in range(min(period, outputs)):
        start = first * stride - before
        on_pixels = (
            k for k in range(min(tap_step, window)) if (start + k * dilation) % spacing == 0
        )
        tap = next(on_pixels, window)
        found.append(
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
    return found


class Planes(NamedTuple):
    """One phase of a convolution's depth. An `Image` of volumes has `n` planes in all."""

    phase: Phase
    inputs: int  # in one volume
    outputs: int
    window_rows: int  # in one plane of the window

    @classmethod
    def flat(cls, window_rows: int) -> Planes:
        """Those of a 2-D layer."""
        return cls(Phase(1, 0, 1, 1, 0, 1, 0, 1, 1), 1, 1, window_rows)

    @classmethod
    def each(
        cls, geometry: Geometry, x: Sequence[int], w: Sequence[int], result: Sequence[int]
    ) -> list[Planes]:
        """Every phase, from the shapes of the input, the weights and the result."""
        if geometry.rank == 2:
            return [cls.flat(w[0])]
        return [
            cls(phase, x[-4], result[-4], w[1]) for phase in phases(geometry, 0, result[-4], w[0])
        ]

    @property
    def is_identity(self) -> bool:
        """Whether each plane of the result is made from its own plane of the input alone."""
        phase = self.phase
        is_aligned = phase.first_input == 0 and phase.stride == phase.taps == 1
        return is_aligned and self.inputs == self.outputs == phase.outputs
