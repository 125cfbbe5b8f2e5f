"""Plans `pad`, `fill_border` and the gradient of both."""

from __future__ import annotations

import math
from collections.abc import Sequence

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.movement.copy import (
    MOST_AXES,
    UNUSED_AXIS,
    Copy,
    in_packs,
    plan_permutation,
    slots,
)
from acl_jax.backends.gpu.preference import if_large, if_medium
from acl_jax.backends.gpu.program import divisor, element, program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.walk import LANES
from acl_jax.backends.shapes.padding import PadAxis, interior, pad_axes
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype, unless_whole_bytes
from acl_jax.core.call import Call, Operand


def _why_unsupported(call: Call) -> str | None:
    if len(call.options["widths"]) >= MOST_AXES:
        return f"its kernel pads the last {MOST_AXES - 1} axes at most"
    return unless_whole_bytes(call)


def _padding(call: Call, inner: Operand) -> Copy:
    axes, mode = pad_axes(call, inner, call.result), call.options["mode"]
    if mode == "constant" and len(axes) > 1:  # a row of pixels is a longer row of elements
        pixels, channels = axes[-2:]
        if channels[1:] == (0, 0, 1, 1) and pixels[3:] == (channels.length, channels.length):
            length, before, after = (count * channels.length for count in pixels[:3])
            axes[-2:] = [PadAxis(length, before, after, 1, 1)]
    return Copy(call, axes, (inner.offset, call.result.offset), mode)


def _beats_xla(call: Call) -> bool:
    return call.options["mode"] != "constant" and if_medium(call)


@implements("pad", why_unsupported=_why_unsupported, beats_xla=_beats_xla, float16_storage=True)
def plan_pad(call: Call, target: Target) -> list[Launch]:
    return _padding(call, call.operands[0]).plan_whole(target)


@implements(
    "fill_border", why_unsupported=_why_unsupported, beats_xla=_beats_xla, float16_storage=True
)
def plan_fill_border(call: Call, target: Target) -> list[Launch]:
    return _padding(call, interior(call)).plan_margins(target)


@implements(
    "pad_adjoint",
    why_unsupported=lambda call: _why_unsupported(call) or unless_dtype(*FLOATS)(call),
    views="none",
    beats_xla=lambda call: call.options["mode"] != "constant" and if_large(call),
)
def plan_pad_adjoint(call: Call, target: Target) -> list[Launch]:
    padded, inner = call.operands[0], call.result
    axes = pad_axes(call, inner, padded)
    crop = [(a.length, a.inner_stride, a.padded_stride) for a in axes]
    launches = plan_permutation(call, target, crop, sum(a.before * a.padded_stride for a in axes))
    if call.options["mode"] != "constant":
        launches += [
            _plan_rim_sums(call, axes, i) for i in range(-len(axes), 0) if axes[i].is_padded
        ]
    return launches


def _plan_rim_sums(call: Call, axes: Sequence[PadAxis], rim_axis: int) -> Launch:
    """Adds the margins' gradient to the elements they copied, near both ends of one axis."""
    lanes = 1 if axes[-1].is_padded or axes[-1].length % LANES else LANES
    axes = [*[UNUSED_AXIS] * (slots(axes) - len(axes)), *in_packs(axes, lanes)]
    counts, rim = [axis.length for axis in axes], axes[rim_axis]
    counts[rim_axis] = min(rim.length, 2 * max(rim.before, rim.after) + 2)
    plan = {
        "items": math.prod(counts),
        "mode": call.options["mode"],
        "axes": [
            {
                "count": divisor(count),
                "length": a.length,
                "before": a.before,
                "padded_length": a.padded_length,
                "padded_stride": a.padded_stride,
            }
            for count, a in zip(counts, axes, strict=True)
        ],
    }
    macros = {"AXES": len(axes), "LANES": lanes, "PACKED": lanes > 1}
    source = program(call, "pad_adjoint", DTYPE=element(call.result.dtype), **macros)
    return Launch(source, "pad_adjoint", math.prod(counts), [call.operands[0], call.result], plan)
