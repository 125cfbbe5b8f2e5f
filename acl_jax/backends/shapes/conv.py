"""A convolution's weights, phases and activation as the kernels of every back end describe them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.core.call import Call
from acl_jax.core.geometry import Geometry


class FilterBank(NamedTuple):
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
    def of(cls, hwio: Sequence[int], groups: int) -> FilterBank:
        h, w, channels, total = hwio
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
    if call.name != "conv2d_input_adjoint":
        return filter, geometry
    sizes = call.result.shape[-3:-1], source.shape[-3:-1], w.shape[:2]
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
