"""`roi_align` and its feature-pyramid form: the mean of bilinear samples in each bin."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.detection.roi_sampling import bin_means, fraction_bits
from acl_jax.ops.detection.rois import parse_output_size, parse_rois
from acl_jax.ops.fill import fill_scalar, zero_fill
from acl_jax.ops.operands import require_scales_on_channels
from acl_jax.ops.quantized.quantize import output_quantization
from acl_jax.tensor.arguments import Pair, entry_point, flag, integer, is_sequence, real
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.layout import channel_axis, hwc, in_layout, parse_layout, require_image
from acl_jax.tensor.limits import MOST_LEVELS
from acl_jax.tensor.quantization import QuantizationInfo, fit_to_shape
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Parts, Tensor, unpack, with_quantization

MAX_SAMPLES = 2**30

# A quantized level's zero point, and the factors from its fixed-point means to the result's scale.
Rescaling = tuple[int, tuple[float, ...]]


@tensor_operator
def roi_align(
    x: Any,
    rois: Any,
    output_size: Any,
    spatial_scale: float = 1.0,
    *,
    sampling_ratio: int = 0,
    aligned: bool = False,
    layout: str = "NHWC",
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Tensor:
    """Resamples each row `(image, x1, y1, x2, y2)` of `rois` to `output_size`, as torchvision does.

    A bin is the mean of `sampling_ratio` squared bilinear samples; with 0 or -1 there is one per
    pixel of the bin, rounded up. `aligned=True` moves boxes back by half a pixel; otherwise a box
    is at least one pixel wide and high. Samples over one pixel outside the image count as zero.

    A row with an image index out of range, or a scaled corner that is NaN or beyond 2**24, gives
    real zeros. The gradient goes to `x` only. A `QTensor` is averaged in integers, and returned in
    `out_quantization`, or else its own.
    """
    scales = (real("spatial_scale", spatial_scale, positive=True),)
    source = unpack("x", x)
    options, target = _parse_options(
        [source], output_size, sampling_ratio, aligned, layout, out_quantization
    )
    values = _roi_align.bind(source, parse_rois(rois), backend=backend, scales=scales, **options)
    return with_quantization(values, target)


@entry_point
def multiscale_roi_align(
    levels: Sequence[Any],
    rois: Any,
    output_size: Any,
    spatial_scales: Sequence[float],
    *,
    sampling_ratio: int = 0,
    aligned: bool = False,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    layout: str = "NHWC",
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Any:
    """`roi_align` of each row of `rois` on the level of a feature pyramid that suits its size.

    `levels` go from fine to coarse, and level `k` is the one of scale `2**-k`. A box wants level
    `floor(canonical_level + log2(sqrt(area) / canonical_scale))`, as in torchvision. It takes the
    coarsest level up to that one, or else the finest. `QTensor` levels may differ in scale and
    zero point; the result has `out_quantization`, or else the first level's.
    """
    if not isinstance(levels, (list, tuple)) or not 1 <= len(levels) <= MOST_LEVELS:
        got = len(levels) if isinstance(levels, (list, tuple)) else type(levels).__name__
        raise ValidationError(f"levels must be a list of 1 to {MOST_LEVELS} images, got {got}")
    if not is_sequence(spatial_scales) or len(spatial_scales) != len(levels):
        raise ValidationError(
            f"spatial_scales must have one scale for each of the {len(levels)} levels, "
            f"got {spatial_scales!r}"
        )
    scales = tuple(real("spatial_scales", scale, positive=True) for scale in spatial_scales)
    if any(fine <= coarse for fine, coarse in itertools.pairwise(scales)):
        raise ValidationError(f"spatial_scales must fall, from fine to coarse; got {scales}")
    first, *others = sources = [unpack(f"levels[{i}]", x) for i, x in enumerate(levels)]
    options, target = _parse_options(
        sources, output_size, sampling_ratio, aligned, layout, out_quantization
    )
    boxes = parse_rois(rois)
    chosen = _choose_levels(
        boxes,
        scales,
        real("canonical_scale", canonical_scale, positive=True),
        integer("canonical_level", canonical_level),
    )
    values = _multiscale.bind(
        first,
        boxes,
        chosen,
        *[x.dense() for x in others],
        backend=backend,
        scales=scales,
        **options,
    )
    return with_quantization(values, target)


def _parse_options(
    levels: Sequence[Parts],
    output_size: object,
    sampling_ratio: object,
    aligned: object,
    layout: str,
    out_quantization: QuantizationInfo | None,
) -> tuple[dict[str, Any], QuantizationInfo | None]:
    """The options that both operators take, and the quantization of the result."""
    layout, size = parse_layout(layout), parse_output_size(output_size)
    samples = max(integer("sampling_ratio", sampling_ratio, -1), 0)
    if samples > MAX_SAMPLES:
        raise ValidationError(f"sampling_ratio must be at most {MAX_SAMPLES}, got {samples}")
    _require_alike(levels, layout)
    target, rescaling = output_quantization(levels[0], out_quantization), None
    if target is not None:
        channels = hwc(levels[0].shape, layout)[2]
        target = fit_to_shape(target, (1, *in_layout(*size, channels, layout)))
        if target.axis not in (None, channel_axis(layout)) or isinstance(target.zero_point, tuple):
            raise ValidationError(
                "the result must have one zero point, and one scale or one for each channel; "
                f"got {target}"
            )
        rescaling = tuple(_rescaling(x, target) for x in levels)
    options = {
        "size": size,
        "samples": samples,
        "aligned": flag("aligned", aligned),
        "layout": layout,
        "rescaling": rescaling,
        "dtype": target and target.dtype,
        "fill": zero_fill(target),
    }
    return options, target


def _require_alike(levels: Sequence[Parts], layout: str) -> None:
    for x in levels:
        require_image(x.shape, layout, one_batch_axis=True)
        require_scales_on_channels(x, layout)
        is_narrow = x.quantization is not None and x.dtype.itemsize <= 2
        if not is_narrow and not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValidationError(f"x must be floats, or a QTensor of 8 or 16 bits; got {x.dtype}")
    if len({(x.shape[0], x.shape[channel_axis(layout)], x.dtype) for x in levels}) > 1:
        got = ", ".join(f"{x.dtype}{list(x.shape)}" for x in levels)
        raise ValidationError(f"levels must agree in images, channels and dtype; got {got}")


def _rescaling(x: Parts, target: QuantizationInfo) -> Rescaling:
    assert x.quantization is not None
    zero_point = int(fill_scalar(zero_fill(x.quantization), x.dtype))
    ratio = np.divide(x.quantization.scale, target.scale).ravel() / 2 ** fraction_bits(x.dtype)
    return zero_point, tuple(np.minimum(ratio, 2.0**32).astype(np.float32).tolist())


def _choose_levels(rois: jax.Array, scales: Sequence[float], side: float, level: int) -> jax.Array:
    """The index of each box's level. Areas are compared, so no logarithm's rounding matters."""
    area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    octaves = np.array([-math.log2(scale) - level - 1e-6 for scale in scales[1:]])
    with np.errstate(over="ignore"):
        smallest = np.square(side * np.exp2(octaves)).astype(np.float32)
    return jnp.sum(area[:, None] >= smallest, axis=1, dtype=jnp.int32)


def _shape(
    x: Shaped,
    rois: Shaped,
    *_: Struct,
    size: Pair,
    layout: str,
    dtype: np.dtype | None,
    **__: object,
) -> Struct:
    shape = (rois.shape[0], *in_layout(*size, hwc(x.shape, layout)[2], layout))
    return Struct(shape, x.dtype if dtype is None else dtype)


def _align(
    x: jax.Array,
    rois: jax.Array,
    *,
    size: Pair,
    scales: Sequence[float],
    samples: int,
    aligned: bool,
    layout: str,
    rescaling: Sequence[Rescaling] | None,
    dtype: Any,
    fill: bytes,
) -> jax.Array:
    zero_point, multipliers = rescaling[0] if rescaling else (None, ())
    nhwc = jnp.moveaxis(x, channel_axis(layout), -1)
    means = bin_means(nhwc, rois, size, scales[0], samples, aligned, zero_point)
    if rescaling:
        steps = jnp.round(means.astype(jnp.float32) * np.array(multipliers, np.float32))
        stored, limits = steps + np.float32(fill_scalar(fill, dtype)), np.iinfo(dtype)
        means = jnp.clip(stored, float(limits.min), float(limits.max))
    return jnp.moveaxis(means, -1, channel_axis(layout)).astype(dtype if rescaling else x.dtype)


def _align_on_levels(
    first: jax.Array,
    rois: jax.Array,
    chosen: jax.Array,
    *others: jax.Array,
    scales: Sequence[float],
    rescaling: Sequence[Rescaling] | None,
    **options: Any,
) -> jax.Array:
    """The multiscale definition: aligns every roi on every level, and keeps the `chosen` one."""
    results = [
        _align(x, rois, scales=scales[i:], rescaling=rescaling and rescaling[i:], **options)
        for i, x in enumerate((first, *others))
    ]
    return jnp.select([(chosen == i)[:, None, None, None] for i in range(len(results))], results)


def _multiscale_jvp(
    operands: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    backend: Choice,
    *,
    scales: Sequence[float],
    **options: Any,
) -> tuple[jax.Array, jax.Array | None]:
    """Sums a `roi_align` for each level, in which the other levels' rois get image -1."""
    rois, chosen = operands[1:3]
    terms = [
        _roi_align.bind(
            tangent,
            jnp.where((chosen == i)[:, None], rois, -1),
            backend=backend.lenient(),
            scales=(scales[i],),
            **options,
        )
        for i, tangent in enumerate((tangents[0], *tangents[3:]))
        if tangent is not None
    ]
    result = _multiscale.bind(*operands, backend=backend, scales=scales, **options)
    return result, functools.reduce(operator.add, terms) if terms else None


_roi_align = Operator(
    "roi_align", _shape, _align, Batch("n,k->k"), linear={0: "roi_align_adjoint"}, image_index=1
)
_multiscale = Operator(
    "multiscale_roi_align",
    _shape,
    _align_on_levels,
    Batch(f"n,k,k{',n' * (MOST_LEVELS - 1)}->k"),
    jvp=_multiscale_jvp,
    image_index=1,
)
