"""`grid_sample` and `crop_and_resize`: reading images at positions that are traced.

Both place samples in pixels, where whole numbers are pixels' centres. A position that is NaN reads
nothing. The derivative in a position is a sample too, with the weights' slopes for weights.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.detection.rois import is_usable, parse_rois
from acl_jax.ops.fill import as_fill, fill_scalar
from acl_jax.ops.operands import accumulator_dtype, parse_floats, require_real
from acl_jax.ops.quantized.quantize import dequantize_values
from acl_jax.ops.rounding import divide, prevent_fusion
from acl_jax.tensor.arguments import Pair, entry_point, flag, one_of, pair, real
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.layout import channel_axis, hwc, in_layout, parse_layout, require_image
from acl_jax.tensor.limits import LONGEST_TABLE, MOST_PARTS, require_at_most
from acl_jax.tensor.sampler import Sampler
from acl_jax.tensor.view import unpack

_METHODS = ("bilinear", "nearest")
_METHOD_ALIASES = {"linear": "bilinear", "nearest_neighbor": "nearest"}


@entry_point
def grid_sample(
    x: Any,
    grid: Any,
    method: str = "bilinear",
    *,
    padding: str = "zeros",
    align_corners: bool = False,
    layout: str = "NHWC",
    backend: str | None = None,
) -> jax.Array:
    """Reads each image at the `(x, y)` pairs of its `grid`, `[..., height, width, 2]`, as PyTorch.

    -1 and 1 are the image's edges, or with `align_corners` the centres of its outer pixels. Beyond
    the edges lie `"zeros"`, the `"border"`, or the image's `"reflection"`. `"nearest"` rounds ties
    to even. A NaN coordinate gives zero. Integers and `QTensor`s give float32. There are
    derivatives in `x` and in `grid`.
    """
    layout = parse_layout(layout)
    images, places = _parse_images(x, layout), parse_floats("grid", grid).dense()
    if places.shape[:-3] != images.shape[:-3] or places.ndim < 3 or places.shape[-1] != 2:
        wanted = ", ".join(map(str, (*images.shape[:-3], "height", "width", 2)))
        raise ValidationError(f"grid must have shape [{wanted}]; got {places.shape}")
    sampler = Sampler(
        one_of("method", method, _METHODS, _METHOD_ALIASES) == "nearest",
        one_of("padding", padding, ("zeros", "border", "reflection"), {"reflect": "reflection"}),
        flag("align_corners", align_corners),
    )
    places = places.astype(accumulator_dtype(images.dtype))
    return jnp.asarray(_grid.bind(images, places, backend=backend, sampler=sampler, layout=layout))


@entry_point
def crop_and_resize(
    x: Any,
    rois: Any,
    size: Any,
    method: str = "bilinear",
    *,
    constant_values: float = 0,
    layout: str = "NHWC",
    backend: str | None = None,
) -> jax.Array:
    """Resizes each row `(image, x1, y1, x2, y2)` of `rois` to `size`, with TensorFlow's values.

    Corners are fractions: 0 and 1 are the centres of the image's outer pixels. Samples run from
    corner to corner, so reversed corners flip the crop, and a single sample lies midway. One that
    is outside the image is `constant_values`, as is all of a row with a NaN or with an image index
    out of range. `"nearest"` rounds ties up. Integers and `QTensor`s give float32. The gradient
    goes to `x`, and not to `rois`.
    """
    layout, size = parse_layout(layout), pair("size", size)
    images, boxes = _parse_images(x, layout), parse_rois(rois)
    require_image(images.shape, layout, one_batch_axis=True)
    require_at_most("size", size, MOST_PARTS)
    is_nearest = one_of("method", method, _METHODS, _METHOD_ALIASES) == "nearest"
    is_nan = isinstance(constant_values, (float, np.floating)) and np.isnan(constant_values)
    filler = np.nan if is_nan else real("constant_values", constant_values, finite=False)

    usable, (height, width, _) = is_usable(boxes, len(images), 1), hwc(images.shape, layout)
    rows, columns = (
        jnp.where(usable[:, None], _spaced(boxes[:, ends], count, length, is_nearest), np.nan)
        for ends, count, length in (([2, 4], size[0], height), ([1, 3], size[1], width))
    )
    places = jnp.concatenate([jnp.floor(boxes[:, :1]), rows, columns], 1)
    # Shards of the images are combined by sums, which a fill that is not finite would spoil.
    fill = as_fill(np.asarray(filler if np.isfinite(filler) else 0, _result_dtype(images)))
    options = {"size": size, "sampler": Sampler(is_nearest), "layout": layout, "fill": fill}
    crops: jax.Array = _crop.bind(images, places, backend=backend, **options)
    if np.isfinite(filler):
        return crops
    is_outside = jnp.isnan(rows[:, :, None] + columns[:, None])
    return jnp.where(jnp.expand_dims(is_outside, channel_axis(layout)), filler, crops)


def _parse_images(x: object, layout: str) -> jax.Array:
    """Floats, or uint8, which the kernels read as it is."""
    source = unpack("x", x)
    require_image(source.shape, layout)
    require_real("x", source.dtype)
    require_at_most("a side of x", hwc(source.shape, layout)[:2], LONGEST_TABLE)
    if source.quantization is not None:
        return dequantize_values(source.dense(), source.quantization)
    is_kept = source.dtype == np.uint8 or jnp.issubdtype(source.dtype, jnp.floating)
    return source.dense() if is_kept else source.dense().astype(np.float32)


def _spaced(ends: jax.Array, count: int, length: int, is_nearest: bool) -> jax.Array:
    """Each roi's positions along one axis, and NaN for those outside. The ends are exact."""
    first, last = (prevent_fusion(end[:, None] * (length - 1)) for end in ends.T)
    steps = np.arange(count, dtype=np.float32)[None] if count > 1 else np.ones((1, 1), np.float32)
    total = count - 1 if count > 1 else 2
    places = divide(prevent_fusion(first * (total - steps)) + prevent_fusion(last * steps), total)
    places = jnp.clip(places, jnp.minimum(first, last), jnp.maximum(first, last))
    kept = lax.round(places) if is_nearest else places
    return jnp.where((places >= 0) & (places <= length - 1), kept, np.nan)


