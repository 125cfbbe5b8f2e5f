"""Convolution in plain `lax`, to compare ours with."""

import numpy as np
from jax import lax


def lax_conv(
    x, w, stride=(1, 1), padding="VALID", dilation=(1, 1), input_dilation=(1, 1), groups=1
):
    numbers = ("NHWC", "HWIO", "NHWC")
    if not isinstance(padding, str):  # XLA reads out of bounds if it crops and pads one axis
        config = [(*sides, gap - 1) for sides, gap in zip(padding, input_dilation, strict=True)]
        x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *config, (0, 0, 0)])
        padding, input_dilation = "VALID", (1, 1)
    return lax.conv_general_dilated(
        x, w, stride, padding, input_dilation, dilation, numbers, groups, precision="highest"
    )
