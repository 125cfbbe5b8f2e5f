"""A batch of images as the kernels of every back end describe it."""

from __future__ import annotations

import math
from typing import NamedTuple

from acl_jax.core.call import Call, Operand
from acl_jax.tensor.layout import hwc


class Image(NamedTuple):
    """A strided batch of images, in elements. Its batch axes are merged into `n`."""

    offset: int
    n: int
    h: int
    w: int
    c: int
    n_stride: int
    h_stride: int
    w_stride: int
    c_stride: int

    @classmethod
    def of(cls, operand: Operand, layout: str = "NHWC") -> Image:
        n_stride = operand.strides[-4] if len(operand.shape) > 3 else 0
        return cls(
            operand.offset,
            math.prod(operand.shape[:-3]),
            *hwc(operand.shape, layout),
            n_stride,
            *hwc(operand.strides, layout),
        )

    def interleaved(self) -> Image:
        """A dense NHWC image of the same size."""
        n, h, w, c = self[1:5]
        return Image(0, n, h, w, c, h * w * c, w * c, c, 1)


def source_and_result(call: Call) -> tuple[Image, Image]:
    layout = call.options["layout"]
    return Image.of(call.operands[0], layout), Image.of(call.result, layout)
