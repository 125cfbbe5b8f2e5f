"""How a window moves over an image or a volume, for operators and back ends alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from acl_jax.tensor.arguments import Pair


def span(window: int, dilation: int) -> int:
    """The pixels from a dilated window's first tap to its last."""
    return (window - 1) * dilation + 1


class Geometry(NamedTuple):
    """The fields mean what they do in `lax.conv_general_dilated`; padding may be negative."""

    stride: tuple[int, ...] = (1, 1)
    padding: tuple[Pair, ...] = ((0, 0), (0, 0))
    dilation: tuple[int, ...] = (1, 1)
    input_dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def plane(self) -> Geometry:
        """That of the last two axes."""
        return Geometry._make([*(field[-2:] for field in self[:4]), self.groups])

    def size_of(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The axes of a channels-last shape that the window moves along."""
        return tuple(shape[-1 - self.rank : -1])

    def spread(self, size: Sequence[int]) -> list[int]:
        """The input's size with the zeros that input dilation puts between pixels."""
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
            stride=self.input_dilation, padding=tuple(padding), input_dilation=self.stride
        )

    def reads_single_pixels(self, window: Sequence[int]) -> bool:
        """Whether each output comes from one pixel of the input, and none from padding."""
        is_padded = any(side for sides in self.padding for side in sides)
        return max(*window, *self.input_dilation) == 1 and not is_padded
