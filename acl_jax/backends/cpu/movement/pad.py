"""Plans `pad`, `fill_border` and the gradient of both."""

from __future__ import annotations

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.movement.gather import Axis, Run, plan_gather
from acl_jax.backends.cpu.sources import encode_table
from acl_jax.backends.shapes.padding import PadAxis, interior, pad_axes
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype, unless_whole_bytes
from acl_jax.core.call import Call

_ITEM_ELEMENTS = 16 << 10  # of the gradient, in one piece of work


@CPU.implements("pad", why_unsupported=unless_whole_bytes, views="any")
def plan_pad(call: Call) -> Launches:
    axes = pad_axes(call, call.operands[0], call.result)
    return [plan_gather(call, [_runs(axis, call.options["mode"]) for axis in axes])]


@CPU.implements("fill_border", why_unsupported=unless_whole_bytes, views="any")
def plan_fill_border(call: Call) -> Launches:
    # The interior maps onto itself, which the kernel notices and skips.
    axes = [
        [
            run._replace(src=run.src + axis.before * axis.inner_stride)
            for run in _runs(axis, call.options["mode"])
        ]
        for axis in pad_axes(call, interior(call), call.result)
    ]
    return [plan_gather(call, axes)]


@CPU.implements(
    "pad_adjoint", why_unsupported=unless_dtype(*FLOATS, "float64"), views="none", widen=True
)
def plan_pad_adjoint(call: Call) -> Launches:
    padded = call.operands[0]
    axes = pad_axes(call, call.result, padded)
    if call.options["mode"] == "constant":
        crop = [
            [Run(a.length, 0, 1, a.before, 1).scale(a.inner_stride, a.padded_stride)] for a in axes
        ]
        return [plan_gather(call, crop)]
    unit = 1 if axes[-1].is_padded else axes.pop().length
    plan = {
        "is_double": padded.dtype.itemsize == 8,
        "mode": call.options["mode"],
        "axes": len(axes),
        "unit": unit,
        "rows_per_item": max(1, _ITEM_ELEMENTS // (axes[-1].length * unit)),
    }
    table = encode_table("pad_adjoint", "PadAxis", axes)
    return [Launch("pad_adjoint", plan, [padded, table, call.result])]


def _runs(axis: PadAxis, mode: str) -> Axis:
    runs = [
        *_margin(0, axis.before, axis, mode),
        Run(axis.length, axis.before, 1, 0, 1),
        *_margin(axis.before + axis.length, axis.after, axis, mode),
    ]
    return [run.scale(axis.padded_stride, axis.inner_stride) for run in runs]


def _margin(start: int, width: int, axis: PadAxis, mode: str) -> Axis:
    """The runs for `width` padded positions from `start`, with unit strides."""
    length = axis.length
    if mode == "constant":
        return [Run(width, start, 1, fills=True)]
    if mode == "edge" or length == 1:
        return [Run(width, start, 1, 0 if start == 0 else length - 1, 0)]
    period = {"wrap": length, "symmetric": 2 * length, "reflect": 2 * length - 2}[mode]

    def source_at(position: int) -> tuple[int, int, int]:
        """The source index at a position, its direction, and how long that direction lasts."""
        phase = (position - axis.before) % period
        if phase < length:
            return phase, 1, length - phase
        return period - phase - (mode == "symmetric"), -1, period - phase

    if width > period * period:  # many short periods: one run for each phase is fewer
        return [
            Run(ceil_div(width - i, period), start + i, period, source_at(start + i)[0], 0)
            for i in range(period)
        ]
    runs, position = [], start
    while position < start + width:
        source, step, lasts = source_at(position)
        runs.append(Run(min(lasts, start + width - position), position, 1, source, step))
        position += runs[-1].length
    return runs
