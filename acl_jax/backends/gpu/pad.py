"""Plans `pad`, `fill_border` and the gradient of both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.job import Launch
from acl_jax.backends.gpu.program import program, widest_unit
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.padding import MODES, PadAxis, interior, pad_axes
from acl_jax.backends.plan import fill_pattern
from acl_jax.backends.refusals import FLOATS, unless_dtype, unless_whole_bytes
from acl_jax.core.call import Call, Operand

_MAX_AXES = 16  # the plan has to fit in the 1024 bytes that OpenCL allows a kernel's arguments
Visit = tuple[int, int, int]  # count, gap_start and gap: the padded positions that a launch visits


def _refuses(call: Call) -> str | None:
    if len(call.options["widths"]) >= _MAX_AXES:
        return f"its kernel pads the last {_MAX_AXES - 1} axes at most"
    return unless_whole_bytes(call)


def _everywhere(axis: PadAxis) -> Visit:
    return axis.padded_length, 0, 0


def _fields(
    call: Call, axes: Sequence[PadAxis], visits: Sequence[Visit], items: int, offsets: Sequence[int]
) -> dict[str, Any]:
    rows = [(a.length, a.before, *a[3:], *visit) for a, visit in zip(axes, visits, strict=True)]
    return {
        "items": items,
        "mode": MODES.index(call.options["mode"]),
        "offsets": offsets,
        "fill": fill_pattern(call.options["fill"]),
        "axes": [(1, 0, 0, 0, 1, 0, 0)] * (_slots(axes) - len(rows)) + rows,
    }


def _slots(axes: Sequence[PadAxis]) -> int:
    return 4 if len(axes) <= 4 else _MAX_AXES


def _widened(call: Call, inner: Operand, padded: Operand) -> tuple[list[PadAxis], list[int], int]:
    """The axes and offsets in the widest units that fit, and the size of those in bytes."""
    *outer, last = pad_axes(call, inner, padded)
    offsets, size = [inner.offset, padded.offset], inner.dtype.itemsize
    mirrored = last.is_padded and call.options["mode"] != "constant"
    if mirrored or last[3:] != (1, 1):
        return [*outer, last], offsets, size
    n = widest_unit(size, [*last[:3], *offsets, *(s for axis in outer for s in axis[3:])])
    axes = [PadAxis(*a[:3], a.inner_stride // n, a.padded_stride // n) for a in outer]
    axes.append(PadAxis(last.length // n, last.before // n, last.after // n, 1, 1))
    return axes, [offset // n for offset in offsets], size * n


def _launches(call: Call, inner: Operand, padded: Operand, ring_only: bool) -> list[Launch]:
    axes, offsets, unit = _widened(call, inner, padded)
    parts = [[_everywhere(axis) for axis in axes]]
    if ring_only:  # each padded axis's margins, inside the margins of the axes before it
        parts = [
            [
                *[(earlier.length, 0, earlier.before) for earlier in axes[:i]],
                (axis.before + axis.after, axis.before, axis.length),
                *map(_everywhere, axes[i + 1 :]),
            ]
            for i, axis in enumerate(axes)
        ]
    source = program(call, "pad", UNIT_BYTES=unit, AXES=_slots(axes))
    return [
        Launch(source, "pad", items, [inner, padded], _fields(call, axes, visits, items, offsets))
        for visits in parts
        if (items := math.prod(count for count, _, _ in visits))
    ]


@implements("pad", refuses=_refuses)
def plan_pad(call: Call, target: Target) -> list[Launch]:
    return _launches(call, call.operands[0], call.result, ring_only=False)


@implements("fill_border", refuses=_refuses)
def plan_fill_border(call: Call, target: Target) -> list[Launch]:
    return _launches(call, interior(call), call.result, ring_only=True)


@implements(
    "pad_adjoint",
    refuses=lambda call: _refuses(call) or unless_dtype(*FLOATS)(call),
    views="none",
    widen=True,
)
def plan_pad_adjoint(call: Call, target: Target) -> list[Launch]:
    padded, inner = call.operands[0], call.result
    axes = pad_axes(call, inner, padded)
    fields = _fields(call, axes, [_everywhere(axis) for axis in axes], inner.size, (0, 0))
    source = program(call, "pad", UNIT_BYTES=4, AXES=_slots(axes))
    return [Launch(source, "pad_adjoint", inner.size, [padded, inner], fields)]
