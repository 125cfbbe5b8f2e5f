"""Where a pooling window lies along one axis."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from acl_jax.tensor.taps import Taps


class Sweep(NamedTuple):
    """`outputs` positions of a window over `inputs` pixels, padded by `before` and `after`.

    The last position may hang over the end of the padding.
    """

    inputs: int
    outputs: int
    window: int
    stride: int
    before: int = 0
    after: int = 0

    @property
    def padding(self) -> tuple[int, int]:
        """The padding with which exactly `outputs` whole windows fit."""
        reach = (self.outputs - 1) * self.stride + self.window
        return self.before, max(0, reach - self.before - self.inputs)

    def begins(self) -> np.ndarray:
        """The first pixel of each window. It is negative inside the padding."""
        return np.arange(self.outputs) * self.stride - self.before

    def counts(self, exclude_padding: bool) -> np.ndarray:
        """The number of pixels in each window, less any that hang over the end of the padding."""
        low, high = (0, 0) if exclude_padding else (self.before, self.after)
        begins = self.begins()
        ends = np.minimum(begins + self.window, self.inputs + high)
        return np.maximum(ends - np.maximum(begins, -low), 0)

    def divisors(self, exclude_padding: bool) -> np.ndarray:
        """What a mean divides each window's sum by."""
        return np.maximum(self.counts(exclude_padding), 1)

    def taps(self, weight: np.ndarray | float = 1.0) -> Taps:
        """The sum over each window, times `weight`."""
        return Taps.from_ranges(self.inputs, self.begins(), self.begins() + self.window, weight)


class Windows(NamedTuple):
    """Windows whose pixels are `dilation` apart, or without a `sweep`, PyTorch's adaptive ones."""

    inputs: int
    outputs: int
    sweep: Sweep | None = None  # its window is what the pixels span
    dilation: int = 1

    def table(self) -> np.ndarray:
        """For each window, the first of its pixels that is in the image, and how many are."""
        if self.sweep is None:
            edges = np.arange(self.outputs + 1) * self.inputs
            first, end = edges[:-1] // self.outputs, -(-edges[1:] // self.outputs)
        else:
            begins = self.sweep.begins()
            first = np.where(begins < 0, begins % self.dilation, begins)
            end = np.minimum(begins + self.sweep.window, self.inputs)
        counts = np.maximum(-((first - end) // self.dilation), 0)
        return np.column_stack([first * (counts > 0), counts]).astype(np.int32)
