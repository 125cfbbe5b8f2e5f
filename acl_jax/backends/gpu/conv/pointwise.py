"""Recognizes the convolutions that are plain matrix products: dense layers and 1x1 windows."""

from __future__ import annotations

import math

import numpy as np

from acl_jax.backends.gpu.matmul.matrices import Matrices
from acl_jax.backends.gpu.matmul.product import Products
from acl_jax.backends.shapes.conv import filter_and_geometry
from acl_jax.core.call import Call
from acl_jax.regions.formula import merge_axes


def find_product(call: Call) -> Products | None:
    """The product with a row for each pixel, if the pixels of every operand are evenly spaced."""
    (x, w, _, residual), y = call.operands[:4], call.result
    bank, geometry = filter_and_geometry(call)
    is_pointwise = (
        math.prod(w.shape[:-2]) == bank.groups == 1
        and {*geometry.stride, *geometry.input_dilation} == {1}
        and not np.any(geometry.padding)
    )
    if not is_pointwise:
        return None
    images = x, residual or y, y
    pixels = merge_axes(y.shape[:-1], [each.strides[:-1] for each in images]) or [(1, (0, 0, 0))]
    if len(pixels) > 1:
        return None
    ((rows, steps),) = pixels
    inputs, *outputs = (
        Matrices(each.offset, (), step, 1) for each, step in zip(images, steps, strict=True)
    )
    weights = Matrices(bank.offset, (), bank.filter_stride, bank.channel_stride)
    return Products((), rows, bank.filters, bank.channels, inputs, weights, *outputs)
