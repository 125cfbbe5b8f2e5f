"""Sums and means over windows with gaps, which our kernels take as convolutions with ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.backend import choose, is_for_cpu
from acl_jax.core.geometry import Geometry
from acl_jax.core.invocation import Constant
from acl_jax.errors import ValidationError
from acl_jax.ops.conv.convolution import convolve
from acl_jax.ops.movement.relayout import channels_first, channels_last
from acl_jax.ops.operands import accumulator_dtype
from acl_jax.ops.rounding import root_of_mean
from acl_jax.tensor.layout import over_pixels
from acl_jax.tensor.limits import MOST_PARTS, require_at_most
from acl_jax.tensor.sweep import Sweep, Windows
from acl_jax.tensor.view import Parts


def dilated_pool(
    x: Parts, kind: str, gaps: tuple[int, ...], exclude_padding: bool, options: dict[str, Any]
) -> jax.Array:
    """`options` are those of a pooling operator. Each sweep's window is what its pixels span."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValidationError(f'with a dilation, kind "{kind}" takes floats; got {x.dtype}')
    sweeps, layout = [options["rows"], options["columns"]], options["layout"]
    values = x.dense().astype(accumulator_dtype(x.dtype))
    values = _sums(values**2 if kind == "l2" else values, sweeps, gaps, layout, options["backend"])
    if kind != "sum":
        values /= jnp.broadcast_to(_divisors(sweeps, gaps, exclude_padding, layout), values.shape)
    return (root_of_mean(values) if kind == "l2" else values).astype(x.dtype)


def _sums(
    x: jax.Array, sweeps: list[Sweep], dilation: tuple[int, ...], layout: str, backend: str | None
) -> jax.Array:
    pixels = channels_last(x, layout, backend)
    window = [(s.window - 1) // gap + 1 for s, gap in zip(sweeps, dilation, strict=True)]
    require_at_most("the number of pixels in a dilated window", [window[0] * window[1]], MOST_PARTS)
    stride, padding = tuple(s.stride for s in sweeps), tuple(s.padding for s in sweeps)
    choice = choose(backend)
    if not choice.is_named and not is_for_cpu(choice):
        # On a GPU, XLA's convolution may fill the gaps with zeros, and a NaN there would spread.
        def spread(values: Sequence[Any], other: Any) -> tuple[Any, ...]:
            return (*[other] * (pixels.ndim - 3), *values, other)

        sizes = spread(window, 1), spread(stride, 1), spread(padding, (0, 0))
        sums = lax.reduce_window(pixels, 0.0, lax.add, *sizes, window_dilation=spread(dilation, 1))
        return channels_first(sums, layout, backend)
    geometry = Geometry(stride, padding, dilation, groups=max(pixels.shape[-1], 1))
    ones = Constant.of(np.ones((*window, min(pixels.shape[-1], 1), pixels.shape[-1]), pixels.dtype))
    sums = convolve(pixels, ones, geometry=geometry, winograd=False, backend=backend)
    return channels_first(sums, layout, backend)


def _divisors(
    sweeps: list[Sweep], dilation: tuple[int, ...], exclude_padding: bool, layout: str
) -> jax.Array:
    def counts(sweep: Sweep, gap: int) -> jax.Array:
        if not exclude_padding:
            sweep = sweep._replace(inputs=sweep.before + sweep.inputs + sweep.after, before=0)
        found = Windows(sweep.inputs, sweep.outputs, sweep, gap).table()[:, 1]
        return jnp.asarray(np.maximum(found, 1), np.float32)

    return over_pixels(map(counts, sweeps, dilation), layout)
