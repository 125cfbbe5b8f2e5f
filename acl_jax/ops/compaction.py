"""Spares the definitions in `lax` from building, or walking over, a very large padding.

Along such an axis, the pixels that each window reads are gathered side by side. The windows then
need no padding and no dilation, and their stride is their length.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.geometry import Geometry, span
from acl_jax.tensor.limits import LARGEST_TABLE
from acl_jax.tensor.sweep import Sweep

_LARGE_PADDING = 1024  # pixels of padding; networks use far fewer


def compact_pooling(x: jax.Array, axis: int, sweep: Sweep, fill: float) -> tuple[jax.Array, Sweep]:
    """An image and a sweep that pool to the same result along `axis`. `fill` is the padding."""
    if not _should_compact(sum(sweep.padding), sweep.inputs, sweep.outputs, sweep.window):
        # In JAX 0.10 and 0.11, XLA repeats a lone pixel into padding that only follows it.
        if sweep.inputs == 1 and sweep.before == 0 and sweep.padding[1] > 0:
            return _gather(x, axis, np.arange(2), np.True_, fill), sweep._replace(inputs=2)
        return x, sweep
    taps, begins = min(sweep.window, sweep.inputs), sweep.begins()[:, None]
    places = np.maximum(begins, 0) + np.arange(taps)
    x = _gather(x, axis, places, places < begins + sweep.window, fill)
    return x, Sweep(places.size, sweep.outputs, taps, taps)


def compact_convolution(
    x: jax.Array, window: Sequence[int], geometry: Geometry
) -> tuple[jax.Array, Geometry]:
    """A channels-last image or volume, and a geometry that convolve to the same result."""
    sizes = geometry.size_of(x.shape)
    axes = list(zip(*geometry[:4], strict=True))
    for i, outputs in enumerate(geometry.output_size(sizes, window)):
        (stride, padding, dilation, gap), axis = axes[i], i - 1 - geometry.rank
        # XLA may swap x and w when the window is larger than the image. It then mistakes an axis
        # with this geometry for one of groups, and aborts.
        aborts_xla = axes[i] == (window[i] - 1, (0, 0), 1, window[i])
        aborts_xla = aborts_xla and all(isinstance(n, int) for n in sizes)
        aborts_xla = aborts_xla and any(sizes[j] < k for j, k in enumerate(window) if j != i)
        if aborts_xla or _should_compact(sum(map(abs, padding)), sizes[i], outputs, window[i]):
            begins = np.arange(outputs)[:, None] * stride - padding[0]
            places, between = np.divmod(begins + np.arange(window[i]) * dilation, gap)
            x, axes[i] = _gather(x, axis, places, between == 0, 0), (window[i], (0, 0), 1, 1)
        elif _misleads_xla(padding, span(window[i], dilation)):
            config = [(0, 0, 0)] * x.ndim
            config[axis] = (*padding, gap - 1)
            x, axes[i] = lax.pad(x, np.zeros((), x.dtype), config), (stride, (0, 0), dilation, 1)
    return x, Geometry._make([*zip(*axes, strict=True), geometry.groups])


def _misleads_xla(padding: Sequence[int], reach: int) -> bool:
    """Whether the convolution, or its gradient, would crop the start of an axis.

    XLA in JAX 0.10 then reads past the axis's end where it should read padding.
    """
    return isinstance(padding[0], int) and not 0 <= padding[0] < reach


def _should_compact(padding: int, inputs: int, outputs: int, taps: int) -> bool:
    """Whether the padding is large, and larger than what would be gathered in its place."""
    sizes = padding, inputs, outputs, taps
    if not all(isinstance(size, int) for size in sizes):  # symbolic, under `jax.export`
        return False
    return bool(
        padding > _LARGE_PADDING and 0 < outputs * min(taps, inputs) <= min(padding, LARGEST_TABLE)
    )


def _gather(
    x: jax.Array, axis: int, places: np.ndarray, is_read: np.ndarray | np.bool_, fill: float
) -> jax.Array:
    """The pixels at `places` along `axis`, or `fill` outside `x` and where not `is_read`."""
    length = x.shape[axis]
    indices = np.where(is_read & (places >= 0) & (places < length), places, length)
    return jnp.take(x, indices.ravel().astype(np.int32), axis, mode="fill", fill_value=fill)
