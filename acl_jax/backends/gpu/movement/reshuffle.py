"""Plans `space_to_depth`, `depth_to_space`, `channel_shuffle` and `relayout`."""

from __future__ import annotations

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.movement.copy import plan_permutation
from acl_jax.backends.gpu.program import divisors, program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes import permutations
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype, unless_whole_bytes
from acl_jax.core.call import Call

_THIN = 8  # rows or columns, which would leave most of a tile empty
_TILES = 32, 64  # the sides that a tile may have
_GROUP = 256  # items that share a tile
_FORWARD = ("space_to_depth", "depth_to_space", "channel_shuffle")
_unless_transposable = unless_dtype(*FLOATS, "int8", "uint8")


@implements(*_FORWARD, why_unsupported=unless_whole_bytes, float16_storage=True)
@implements(*(f"{name}_adjoint" for name in _FORWARD), why_unsupported=unless_whole_bytes)
def plan_reshuffle(call: Call, target: Target) -> list[Launch]:
    return plan_permutation(call, target, permutations.RESHUFFLES[call.name](call))


@implements("relayout", why_unsupported=_unless_transposable, views="none", float16_storage=True)
@implements("relayout_adjoint", why_unsupported=_unless_transposable, views="none")
def plan_relayout(call: Call, target: Target) -> list[Launch]:
    (images, rows, columns), unit = permutations.matrices(call), call.result.dtype.itemsize
    if min(rows, columns) <= _THIN or target.largest_group < _GROUP:
        size = rows * columns
        return plan_permutation(
            call, target, [(images, size, size), (rows, 1, columns), (columns, rows, 1)]
        )
    tiles = sorted(_TILES, reverse=min(rows, columns) > min(_TILES))
    tile = target.choose("tile", tiles)
    across, down = ceil_div(columns, tile), ceil_div(rows, tile)
    return [
        Launch(
            program(call, "transpose", UNIT_BYTES=unit, TILE=tile, GROUP=_GROUP),
            "transpose",
            images * down * across * _GROUP,
            [call.operands[0], call.result],
            {"rows": rows, "columns": columns, **divisors(tile_columns=across, tile_rows=down)},
            _GROUP,
        )
    ]
