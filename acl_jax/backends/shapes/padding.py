"""Padding as the kernels of every back end describe it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from acl_jax.core.call import Call, Operand


class PadAxis(NamedTuple):
    """One axis of an inner tensor and of the padded tensor around it. Strides count elements."""

    length: int
    before: int
    after: int
    inner_stride: int
    padded_stride: int

    @property
    def is_padded(self) -> bool:
        return bool(self.before or self.after)

    @property
    def padded_length(self) -> int:
        return self.before + self.length + self.after


def pad_axes(call: Call, inner: Operand, padded: Operand) -> list[PadAxis]:
    """The axes of a padding, with unpadded neighbours merged where their strides allow it."""
    widths = call.options["widths"]
    widths = ((0, 0),) * (len(inner.shape) - len(widths)) + widths
    described = zip(inner.shape, widths, inner.strides, padded.strides, strict=True)
    return merged_axes(PadAxis(length, *width, *strides) for length, width, *strides in described)


def merged_axes(given: Iterable[PadAxis]) -> list[PadAxis]:
    axes: list[PadAxis] = []
    for axis in given:
        length = axis.length
        if axis.padded_length == 1 == length:
            continue
        spans = (length * axis.inner_stride, length * axis.padded_stride)
        if axes and not (axis.is_padded or axes[-1].is_padded) and axes[-1][3:] == spans:
            axis = axis._replace(length=length * axes.pop().length)
        axes.append(axis)
    return axes


def interior(call: Call) -> Operand:
    """The part of `fill_border`'s operand that lies inside the ring."""
    whole, widths = call.operands[0], call.options["widths"]
    lead = len(whole.shape) - len(widths)
    ring = list(zip(whole.shape[lead:], whole.strides[lead:], widths, strict=True))
    shape = (*whole.shape[:lead], *(n - sum(width) for n, _, width in ring))
    offset = whole.offset + sum(stride * width[0] for _, stride, width in ring)
    return Operand(shape, whole.dtype, whole.strides, offset, whole.array)
