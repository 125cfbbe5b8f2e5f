"""`roi_pool`: the maximum over each bin of each region of interest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.ops.detection.rois import is_usable, parse_output_size, parse_rois
from acl_jax.ops.fill import fill_scalar, zero_fill
from acl_jax.ops.operands import require_real, require_scales_on_channels
from acl_jax.ops.quantized.quantize import convert_quantization, output_quantization
from acl_jax.ops.rounding import divide
from acl_jax.tensor.arguments import Pair, one_of, real
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.layout import channel_axis, hwc, in_layout, parse_layout, require_image
from acl_jax.tensor.quantization import QTensor, QuantizationInfo, fit_to_shape
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Tensor, unpack


@tensor_operator
def roi_pool(
    x: Any,
    rois: Any,
    output_size: Any,
    spatial_scale: float = 1.0,
    *,
    convention: str = "acl",
    layout: str = "NHWC",
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Tensor:
    """Max-pools each row `(image, x1, y1, x2, y2)` of `rois` to `output_size`.

    With `convention="acl"` the far corner is excluded and bins never overlap; with `"torchvision"`
    it is included and bins round outwards. An empty bin gives real zero, and so does a row with
    an image index out of range or a scaled corner that is NaN or beyond 2**24. A NaN in a bin
    gives NaN. The gradient goes to the first maximum of each bin, and not to `rois`.
    """
    source, layout = unpack("x", x), parse_layout(layout)
    require_image(source.shape, layout, one_batch_axis=True)
    require_scales_on_channels(source, layout)
    target = output_quantization(source, out_quantization)
    values = _roi_pool.bind(
        source,
        parse_rois(rois),
        backend=backend,
        size=parse_output_size(output_size),
        scale=real("spatial_scale", spatial_scale, positive=True),
        convention=one_of("convention", convention, ("acl", "torchvision")),
        layout=layout,
        fill=zero_fill(source.quantization),
    )
    if target is None:
        return values
    target = fit_to_shape(target, values.shape)
    return QTensor(convert_quantization(values, source.quantization, target), target)


def _shape(x: Shaped, rois: Shaped, *_: Struct, size: Pair, layout: str, **__: object) -> Struct:
    require_real("x", x.dtype)
    return Struct((rois.shape[0], *in_layout(*size, hwc(x.shape, layout)[2], layout)), x.dtype)


def _bin_members(
    first: jax.Array, last: jax.Array, bins: int, length: int, scale: float, convention: str
) -> jax.Array:
    """`[bins, length]`: which pixels of one axis each bin holds. Edges are computed in float32."""

    def to_pixels(value: jax.Array) -> jax.Array:
        return lax.round(value * np.float32(scale), lax.RoundingMethod.AWAY_FROM_ZERO)

    indices = np.arange(bins + 1, dtype=np.float32)
    if convention == "acl":
        edges = jnp.floor(indices / np.float32(bins) * jnp.maximum(to_pixels(last - first), 1))
        begin, end = edges[:-1], edges[1:]
    else:
        extent = jnp.maximum(to_pixels(last) - to_pixels(first) + 1, 1)
        edges = divide(extent, bins) * indices
        begin, end = jnp.floor(edges[:-1]), jnp.ceil(edges[1:])
    pixel = jnp.arange(length) - to_pixels(first).astype(jnp.int32)
    return (pixel >= begin.astype(jnp.int32)[:, None]) & (pixel < end.astype(jnp.int32)[:, None])


def _take_at_maxima(
    x: jax.Array,
    rois: jax.Array,
    values: jax.Array,
    *,
    size: Pair,
    scale: float,
    convention: str,
    layout: str,
    fill: bytes,
) -> jax.Array:
    """`values`, which is shaped like `x`, at the first maximum of `x` in each bin."""
    empty = fill_scalar(fill, values.dtype)
    if 0 in x.shape:
        return jnp.full(_shape(x, rois, size=size, layout=layout).shape, empty)
    x, values = (jnp.moveaxis(array, channel_axis(layout), -1) for array in (x, values))
    images, height, width, channels = x.shape

    def locate(roi: jax.Array) -> tuple[jax.Array, ...]:
        usable = is_usable(roi, images, scale)
        image, x1, y1, x2, y2 = jnp.where(usable, roi, 0)
        rows = _bin_members(y1, y2, size[0], height, scale, convention)
        columns = _bin_members(x1, x2, size[1], width, scale, convention)
        pixels = x[image.astype(jnp.int32)]
        in_rows, column = _first_maximum(pixels[:, None], columns[None, :, :, None], axis=2)
        _, row = _first_maximum(in_rows[None], rows[:, :, None, None], axis=1)
        row = jnp.minimum(row, height - 1)
        column = jnp.minimum(jnp.take_along_axis(column, row, axis=0), width - 1)
        filled = usable & rows.any(1)[:, None, None] & columns.any(1)[:, None]
        return image.astype(jnp.int32), row, column, filled

    image, row, column, filled = lax.map(locate, rois)
    found = values[image[:, None, None, None], row, column, jnp.arange(channels)]
    return jnp.moveaxis(jnp.where(filled, found, empty), -1, channel_axis(layout))


def _first_maximum(x: jax.Array, member: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """The maximum over the members along `axis`, NaN being the largest, and its first index."""
    lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    best = jnp.max(jnp.where(member, x, np.asarray(lowest, x.dtype)), axis, keepdims=True)
    any_nan = jnp.any(member & (x != x), axis, keepdims=True)
    hit = member & jnp.where(any_nan, x != x, x == best)
    index = lax.broadcasted_iota(jnp.int32, hit.shape, axis)
    best = jnp.where(any_nan, jnp.nan, best) if jnp.issubdtype(x.dtype, jnp.floating) else best
    return best.squeeze(axis), jnp.min(jnp.where(hit, index, hit.shape[axis]), axis)


def _jvp(
    operands: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    backend: Choice,
    **options: Any,
) -> tuple[jax.Array, jax.Array | None]:
    result = _roi_pool.bind(*operands, backend=backend, **options)
    if tangents[0] is None:
        return result, None
    return result, _tangent.bind(*operands, tangents[0], backend=backend.lenient(), **options)


_roi_pool = Operator(
    "roi_pool",
    _shape,
    lambda x, rois, **options: _take_at_maxima(x, rois, x, **options),
    Batch("n,k->k"),
    jvp=_jvp,
    image_index=1,
)
_tangent = Operator(
    "roi_pool_tangent",
    _shape,
    _take_at_maxima,
    Batch("n,k,n->k"),
    linear={2: "roi_pool_adjoint"},
    image_index=1,
)
