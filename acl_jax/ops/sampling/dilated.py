"""Sums and means over windows with gaps, which are depthwise convolutions with ones."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.geometry import Geometry
from acl_jax.core.invocation import Constant
from acl_jax.ops.conv.convolution import convolve
from acl_jax.ops.movement.relayout import channels_first, channels_last
from acl_jax.ops.operands import accumulator_dtype
from acl_jax.tensor.layout import over_pixels
from acl_jax.tensor.limits import MOST_PARTS, require_at_most
from acl_jax.tensor.sweep import Sweep, Windows


def dilated_sums(
    x: jax.Array, sweeps: list[Sweep], dilation: tuple[int, ...], layout: str, backend: str | None
) -> jax.Array:
    """In float32 or float64. Each sweep's window is what its pixels span."""
    pixels = channels_last(x.astype(accumulator_dtype(x.dtype)), layout, backend)
    window = [(s.window - 1) // gap + 1 for s, gap in zip(sweeps, dilation, strict=True)]
    require_at_most("the number of pixels in a dilated window", [window[0] * window[1]], MOST_PARTS)
    stride, padding = tuple(s.stride for s in sweeps), tuple(s.padding for s in sweeps)
    geometry = Geometry(stride, padding, dilation, groups=max(pixels.shape[-1], 1))
    ones = Constant.of(np.ones((*window, min(pixels.shape[-1], 1), pixels.shape[-1]), pixels.dtype))
    sums = convolve(pixels, ones, geometry=geometry, winograd=False, backend=backend)
    return channels_first(sums, layout, backend)


def dilated_divisors(
    sweeps: list[Sweep], dilation: tuple[int, ...], exclude_padding: bool, layout: str
) -> jax.Array:
    def counts(sweep: Sweep, gap: int) -> jax.Array:
        if not exclude_padding:
            sweep = sweep._replace(inputs=sweep.before + sweep.inputs + sweep.after, before=0)
        found = Windows(sweep.inputs, sweep.outputs, sweep, gap).table()[:, 1]
        return jnp.asarray(np.maximum(found, 1), np.float32)

    return over_pixels(map(counts, sweeps, dilation), layout)
