"""Plans `pad` and `fill_border`, in pieces that fit the device's limits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, fill_pattern
from acl_jax.backends.gles.launch import (
    GLES,
    WORD_BYTES,
    Bytes,
    Launch,
    declarations,
    largest_piece,
)
from acl_jax.backends.shapes.padding import PadAxis, interior, pad_axes
from acl_jax.backends.shapes.refusals import unless_whole_bytes
from acl_jax.core.call import Call, Operand

_LONGEST_PADDED_AXIS = 2**30 - 1  # a mirror's period, twice this, has to fit a 32-bit int


def _why_unsupported(call: Call) -> str | None:
    lengths = zip(call.result.shape[::-1], call.options["widths"][::-1], strict=False)
    longest = max((length for length, width in lengths if any(width)), default=0)
    if longest > _LONGEST_PADDED_AXIS:
        return f"its shader pads axes to {_LONGEST_PADDED_AXIS} elements at most, not {longest}"
    return unless_whole_bytes(call)


class _Stretch(NamedTuple):
    """`size` positions of a padded axis, from `first`."""

    axis: PadAxis
    first: int
    size: int

    def sources(self, mode: str) -> range:
        """The range of indices that these positions copy from."""
        length, start = self.axis.length, self.first - self.axis.before
        last = start + self.size - 1
        if mode == "constant":
            return range(max(start, 0), min(last + 1, length))
        if mode == "edge" or length == 1:
            return range(min(max(start, 0), length - 1), min(max(last, 0), length - 1) + 1)
        # Indices rise or fall through each lap, so the extremes lie at the ends of laps.
        lap = length - (mode == "reflect")
        turn = (start // lap + 1) * lap
        indices = []
        for position in start, turn - 1, turn, turn + lap - 1, turn + lap, last:
            laps, index = divmod(min(position, last), lap)
            indices.append(length - 1 - index if laps % 2 and mode != "wrap" else index)
        return range(min(indices), max(indices) + 1)


def _launch(call: Call, piece: Sequence[_Stretch], offsets: Sequence[int], unit: int) -> Launch:
    sources = [stretch.sources(call.options["mode"]) for stretch in piece]
    source_start, target_start = offsets
    source_size = target_size = 1
    origin, axes = 0, []
    for (axis, first, count), read in zip(piece, sources, strict=True):
        source_start += read.start * axis.inner_stride
        source_size += (len(read) - 1) * axis.inner_stride
        target_start += first * axis.padded_stride
        target_size += (count - 1) * axis.padded_stride
        if axis.is_padded:
            origin -= read.start * axis.inner_stride
        # An unpadded axis may be too long for 32 bits, so the shader sees only this stretch of it.
        start, length = (first - axis.before, axis.length) if axis.is_padded else (0, count)
        axes.append(
            {
                "count": count,
                "start": start,
                "size": length,
                "target_stride": min(axis.padded_stride, 2**31 - 1),
                "source_stride": axis.inner_stride % 2**32,
            }
        )
    declared = declarations("pad")
    plan = {
        "words": ceil_div(target_size * unit, WORD_BYTES),
        "bits": 8 * unit,
        "mode": declared.constant(call.options["mode"].upper()),
        "rank": len(axes),
        "fill": np.frombuffer(fill_pattern(call.options["fill"]), np.uint32),
        "origin": origin % 2**32,
    }
    return Launch(
        Bytes(source_start * unit, source_size * unit) if all(sources) else Bytes(0, 0),
        Bytes(target_start * unit, target_size * unit),
        target_size > math.prod(stretch.size for stretch in piece),
        declared.table("Plan", [plan]).tobytes() + declared.table("Axis", axes).tobytes(),
    )


def _plan(call: Call, inner: Operand) -> tuple[str, list[Launch]]:
    unit, limit = min(inner.dtype.itemsize, WORD_BYTES), largest_piece(call, "pad")
    words = inner.dtype.itemsize // unit
    offsets = [inner.offset * words, call.result.offset * words]
    axes = [
        PadAxis(*axis[:3], axis.inner_stride * words, axis.padded_stride * words)
        for axis in pad_axes(call, inner, call.result)
    ]
    if words > 1:
        axes.append(PadAxis(words, 0, 0, 1, 1))

    def launches(piece: list[_Stretch]) -> Iterator[Launch]:
        launch = _launch(call, piece, offsets, unit)
        if max(launch.source.size, launch.target.size) <= limit:
            yield launch
            return
        i, (axis, first, count) = next(item for item in enumerate(piece) if item[1].size > 1)
        for half in (first, count // 2), (first + count // 2, count - count // 2):
            yield from launches([*piece[:i], _Stretch(axis, *half), *piece[i + 1 :]])

    return "pad", list(launches([_Stretch(axis, 0, axis.padded_length) for axis in axes]))


@GLES.implements("pad", why_unsupported=_why_unsupported, views="any")
def plan_pad(call: Call) -> tuple[str, list[Launch]]:
    return _plan(call, call.operands[0])


@GLES.implements("fill_border", why_unsupported=_why_unsupported, views="any")
def plan_fill_border(call: Call) -> tuple[str, list[Launch]]:
    """Also copies the inside onto itself, since it is uploaded and downloaded with the margins."""
    return _plan(call, interior(call))
