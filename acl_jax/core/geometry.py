"""How a window moves over an image. Operators and back ends both need the arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from acl_jax.tensor.arguments import Pair, Sides


def span(window: int, dilation: int) -> int:
    """The pixels from a dilated window's first tap to its last."""
    return (window - 1) * dilation + 1


class Geometry(NamedTuple):
    """The fields mean what they do in `lax.conv_general_dilated`; padding may be negative."""

    stride: Pair = (1, 1)
    padding: Sides = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)
    input_dilation: Pair = (1, 1)
    groups: int = 1

    def spread(self, size: Sequence[int]) -> list[int]:
        """The input's height and width with the zeros that input dilation puts between pixels."""
        return [max(0, (n - 1) * gap + 1) for n, gap in zip(size, self.input_dilation, strict=True)]

    def output_size(self, size: Sequence[int], window: Sequence[int]) -> list[int]:
        """How many whole windows fit along each axis: zero or less if none does."""
        axes = zip(self.spread(size), window, self.stride, self.padding, self.dilation, strict=True)
        return [(n + sum(sides) - span(k, gap)) // step + 1 for n, k, step, sides, gap in axes]

    def transposed(
        self, size: Sequence[int], output: Sequence[int], window: Sequence[int]
    ) -> Geometry:
        """The convolution, with a flipped window, that takes `output` back to `size`."""
        padding = []
        for axis, spread in enumerate(self.spread(size)):
            reach = (window[axis] - 1) * self.dilation[axis]
            before = reach - self.padding[axis][0]
            padding.append(
                (before, spread + reach - before - (output[axis] - 1) * self.stride[axis] - 1)
            )
        return self._replace(
            stride=self.input_dilation, padding=(padding[0], padding[1]), input_dilation=self.stride
        )

    def reads_single_pixels(self, window: Sequence[int]) -> bool:
        """Whether each output comes from one pixel of the input, and none from padding."""
        is_padded = any(side for sides in self.padding for side in sides)
        return max(*window, *self.input_dilation) == 1 and not is_padded
