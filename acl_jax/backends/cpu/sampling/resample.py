"""Plans `resample`: a gather if it only picks pixels, and otherwise weighted sums."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launches
from acl_jax.backends.cpu.movement.gather import Axis, Run, plan_gather, whole_axis
from acl_jax.backends.cpu.sampling.separable import plan_separable
from acl_jax.backends.shapes import sampling
from acl_jax.backends.shapes.image import source_and_result
from acl_jax.backends.shapes.refusals import unless_whole_bytes
from acl_jax.core.call import Call
from acl_jax.tensor.layout import in_layout
from acl_jax.tensor.taps import Taps

_NARROW_PIXEL_BYTES = 32  # gather shuffles pixels narrower than this


def plan_weighted_sums(
    call: Call, taps: Sequence[Taps], layout: str, weights: Sequence[np.ndarray] | None = None
) -> Launches:
    """Reduces the first operand. 8-bit images take int32 `weights`, by default fixed-point."""
    dtype = call.operands[0].dtype
    if weights is None:
        weights = [
            t.weights.astype(dtype) if dtype == np.float32 else t.fixed_point() for t in taps
        ]
    return [plan_separable(call, "resample", taps, weights, layout)]


@CPU.implements(*sampling.WEIGHTED_SUMS, why_unsupported=sampling.unless_summable, widen=True)
def plan_sums(call: Call) -> Launches:
    return plan_weighted_sums(call, sampling.resampling_taps(call), call.options["layout"])


@CPU.implements("pick_pixels", why_unsupported=unless_whole_bytes)
def plan_picks(call: Call) -> Launches:
    layout, (rows, columns) = call.options["layout"], sampling.resampling_taps(call)
    source, result = source_and_result(call)
    is_narrow = result.w_stride * call.result.dtype.itemsize < _NARROW_PIXEL_BYTES
    across = _phases(columns) if is_narrow else _runs(columns)
    image = in_layout(
        [run.scale(result.h_stride, source.h_stride) for run in _runs(rows)],
        [run.scale(result.w_stride, source.w_stride) for run in across],
        whole_axis(source.c, result.c_stride, source.c_stride),
        layout,
    )
    return [plan_gather(call, [whole_axis(source.n, result.n_stride, source.n_stride), *image])]


def _runs(taps: Taps) -> Axis:
    """The picked indices in order, as evenly spaced runs."""
    runs: Axis = []
    for output, index in enumerate(taps.first.tolist()):
        last = runs[-1] if runs else None
        if last and last.length == 1:
            runs[-1] = last._replace(length=2, src_step=index - last.src)
        elif last and index == last.src + last.length * last.src_step:
            runs[-1] = last._replace(length=last.length + 1)
        else:
            runs.append(Run(1, output, 1, index, 1))
    return runs


def _phases(taps: Taps) -> Axis:
    """The picked indices as a run for each place in their period, which may be the whole axis."""
    repeats = math.gcd(taps.inputs, taps.outputs)
    period, advance = taps.outputs // repeats, taps.inputs // repeats
    if np.any(taps.first[period:] - taps.first[:-period] != advance):
        repeats, period = 1, taps.outputs
    return [Run(repeats, i, period, int(taps.first[i]), advance) for i in range(period)]
