"""Quantized layers in int64 NumPy, written from ACL's description and sharing no code with ours."""

import math

import numpy as np


def centred(q):
    return np.asarray(q.values, np.int64) - np.asarray(q.quantization.zero_point)


def sums(x, w, geometry):
    """The NHWC convolution of int64 arrays."""
    (top, bottom), (left, right) = geometry.padding
    spread = np.zeros((len(x), *geometry.spread(x.shape[1:3]), x.shape[3]), np.int64)
    spread[:, :: geometry.input_dilation[0], :: geometry.input_dilation[1]] = x
    padded = np.pad(spread, np.maximum([(0, 0), *geometry.padding, (0, 0)], 0))
    padded = padded[:, max(-top, 0) : min(bottom, 0) or None, max(-left, 0) : min(right, 0) or None]
    spans = [(k - 1) * gap + 1 for k, gap in zip(w.shape[:2], geometry.dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    (sy, sx), (dy, dx) = geometry.stride, geometry.dilation
    windows = windows[:, ::sy, ::sx, :, ::dy, ::dx]
    windows = windows.reshape(*windows.shape[:3], geometry.groups, *w.shape[2:3], *w.shape[:2])
    grouped = w.reshape(*w.shape[:3], geometry.groups, -1)
    return np.einsum("nhwgcyx,yxcgf->nhwgf", windows, grouped).reshape(*windows.shape[:3], -1)


def fixed_point(values, multiplier, shift):
    values, multiplier, shift = (np.asarray(v, np.int64) for v in (values, multiplier, shift))
    shifted = (values << np.maximum(-shift, 0)).astype(np.int32).astype(np.int64)
    high, right = np.minimum((shifted * multiplier + 2**30) >> 31, 2**31 - 1), np.maximum(shift, 0)
    return np.sign(high) * ((np.abs(high) + (1 << right) // 2) >> right)


def layer(x, w, bias, residual, geometry, result=None, bounds=None, single_rounding=False):
    """The stored result, or float32 if there is no quantization for it."""
    total = sums(centred(x), centred(w), geometry) + (0 if bias is None else bias)
    unit = np.float32(result.scale if result else 1)
    scales = np.float32(x.quantization.scale) * np.float32(w.quantization.scale) / unit
    real = total.astype(np.float32) * scales
    if residual is not None:
        real += np.float32(centred(residual)) * (np.float32(residual.quantization.scale) / unit)
    if result is None:
        return np.clip(real, *np.float32(bounds or (-np.inf, np.inf)))
    steps = np.rint(real)
    if not single_rounding and residual is None:
        fractions, exponents = np.frexp(np.float64(scales))
        steps = fixed_point(total, np.rint(fractions * 2**31), -exponents)
    if bounds:
        ratios = (float(np.float32(bound) / unit) for bound in bounds)
        steps = np.clip(steps, *(math.copysign(np.floor(abs(r) + 0.5), r) for r in ratios))
    limits = np.iinfo(result.dtype)
    return np.clip(steps + result.zero_point, limits.min, limits.max).astype(result.dtype)
