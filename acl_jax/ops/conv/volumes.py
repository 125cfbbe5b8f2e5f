"""The convolutions of volumes, such as videos and medical scans."""

from __future__ import annotations

from typing import Any

import jax

from acl_jax.core.backend import with_precision
from acl_jax.errors import ValidationError
from acl_jax.ops.activation import Activation
from acl_jax.ops.conv.convolution import allows_winograd, convolve
from acl_jax.ops.conv.hwio import as_hwio, is_quantized
from acl_jax.ops.conv.layers import needs_plain_sums
from acl_jax.ops.movement.relayout import channels_first, channels_last
from acl_jax.ops.operands import parse_floats, parse_out, write_out
from acl_jax.ops.sliding import parse_geometry, parse_transposed_geometry
from acl_jax.tensor.arguments import entry_point, one_of
from acl_jax.tensor.layout import VOLUME_LAYOUTS, require_image
from acl_jax.tensor.view import Parts, SubTensor


@entry_point
def conv3d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    groups: int = 1,
    activation: str | Activation | None = None,
    residual: Any = None,
    layout: str = "NDHWC",
    winograd: bool | None = None,
    out: SubTensor | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`conv2d` for volumes of floats, where `w` is `[kd, kh, kw, C / groups, filters]`.

    `layout` is `"NDHWC"` or `"NCDHW"`, and sizes are `(depth, height, width)`. A window that is
    3x3 in the plane may run as Winograd's algorithm there, whatever its depth.
    """
    source, layout = _parse_volume(x, layout, backend)
    weights = _parse_weights("conv3d", w, groups)
    size, window = source.shape[-4:-1], weights.shape[:3]
    geometry = parse_geometry(size, window, stride, padding, dilation, groups)
    if residual is not None and layout == "NCDHW":
        values = parse_floats("residual", residual).dense()
        residual = channels_last(values[(None,) * (4 - values.ndim)], layout, backend)
    options = {
        "geometry": geometry,
        "activation": activation,
        "backend": with_precision(backend, precision),
    }
    return _convolve(source, weights, bias, residual, layout, winograd, out, **options)


@entry_point
def conv3d_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = "VALID",
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | Activation | None = None,
    layout: str = "NDHWC",
    winograd: bool | None = None,
    out: SubTensor | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`conv2d_transpose` for volumes of floats. `w` is `[kd, kh, kw, C, filters / groups]`."""
    source, layout = _parse_volume(x, layout, backend)
    weights = _parse_weights("conv3d_transpose", w, groups)
    geometry = parse_transposed_geometry(
        source.shape[-4:-1], weights.shape[:3], stride, padding, output_padding, dilation, groups
    )
    options = {
        "geometry": geometry,
        "activation": activation,
        "backend": with_precision(backend, precision),
    }
    return _convolve(source, weights, bias, None, layout, winograd, out, **options)


def _parse_volume(x: object, layout: str, backend: str | None) -> tuple[Parts, str]:
    """The volume with its channels last, and the layout that it came in."""
    source, layout = parse_floats("x", x), one_of("layout", layout, VOLUME_LAYOUTS)
    require_image(source.shape, layout)
    if layout == "NCDHW":
        source = Parts(channels_last(source.dense(), layout, backend))
    return source, layout


def _parse_weights(operator: str, w: object, groups: int) -> Any:
    if is_quantized(w):
        raise ValidationError("w must hold floats, got a QTensor")
    return as_hwio(operator, w, groups)[0]


def _convolve(
    x: Parts,
    w: object,
    bias: object,
    residual: object,
    layout: str,
    winograd: bool | None,
    out: SubTensor | None,
    **options: Any,
) -> jax.Array:
    options["winograd"] = allows_winograd(winograd) and not needs_plain_sums(w)
    if layout == "NDHWC":
        return convolve(x, w, bias, residual, out=out, **options)
    result = channels_first(convolve(x, w, bias, residual, **options), layout, options["backend"])
    return write_out(result, parse_out(out, None))
