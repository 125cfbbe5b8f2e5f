"""Plans pooling and its derivatives."""

from __future__ import annotations

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.preference import if_large, if_medium
from acl_jax.backends.gpu.program import Program, divisor, element, largest_buffer
from acl_jax.backends.gpu.sampling.separable import (
    BAND_INPUTS,
    MOST_ROLLING,
    AxisTaps,
    Images,
    Separable,
)
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.walk import Walk, band_rows
from acl_jax.backends.shapes import sampling
from acl_jax.backends.shapes.refusals import FLOATS
from acl_jax.core.call import Call
from acl_jax.tensor.sweep import Sweep

_ROWS = 4  # for an item of `max_pool_adjoint.cl`


@implements(
    "max_pool",
    "lax_max_pool",
    why_unsupported=sampling.unless_poolable(*FLOATS, *sampling.MAX_POOL_INTEGERS),
    float16_storage=True,
)
def plan_max_pool(call: Call, target: Target) -> list[Launch]:
    rows, columns = (AxisTaps.of(sweep.taps()) for sweep in sampling.sweeps(call))
    return Separable.of(call, "MAXIMUM", rows, columns, call.options["layout"]).launches(target)


def _is_global(call: Call) -> bool:
    return all(sweep.outputs == 1 for sweep in sampling.sweeps(call))


@implements(
    "avg_pool",
    "window_sum",
    why_unsupported=sampling.unless_poolable(*FLOATS),
    beats_xla=lambda call: _is_global(call) and if_medium(call),
    float16_storage=True,
)
@implements(
    "avg_pool_adjoint",
    "window_sum_adjoint",
    why_unsupported=sampling.unless_poolable(*FLOATS),
    beats_xla=if_large,
)
def plan_avg_pool(call: Call, target: Target) -> list[Launch]:
    rows, columns = map(AxisTaps.of, sampling.pooling_taps(call))
    return Separable.of(call, "SUM", rows, columns, call.options["layout"]).launches(target)


@implements(
    "sum_pool", why_unsupported=sampling.unless_poolable("int8", "uint8"), beats_xla=if_large
)
def plan_sum_pool(call: Call, target: Target) -> list[Launch]:
    rows, columns = (AxisTaps.of(sweep.taps(), np.int32) for sweep in sampling.sweeps(call))
    return Separable.of(call, "SUM", rows, columns, call.options["layout"]).launches(target)


def _why_no_derivative(call: Call) -> str | None:
    rows, columns = (min(sweep.window, sweep.inputs) for sweep in sampling.sweeps(call))
    if rows * columns >= 2**31:
        return f"its kernel numbers a window's pixels in 31 bits, and {rows}x{columns} is too many"
    return sampling.unless_poolable(*FLOATS)(call)


def _sweep_fields(sweep: Sweep) -> dict[str, object]:
    return {
        "inputs": sweep.inputs,
        "outputs": sweep.outputs,
        "window": sweep.window,
        "before": sweep.before,
        "stride": divisor(sweep.stride),
    }


def _maxima_search(call: Call) -> Separable:
    """The reduction that writes the codes of `max_pool_codes.cl` into scratch memory."""
    layout, (rows, columns) = call.options["layout"], (s.taps() for s in sampling.sweeps(call))
    x = Images.of(call.operands[0], layout)
    dtype = np.uint8 if rows.width * columns.width <= np.iinfo(np.uint8).max else np.int32
    codes = Images.scratch((x.image.n, rows.outputs, columns.outputs, x.image.c), dtype, layout)
    down = 1 + np.indices(rows.weights.shape, np.int32)[1] * columns.width
    across = np.indices(columns.weights.shape, np.int32)[1]
    return Separable(
        call, "FIRST_MAXIMUM", x, codes, AxisTaps(rows, down), AxisTaps(columns, across)
    )


@implements(
    "max_pool_tangent", why_unsupported=_why_no_derivative, views="none", beats_xla=if_large
)
@implements(
    "max_pool_adjoint",
    "max_pool_scatter",
    why_unsupported=_why_no_derivative,
    views="none",
    beats_xla=if_medium,
)
def plan_max_pool_derivative(call: Call, target: Target) -> list[Launch]:
    search, (rows, columns) = _maxima_search(call), sampling.sweeps(call)
    x, codes = search.source, search.result
    walk = Walk.in_lanes(target, [x.image, codes.image], x.dtype.itemsize)
    kernel = "max_pool_adjoint" if call.name == "max_pool_scatter" else call.name
    extent, band, macros = (rows.outputs, columns.outputs), 0, {}
    taps = ceil_div(columns.window, columns.stride)
    rolls = max(rows.stride, rows.before) <= rows.window <= MOST_ROLLING and taps <= MOST_ROLLING
    methods = ["rolling", "bands"][:: -1 if target.is_cpu else 1] if rolls else ["bands"]
    if kernel == "max_pool_adjoint" and target.choose("gradient", methods) == "rolling":
        windows = ceil_div(rows.before + rows.inputs, rows.stride)
        kernel = "max_pool_rolling_adjoint"
        band = band_rows(target, walk, windows, columns.inputs, BAND_INPUTS / rows.stride)
        extent = ceil_div(windows, band), columns.inputs
        macros = {"ROWS": rows.window, "STRIDE": rows.stride, "TAPS": taps}
    elif kernel == "max_pool_adjoint":
        extent, macros = (ceil_div(rows.inputs, _ROWS), columns.inputs), {"ROWS": _ROWS}
    plan = {
        "walk": walk.fields(*extent),
        "images": walk.images,
        "large": walk.strides[0],
        "small": walk.strides[1],
        "rows": _sweep_fields(rows),
        "columns": _sweep_fields(columns),
        "pitch": divisor(search.columns.taps.width),
        "band_windows": band,
    }
    # Padding and strides may be far longer than any buffer.
    reach = max(s.before + s.window + s.outputs * s.stride for s in (rows, columns))

    def program(name: str, **own: int) -> Program:
        types = {"DTYPE": element(x.dtype), "CODE": element(codes.dtype)}
        return Program.of(name, max(largest_buffer(call), reach), **types | walk.macros | own)

    buffers = [codes.buffer, call.operands[1], call.result]
    last = Launch(program(kernel, **macros), kernel, walk.items(*extent), buffers, plan)
    if call.name != "max_pool_scatter":
        return [*search.launches(target), last]
    scan, pooled = "max_pool_scan", (rows.outputs, columns.outputs)
    buffers, plan = [x.buffer, codes.buffer], plan | {"walk": walk.fields(*pooled)}
    return [Launch(program(scan), scan, walk.items(*pooled), buffers, plan), last]