def _result_dtype(x: Shaped) -> np.dtype:
    return np.dtype(np.float32) if x.dtype == np.uint8 else x.dtype


def _locate(places: jax.Array, length: int, sampler: Sampler) -> tuple[jax.Array, jax.Array]:
    """A grid's coordinates in pixels, and how fast those change with them."""
    scale, shift = sampler.scale_and_shift(length)
    position = prevent_fusion((places + 1) * scale) + shift
    slope = jnp.full_like(position, scale)
    if sampler.padding == "reflection" and scale:
        distance, period = jnp.abs(position - shift), 4 * scale
        turns = jnp.floor(distance * np.asarray(1 / period, position.dtype))
        rest = distance - prevent_fusion(turns * period)
        rest = jnp.where(jnp.isinf((places + 1) * scale), np.nan, rest)
        slope = jnp.where((position < shift) != (rest > period / 2), -slope, slope)
        position = jnp.minimum(jnp.abs(rest), jnp.abs(period - rest)) + shift
    if sampler.padding != "zeros":
        slope = jnp.where((position > 0) & (position < length - 1), slope, 0)
        position = jnp.clip(position, 0, length - 1)
    return position, slope


def _taps(
    position: jax.Array, slope: jax.Array | None, length: int, is_nearest: bool
) -> list[tuple[jax.Array, jax.Array, jax.Array]]:
    """For each pixel that is read along one axis: its index, whether it exists, and its weight."""
    position = jnp.where((position > -2) & (position < length + 1), position, -2)
    first = jnp.round(position) if is_nearest else jnp.floor(position)
    weights = [1 - (position - first), position - first] if slope is None else [-slope, slope]
    indices = (first.astype(jnp.int32) + i for i in range(2))
    return [
        (jnp.clip(index, 0, length - 1), (index >= 0) & (index < length), weight)
        for index, weight in zip(
            indices, [jnp.ones_like(first)] if is_nearest else weights, strict=False
        )
    ]


def _read(
    pixel: Callable[..., jax.Array], rows: Sequence[Any], columns: Sequence[Any]
) -> jax.Array:
    """The weighted sums of `pixel(row, column)`, which has its channels last."""
    terms = (
        jnp.where((has_row & has_column)[..., None], pixel(y, z) * (v * w)[..., None], 0)
        for (y, has_row, v), (z, has_column, w) in itertools.product(rows, columns)
    )
    return jnp.asarray(sum(terms))


def _grid_shape(x: Shaped, grid: Shaped, *, layout: str, **_: object) -> Struct:
    image = in_layout(grid.shape[-3], grid.shape[-2], hwc(x.shape, layout)[2], layout)
    return Struct((*x.shape[:-3], *image), _result_dtype(x))


