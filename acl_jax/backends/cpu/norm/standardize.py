"""Plans layer, RMS, group and instance norm, and their gradients."""

from __future__ import annotations

from typing import Any

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, threads
from acl_jax.backends.cpu.epilogue import activation_fields
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.sources import declared_for
from acl_jax.backends.shapes.norm import wanted_gradients
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call
from acl_jax.core.job import Buffer
from acl_jax.tensor.statistics import Extents

_ITEM_ELEMENTS = 8 << 10  # in one piece of work, which takes a few microseconds
_SUMMED_ROWS = 32  # at least, in an item that writes sums for each channel
_LONGEST_PIECE = 1024  # pixels; a longer float32 sum would lose digits


def _extents(call: Call) -> Extents:
    extents: Extents = call.options["statistics"].extents(call.operands[0].shape)
    return extents


def _common_fields(call: Call) -> dict[str, Any]:
    statistics = call.options["statistics"]
    return {
        "groups": statistics.groups,
        "centres": statistics.centres,
        "epsilon": statistics.epsilon,
        "activation": activation_fields(call.options.get("activation")),
    }


def _row_fields(call: Call, fewest_rows: int) -> dict[str, Any]:
    samples, _, groups, length = _extents(call)
    rows = max(fewest_rows, ceil_div(_ITEM_ELEMENTS, length))
    return _common_fields(call) | {
        "rows": samples * groups,
        "length": length,
        "result_type": "float32",
        "rows_per_item": round_up(rows, declared_for("row_norm").constant("kTileRows")),
    }


def _plan_groups(call: Call) -> tuple[dict[str, Any], list[Buffer]]:
    """The plan, and the room for the sums of the pieces and for the vectors of the samples."""
    extents = _extents(call)
    worthwhile = min(
        extents.pixels // _SUMMED_ROWS, extents.pixels * extents.channels // _ITEM_ELEMENTS
    )
    wanted = min(ceil_div(4 * threads(), extents.samples), worthwhile)
    pieces = max(wanted, ceil_div(extents.pixels, _LONGEST_PIECE))
    declared, row = declared_for("group_norm"), 4 * extents.samples * extents.channels
    room = pieces * declared.constant("kPieceRows"), declared.constant("kSampleRows")
    plan = _common_fields(call) | extents._asdict() | {"pieces": pieces}
    return plan, [Buffer(rows * row) for rows in room]


@CPU.implements("standardize", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True)
def plan_standardize(call: Call) -> Launches:
    if _extents(call).pixels == 1:
        activation, buffers = call.options.get("activation"), [*call.operands, call.result]
        reads_result = call.operands[3] or (activation and not activation.bounds)
        halves = {} if reads_result else {len(call.operands): "result_type"}
        return [Launch("row_norm", _row_fields(call, 1), buffers, halves=halves)]
    plan, room = _plan_groups(call)
    return [Launch("group_norm", plan, [*call.operands, *room, call.result])]


@CPU.implements(
    "standardize_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True
)
def plan_adjoint(call: Call) -> Launches:
    (x, gamma, _, cotangent), gradients = call.operands, wanted_gradients(call, 3)
    extents = _extents(call)
    if extents.pixels > 1:
        plan, room = _plan_groups(call)
        return [Launch("group_norm_adjoint", plan, [x, gamma, cotangent, *room, *gradients])]
    plan = _row_fields(call, _SUMMED_ROWS * extents.groups)
    items = ceil_div(plan["rows"], plan["rows_per_item"])
    sums = Buffer(4 * items * 2 * extents.channels) if any(gradients[1:]) else None
    return [Launch("row_norm_adjoint", plan, [x, gamma, cotangent, sums, *gradients])]
