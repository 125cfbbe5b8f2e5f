"""Convolution in plain `lax`, to compare ours with."""

from jax import lax


def lax_conv(
    x, w, stride=(1, 1), padding="VALID", dilation=(1, 1), input_dilation=(1, 1), groups=1
):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, stride, padding, input_dilation, dilation, numbers, groups, precision="highest"
    )
