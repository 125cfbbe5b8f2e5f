"""`resize`: turns a method and a size into taps for each axis, which `resample` applies."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.errors import ValidationError
from acl_jax.ops.fill import encode_constant, parse_constants
from acl_jax.ops.operands import (
    accumulator_dtype,
    parse_out,
    require_real,
    require_scales_on_channels,
    wrap_result,
    write_out,
)
from acl_jax.ops.quantized.quantize import convert_quantization, image_quantization, quantize_steps
from acl_jax.ops.sampling.resample import (
    SUM_BITS,
    fixed_point_sums,
    resample,
    round_and_saturate,
    round_sums,
)
from acl_jax.tensor.arguments import flag, one_of, pair
from acl_jax.tensor.arrays import AnyArray
from acl_jax.tensor.layout import hwc, in_layout, over_pixels, parse_layout, require_image
from acl_jax.tensor.limits import (
    LARGEST_TABLE,
    LONGEST_EXTENT,
    LONGEST_TABLE,
    require_at_most,
    require_room_before_tables,
)
from acl_jax.tensor.quantization import QuantizationInfo, parameters
from acl_jax.tensor.taps import Taps
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Parts, SubTensor, Tensor, unpack

_METHODS = ("nearest", "bilinear", "bicubic", "area")
_METHOD_ALIASES = {"nearest_neighbor": "nearest", "linear": "bilinear", "cubic": "bicubic"}
_COORDINATES = ("half_pixel", "align_corners", "asymmetric")
_COORDINATE_ALIASES = {"center": "half_pixel", "top_left": "asymmetric"}


@tensor_operator
def resize(
    x: Any,
    size: Any,
    method: str = "bilinear",
    *,
    coordinates: str = "half_pixel",
    antialias: bool = False,
    constant_values: Any = None,
    layout: str = "NHWC",
    out: SubTensor | None = None,
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Tensor:
    """Resizes each image to `size`, `(height, width)`, with PyTorch's values.

    With `r = in / out`, output `i` lies at `(i + 0.5) * r - 0.5` for `"half_pixel"`, at `i * r` for
    `"asymmetric"`, and at `i * (in - 1) / (out - 1)` for `"align_corners"`.

    - `"nearest"` finds its pixel in exact integers, and takes every dtype.
    - `"bilinear"` and `"bicubic"` repeat the edge, or read `constant_values` beyond it. With
      `antialias` they widen as the image shrinks, and weigh only the pixels inside it.
    - `"area"` is the mean of the pixels that an output touches.

    Integers are rounded and saturated. 8-bit results are the same on every back end, because their
    weights have 11 bits. That adds less than half a step of `x` to the error of rounding, unless
    an output averages several hundred pixels along one side; convert such images to floats.
    """
    source, layout = unpack("x", x), parse_layout(layout)
    require_image(source.shape, layout)
    require_scales_on_channels(source, layout)
    method = one_of("method", method, _METHODS, _METHOD_ALIASES)
    coordinates = one_of("coordinates", coordinates, _COORDINATES, _COORDINATE_ALIASES)
    antialias, size = flag("antialias", antialias), pair("size", size)
    _require_consistent(method, coordinates, antialias)
    if method != "nearest":
        require_real("x", source.dtype)
    constant = None if constant_values is None else _parse_constant(constant_values, source)
    if method in ("nearest", "area"):
        constant = None  # they never look outside the image
    require_at_most("size", size, LONGEST_TABLE)
    image = in_layout(size[0], size[1], hwc(source.shape, layout)[2], layout)
    require_room_before_tables("resize", size, (*source.shape[:-3], *image), source.dtype)
    rows, columns = (
        _build_taps(_parse_side(inputs), outputs, method, coordinates, antialias, constant is None)
        for inputs, outputs in zip(hwc(source.shape, layout), size, strict=False)
    )
    target = image_quantization(source, out_quantization, layout)
    if constant is None and target == source.quantization:
        return resample(source, rows, columns, layout=layout, backend=backend, out=out)

    into = parse_out(out, target)
    if target is not None and rows.only_picks and columns.only_picks:
        picked = unpack("x", resample(source, rows, columns, layout=layout, backend=backend))
        values = convert_quantization(picked.array, source.quantization, target)
    else:
        values = _resample_then_round(source, rows, columns, constant, target, layout, backend)
    return wrap_result(write_out(values, into), target, into)


def _require_consistent(method: str, coordinates: str, antialias: bool) -> None:
    if antialias and method == "nearest":
        raise ValidationError('antialias is for method "bilinear" or "bicubic", got "nearest"')
    if method == "area" and coordinates == "align_corners":
        raise ValidationError(
            'method "area" tiles the whole image, so coordinates cannot be "align_corners"; '
            "leave them out"
        )


def _parse_side(inputs: int) -> int:
    if jax.export.is_symbolic_dim(inputs) or inputs == 0:
        raise ValidationError(f"x must have a known, positive height and width, got {inputs}")
    require_at_most("a side of x", [inputs], LONGEST_EXTENT)
    return int(inputs)


def _parse_constant(value: object, x: Parts) -> AnyArray:
    array = parse_constants(value)
    if array.shape != ():
        raise ValidationError(f"constant_values must be one number, got shape {array.shape}")
    return encode_constant(array, x)


def _resample_then_round(
    x: Parts,
    rows: Taps,
    columns: Taps,
    constant: AnyArray | None,
    target: QuantizationInfo | None,
    layout: str,
    backend: str | None,
) -> jax.Array:
    """Resamples, adds `constant` for the taps outside the image, and only then rounds."""
    is_fixed_point = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize == 1
    if is_fixed_point:
        sums, one = fixed_point_sums(x, rows, columns, layout=layout, backend=backend), 2**SUM_BITS
    else:
        wide = (
            x
            if x.dtype == accumulator_dtype(x.dtype)
            else x.dense().astype(accumulator_dtype(x.dtype))
        )
        sums = unpack("x", resample(wide, rows, columns, layout=layout, backend=backend)).array
        one = 1
    if constant is not None:
        totals = (
            taps.fixed_point().sum(1) if is_fixed_point else taps.weights.sum(1).round(12)
            for taps in (rows, columns)
        )
        share = one - over_pixels((jnp.asarray(total, sums.dtype) for total in totals), layout)
        sums += share * jnp.where(share != 0, jnp.asarray(constant, sums.dtype), 0)
    if x.quantization is None or target is None or target == x.quantization:
        return round_sums(sums, x.dtype) if is_fixed_point else round_and_saturate(sums, x.dtype)
    steps = sums - parameters(x.quantization)[1] * one
    return quantize_steps(steps.astype(jnp.float32) / one, x.quantization, target)


@functools.lru_cache(maxsize=128)
def _build_taps(
    inputs: int, outputs: int, method: str, coordinates: str, antialias: bool, keeps_total: bool
) -> Taps:
    """The taps that resize one axis from `inputs` pixels to `outputs`.

    With `keeps_total` each output's weights sum to one. Without it, taps outside the image are
    dropped, and the caller gives their weight to a constant.
    """
    span = max(inputs, outputs) if antialias or method == "area" else outputs
    weights_needed = span * {"bilinear": 2, "bicubic": 4}.get(method, 1)
    require_at_most(
        f"the weights that take {inputs} pixels to {outputs}", [weights_needed], LARGEST_TABLE
    )
    index = np.arange(outputs)
    if method == "area":
        begin, end = index * inputs // outputs, -(-(index + 1) * inputs // outputs)
        return Taps.from_ranges(inputs, begin, end, 1 / (end - begin))

    # Output i lies at (i * step + shift) / unit, in integers so that whole pixels are hit exactly.
    corners = coordinates == "align_corners"
    step, unit = (inputs - 1, outputs - 1) if corners else (inputs, outputs)
    step, unit = (2 * step, 2 * unit) if unit else (0, 2)
    centred = coordinates == "half_pixel" or (corners and antialias)  # the second is PyTorch's way
    position = index * step + ((step - unit) // 2 if centred else 0)
    if method == "nearest":
        half = 0 if coordinates == "asymmetric" else unit // 2
        return Taps.from_indices(inputs, (position + half) // unit)

    support = max(step, unit) if antialias else unit
    reach = math.ceil((1 if method == "bilinear" else 2) * support / unit)
    sources = (position // unit)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(sources * unit - position[:, None]) / support
    if method == "bilinear":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = _cubic(distance, -0.5 if antialias else -0.75)
    inside = (sources >= 0) & (sources < inputs)
    if keeps_total and antialias:
        weights *= inside
    weights /= weights.sum(1, keepdims=True)
    if not keeps_total:
        weights *= inside
    return Taps.from_entries(
        (outputs, inputs), index[:, None], sources.clip(0, inputs - 1), weights
    )


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys' cubic interpolation weights."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))
