"""Pooling, resampling and window sums as the separable filters that every back end plans."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.backend import Refusal
from acl_jax.core.call import Call
from acl_jax.tensor.limits import LARGEST_TABLE, LONGEST_TABLE
from acl_jax.tensor.sweep import Sweep
from acl_jax.tensor.taps import Taps

MAX_POOL_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32")
WINDOW_SUMS = ("window_sum", "window_sum_adjoint")
WEIGHTED_SUMS = ("resample", "resample_adjoint", "pick_pixels_adjoint", "resample_sums")
_MOST_TAPS = 2**16  # in a row of a table


def sweeps(call: Call) -> tuple[Sweep, Sweep]:
    return call.options["rows"], call.options["columns"]


def _directed(call: Call, taps: Sequence[Taps]) -> list[Taps]:
    return [each.transposed if call.name.endswith("_adjoint") else each for each in taps]


def pooling_taps(call: Call) -> list[Taps]:
    """Those of a mean or a sum of floats, or of its adjoint."""
    if call.name in WINDOW_SUMS:
        return _directed(call, [sweep.taps() for sweep in sweeps(call)])
    exclude_padding = call.options["exclude_padding"]
    return _directed(call, [s.taps(1 / s.divisors(exclude_padding)) for s in sweeps(call)])


def resampling_taps(call: Call) -> list[Taps]:
    return _directed(call, [call.options["rows"], call.options["columns"]])


def centred_taps(call: Call) -> tuple[list[Taps], str]:
    """For windows of `radii`, and the layout in which those lie over the rows and columns.

    A window never covers all three axes. It is symmetric, so the filter is its own adjoint.
    """
    radii = call.options["radii"]
    layout, axes = ("NCHW", slice(1, 3)) if radii[2] else ("NHWC", slice(0, 2))
    taps = [
        Taps.from_ranges(length, np.arange(length) - radius, np.arange(length) + radius + 1)
        for length, radius in zip(call.result.shape[-3:][axes], radii[axes], strict=True)
    ]
    return taps, layout


def _unless_small_tables(lengths: Sequence[int], column_taps: int, entries: int) -> str | None:
    if max(lengths) > LONGEST_TABLE:
        return f"its kernel takes sides of up to {LONGEST_TABLE} pixels, not {max(lengths)}"
    if column_taps > _MOST_TAPS:
        return f"its kernel takes windows up to {_MOST_TAPS} pixels wide, not {column_taps}"
    if entries > LARGEST_TABLE:
        return f"its kernel takes up to {LARGEST_TABLE} taps along a side, not {entries}"
    return None


def unless_poolable(*dtypes: str) -> Refusal:
    def why_unsupported(call: Call) -> str | None:
        rows, columns = sweeps(call)
        lengths = rows.inputs, rows.outputs, columns.inputs, columns.outputs
        taps = min(columns.window, max(columns.inputs, columns.outputs))
        entries = max(s.outputs * min(s.window, s.inputs) for s in (rows, columns))
        return unless_dtype(*dtypes)(call) or _unless_small_tables(lengths, taps, entries)

    return why_unsupported


def unless_summable(call: Call) -> str | None:
    rows, columns = call.options["rows"], call.options["columns"]
    lengths = rows.inputs, rows.outputs, columns.inputs, columns.outputs
    reason = unless_dtype(*FLOATS, "int8", "uint8")(call) or _unless_small_tables(lengths, 0, 0)
    return reason or _unless_small_tables(lengths, resampling_taps(call)[1].width, 0)


def unless_short_centred_windows(call: Call) -> str | None:
    taps = 2 * max(call.options["radii"]) + 1
    lengths = call.result.shape[-3:]
    entries = max(
        n * min(n, 2 * r + 1) for n, r in zip(lengths, call.options["radii"], strict=True)
    )
    return unless_dtype(*FLOATS)(call) or _unless_small_tables(lengths, taps, entries)