def _grid_definition(x: jax.Array, grid: jax.Array, *, sampler: Sampler, layout: str) -> jax.Array:
    result = _grid_shape(x, grid, layout=layout)
    if 0 in x.shape or 0 in grid.shape:
        return jnp.zeros(result.shape, result.dtype)
    pixels = jnp.moveaxis(x, channel_axis(layout), -1).astype(grid.dtype)
    pixels, grid = (each.reshape(-1, *each.shape[-3:]) for each in (pixels, grid))
    taps = []
    for axis, length in enumerate(pixels.shape[1:3]):
        position, slope = _locate(grid[..., 1 - axis], length, sampler)
        taps.append(
            _taps(position, slope if sampler.slopes[axis] else None, length, sampler.is_nearest)
        )
    sums = _read(functools.partial(jax.vmap(lambda image, y, z: image[y, z]), pixels), *taps)
    return jnp.moveaxis(sums, -1, channel_axis(layout)).reshape(result.shape).astype(result.dtype)


def _steeper(
    sampler: Sampler, dgrid: jax.Array | None, layout: str
) -> Iterator[tuple[Sampler, jax.Array]]:
    """For each coordinate in which the samples have a slope: its sampler, and its change."""
    for axis, is_taken in enumerate(sampler.slopes):
        if dgrid is not None and not (is_taken or sampler.is_nearest):
            slopes = sampler.slopes[0] or axis == 0, sampler.slopes[1] or axis == 1
            change = jnp.expand_dims(dgrid[..., 1 - axis], channel_axis(layout))
            yield sampler._replace(slopes=slopes), change


def _grid_jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], backend: Choice, **options: Any
) -> tuple[jax.Array, jax.Array | None]:
    (x, grid), (dx, dgrid) = operands, tangents
    sample = functools.partial(_grid.bind, backend=backend.lenient(), **options)
    result, terms = sample(x, grid, backend=backend), [] if dx is None else [sample(dx, grid)]
    for sampler, change in _steeper(options["sampler"], dgrid, options["layout"]):
        terms.append((sample(x, grid, sampler=sampler) * change).astype(result.dtype))
    return result, sum(terms[1:], terms[0]) if terms else None


def _spread_jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], backend: Choice, **options: Any
) -> tuple[jax.Array, jax.Array | None]:
    """That of the gradient in the images, which depends on the grid too."""
    (samples, grid), (dsamples, dgrid) = operands, tangents
    spread = functools.partial(_grid.adjoints[0].bind, backend=backend, **options)
    terms = [] if dsamples is None else [spread(dsamples, grid)]
    for sampler, change in _steeper(options["sampler"], dgrid, options["layout"]):
        terms.append(spread((samples * change).astype(samples.dtype), grid, sampler=sampler))
    return spread(samples, grid), sum(terms[1:], terms[0]) if terms else None


def _crop_shape(x: Shaped, places: Shaped, *, size: Pair, layout: str, **_: object) -> Struct:
    image = in_layout(*size, hwc(x.shape, layout)[2], layout)
    return Struct((places.shape[0], *image), _result_dtype(x))


def _crop_definition(
    x: jax.Array, places: jax.Array, *, size: Pair, sampler: Sampler, layout: str, fill: bytes
) -> jax.Array:
    """Each row of `places` has an image's index, its rows' positions, and then its columns'."""
    result = _crop_shape(x, places, size=size, layout=layout)
    outside = fill_scalar(fill, result.dtype)
    if 0 in x.shape:
        return jnp.full(result.shape, outside)
    pixels = jnp.moveaxis(x, channel_axis(layout), -1).astype(accumulator_dtype(x.dtype))
    images = places[:, 0, None, None]
    exists = (images >= 0) & (images < len(x))
    rows = jnp.where(exists, places[:, 1 : 1 + size[0], None], np.nan)
    columns = places[:, None, 1 + size[0] :]
    taps = (
        _taps(p, None, n, sampler.is_nearest)
        for p, n in zip((rows, columns), pixels.shape[1:], strict=False)
    )
    images = jnp.where(exists, images, 0).astype(jnp.int32)
    sums = _read(lambda y, z: pixels[images, y, z], *taps).astype(result.dtype)
    crops = jnp.where(jnp.isnan(rows + columns)[..., None], outside, sums)
    return jnp.moveaxis(crops, -1, channel_axis(layout))


_grid = Operator(
    "grid_sample",
    _grid_shape,
    _grid_definition,
    Batch("*,*->*"),
    linear={0: "grid_sample_adjoint"},
    jvp=_grid_jvp,
)
_grid.adjoints[0].jvp = _spread_jvp
_crop = Operator(
    "crop_and_resize",
    _crop_shape,
    _crop_definition,
    Batch("n,k->k"),
    linear={0: "crop_and_resize_adjoint"},
    image_index=1,
)
