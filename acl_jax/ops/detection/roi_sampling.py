"""The definition of `roi_align` in `lax`.

Bilinear sampling and averaging are both separable, so along each axis a bin is a short list of
*taps*: pixels with weights. Samples that fall between the same two pixels are merged, which bounds
the work by the image's size. The kernels do the same arithmetic, with the same roundings.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from acl_jax.ops.detection.rois import MAX_COORDINATE, is_usable
from acl_jax.ops.rounding import divide, prevent_fusion
from acl_jax.tensor.arguments import Pair
from acl_jax.tensor.limits import most_roi_taps

WEIGHT_BITS = 15  # of the integer weights that quantized images take
_BATCH_ELEMENTS = 1 << 22  # of the pixels that are gathered at once


class _Taps(NamedTuple):
    """The taps of one roi along one axis, sorted by bin."""

    bin: jax.Array  # past the last bin in the entries that pad the list
    pixel: jax.Array
    weight: jax.Array

    def sum_bins(self, pixels: jax.Array, bins: int) -> jax.Array:
        """Reduces the first axis, which has an entry for each tap, to one for each bin."""
        weighted = pixels * self.weight.astype(pixels.dtype)[:, None, None]
        return jax.ops.segment_sum(weighted, self.bin, bins, indices_are_sorted=True)


def fraction_bits(dtype: DTypeLike) -> int:
    """The binary places in the sums that `bin_means` gives for a quantized image."""
    return WEIGHT_BITS + 16 - jnp.iinfo(dtype).bits


def bin_means(
    x: jax.Array,
    rois: jax.Array,
    size: Pair,
    scale: float,
    samples: int,
    aligned: bool,
    zero_point: int | None,
) -> jax.Array:
    """The mean of each bin of each roi in an NHWC image, as `[K, *size, C]`.

    With a zero point the means are int32, with `fraction_bits` binary places.
    """
    images, height, width, channels = x.shape
    exact = zero_point is not None
    wide = jnp.int32 if exact else jnp.promote_types(x.dtype, jnp.float32)
    if 0 in x.shape:
        return jnp.zeros((rois.shape[0], *size, channels), wide)
    most = [
        most_roi_taps(samples, bins, length)
        for bins, length in zip(size, (height, width), strict=True)
    ]

    @jax.checkpoint  # taps are cheaper to find again than to keep
    def pool(roi: jax.Array) -> jax.Array:
        usable = is_usable(roi, images, scale)
        roi = jnp.where(usable, roi, 0)
        x1, y1, x2, y2 = prevent_fusion(roi[1:] * np.float32(scale)) - np.float32(aligned / 2)
        rows, columns = (
            _list_taps(
                usable * _bin_weights(first, last, bins, length, samples, aligned, exact), count
            )
            for first, last, bins, length, count in zip(
                (y1, x1), (y2, x2), size, (height, width), most, strict=True
            )
        )
        pixels = x[roi[0].astype(jnp.int32), rows.pixel[:, None], columns.pixel].astype(wide)
        sums = rows.sum_bins(pixels - zero_point if zero_point else pixels, size[0])
        if exact:  # rounded to sixteen bits, so that the second sum fits in int32
            shift = 2 * WEIGHT_BITS - fraction_bits(x.dtype)
            sums = (sums + (1 << shift - 1)) >> shift
        return columns.sum_bins(sums.swapaxes(0, 1), size[1]).swapaxes(0, 1)

    if jax.export.is_symbolic_dim(rois.shape[0]):
        return lax.map(pool, rois)
    batch = max(1, _BATCH_ELEMENTS // (most[0] * most[1] * channels))
    if batch >= len(rois):
        return jax.vmap(pool)(rois)
    whole = jnp.pad(rois, ((0, -len(rois) % batch), (0, 0)), constant_values=-1)
    return lax.map(pool, whole, batch_size=batch)[: len(rois)]


def _list_taps(weights: jax.Array, count: int) -> _Taps:
    """Lists the non-zero entries of `[bins, length]` weights, padded to `count`.

    Pixels of weight zero are left out, so a NaN in one reaches no result.
    """
    bins, length = weights.shape
    listed = jnp.cumsum(weights.ravel() != 0, dtype=jnp.int32)
    place = jnp.searchsorted(listed, jnp.arange(1, count + 1, dtype=jnp.int32))
    weight = weights.ravel()[jnp.minimum(place, bins * length - 1)]
    return _Taps(place // length, place % length, weight)


def _bin_weights(
    first: jax.Array,
    last: jax.Array,
    bins: int,
    length: int,
    samples: int,
    aligned: bool,
    exact: bool,
) -> jax.Array:
    """`[bins, length]`: the weight of each pixel of one axis in each bin."""
    step = divide(last - first if aligned else jnp.maximum(last - first, 1), bins)
    start = (first + prevent_fusion(step * np.arange(bins, dtype=np.float32)))[:, None]
    count = samples or jnp.maximum(jnp.ceil(step), 0).astype(jnp.int32)

    def per_sample(values: jax.Array) -> jax.Array:
        return divide(values, samples or jnp.maximum(count, 1))

    def position(index: jax.Array) -> jax.Array:
        rising = jnp.where(step < 0, count - 1 - index, index).astype(jnp.float32)
        return start + per_sample((rising + 0.5) * step)

    # A cell lies between two pixels. The first and the last reach one pixel outside the image.
    cells = np.arange(-1, length, dtype=np.float32)
    edges = np.append(cells, np.nextafter(np.float32(length), np.float32(np.inf)))
    digits = int(samples or 2 * MAX_COORDINATE).bit_length()

    # Counts the samples below each edge by binary search, since a bin can have up to 2**30.
    def bisect(digit: jax.Array, below: jax.Array) -> jax.Array:
        more = below + (np.int32(1 << digits - 1) >> digit.astype(jnp.int32))
        return jnp.where((more <= count) & (position(more - 1) < edges), more, below)

    below = lax.fori_loop(0, digits, bisect, jnp.zeros((bins, len(edges)), jnp.int32))
    begin, end = below[:, :-1], below[:, 1:]
    inside = (end - begin).astype(jnp.float32)
    middle = ((position(begin) - cells) + (position(end - 1) - cells)) * 0.5
    upper = prevent_fusion(
        inside * jnp.where(cells < 0, 1, jnp.where(cells == length - 1, 0, middle))
    )
    if not exact:
        return per_sample((inside - upper)[:, 1:] + upper[:, :-1])
    # Differences of a rounded running total, so that rounding errors do not add up.
    total = per_sample(((end - below[:, :1]).astype(jnp.float32) - upper)[:, 1:])
    return jnp.diff(jnp.round(total * 2**WEIGHT_BITS).astype(jnp.int32), prepend=np.int32(0))
