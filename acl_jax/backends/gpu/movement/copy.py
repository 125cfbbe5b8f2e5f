"""Plans launches of `pad.cl`: strided copies, with or without margins."""

from __future__ import annotations

import math
from collections.abc import Sequence

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import divisor, fill_fields, program, widest_unit
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.walk import steps
from acl_jax.backends.shapes.padding import PadAxis, merged_axes
from acl_jax.backends.shapes.permutations import Loop
from acl_jax.core.call import Call

MOST_AXES = 16  # the plan has to fit in the 1024 bytes that OpenCL allows a kernel's arguments
_USUAL_AXES = 6  # a program has this many or the most, so that few are built
_RUN_UNITS = 64  # neighbouring items should cover at least this many adjacent units
UNUSED_AXIS = PadAxis(1, 0, 0, 0, 0)  # fills the slots that a call has no axis for
_WORD_BYTES = 4
_FEW_WASTED = 0.9  # an axis that uses this share of an item's steps is as good as any


def slots(axes: Sequence[PadAxis]) -> int:
    """How many axes the plan has room for."""
    return _USUAL_AXES if len(axes) <= _USUAL_AXES else MOST_AXES


def in_packs(axes: Sequence[PadAxis], pack: int) -> list[PadAxis]:
    """The same axes, with `pack` adjacent elements of the last axis taken as one."""
    *outer, last = axes
    return [
        *(PadAxis(*a[:3], a.inner_stride // pack, a.padded_stride // pack) for a in outer),
        PadAxis(last.length // pack, last.before // pack, last.after // pack, *last[3:]),
    ]


class Copy:
    """A strided copy from the call's first operand to its result, in the widest units."""

    def __init__(
        self, call: Call, axes: Sequence[PadAxis], offsets: Sequence[int], mode: str = "constant"
    ) -> None:
        *outer, last = axes = axes or [PadAxis(1, 0, 0, 1, 1)]
        size, pack = call.result.dtype.itemsize, 1
        if last[3:] == (1, 1) and (mode == "constant" or not last.is_padded):
            pack = widest_unit(size, [*last[:3], *offsets, *(s for a in outer for s in a[3:])])
        self.call, self.mode, self.unit = call, mode, size * pack
        self.axes, self.offsets = in_packs(axes, pack), [offset // pack for offset in offsets]

    def plan_whole(self, target: Target) -> list[Launch]:
        return [self._launch(target, self.axes, self.offsets[1], None)]

    def plan_margins(self, target: Target) -> list[Launch]:
        """A launch for each padded axis's margins, inside the margins of the axes before it."""
        return [
            self._launch(
                target,
                [*(a._replace(before=0, after=0) for a in self.axes[:i]), *self.axes[i:]],
                self.offsets[1] + sum(a.before * a.padded_stride for a in self.axes[:i]),
                i,
            )
            for i, axis in enumerate(self.axes)
            if axis.is_padded and all(earlier.length for earlier in self.axes[:i])
        ]

    def _launch(
        self, target: Target, axes: Sequence[PadAxis], offset: int, ring: int | None
    ) -> Launch:
        counts = [a.before + a.after if i == ring else a.padded_length for i, a in enumerate(axes)]
        count = steps(target, self.unit)
        stepped = _stepped_axis(counts, count)
        others = [i for i in range(len(axes)) if i != stepped]
        order = [stepped, *[-1] * (slots(axes) - len(axes)), *others]
        rows = list(map(_axis_fields, axes, counts))
        inner = [(counts[i], axes[i].padded_stride) for i in others]
        pieces = 1
        if ring is None and len(order) == _USUAL_AXES:
            pieces = self._pieces(inner, offset, axes[stepped].padded_stride)
        spacing = ceil_div(counts[stepped], count)
        items = spacing * math.prod(n for n, _ in inner) // pieces
        plan = {
            "items": items,
            "mode": self.mode,
            "inner_offset": self.offsets[0],
            "padded_offset": offset,
            "ring_axis": -1 if ring is None else order.index(ring),
            "spacing": spacing,
            "fill": fill_fields(self.call.options.get("fill", b"")),
            "axes": [_axis_fields(UNUSED_AXIS, 1) if i < 0 else rows[i] for i in order],
        }
        macros = {"UNIT_BYTES": self.unit, "AXES": len(order), "STEPS": count, "PIECES": pieces}
        buffers = [self.call.operands[0], self.call.result]
        return Launch(program(self.call, "pad", **macros), "pad", items, buffers, plan)

    def _pieces(self, inner: Sequence[tuple[int, int]], *starts: int) -> int:
        """How many small units an item stores as one word: 1 unless the result's runs are aligned.

        `inner` has the count and stride of each of the result's axes but the stepped one.
        """
        pieces, run, outer = max(_WORD_BYTES // self.unit, 1), 1, list(inner)
        while outer and outer[-1][1] == run:
            run *= outer.pop()[0]
        is_aligned = math.gcd(run, *starts, *(stride for _, stride in outer)) % pieces == 0
        return pieces if is_aligned else 1


def _axis_fields(axis: PadAxis, count: int) -> dict[str, object]:
    """The `PadAxis` of `pad.cl`, for a launch that visits `count` positions of the axis."""
    return {
        "count": divisor(count),
        "length": axis.length,
        "before": axis.before,
        "inner_stride": axis.inner_stride,
        "padded_stride": axis.padded_stride,
    }


def _stepped_axis(counts: Sequence[int], count: int) -> int:
    """The axis along which an item takes `count` steps: the first that wastes few of them."""
    allowed = [i for i in range(len(counts)) if i == 0 or math.prod(counts[i + 1 :]) >= _RUN_UNITS]
    return max(
        allowed, key=lambda i: min(_FEW_WASTED, counts[i] / (ceil_div(counts[i], count) * count))
    )


def plan_permutation(
    call: Call, target: Target, loops: Sequence[Loop], offset: int = 0
) -> list[Launch]:
    """Plans a reordering. The loops with small strides go innermost, to reuse cache lines."""
    nested = sorted(loops, key=lambda loop: (-min(loop[1:]), -loop[1]))
    axes = merged_axes([PadAxis(length, 0, 0, src, dst) for length, dst, src in nested])
    offsets = call.operands[0].offset + offset, call.result.offset
    return Copy(call, axes, offsets).plan_whole(target)
