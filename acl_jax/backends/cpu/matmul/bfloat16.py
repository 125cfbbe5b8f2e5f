"""Plans `matmul` in bfloat16."""

from __future__ import annotations

import math

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import isa_of, threads
from acl_jax.backends.cpu.conv import bfloat16 as conv_bfloat16
from acl_jax.backends.cpu.conv.problem import pieces_for_threads
from acl_jax.backends.cpu.launch import Launch
from acl_jax.backends.cpu.matrix_units import Arithmetic, fastest_arithmetic, granule
from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.backends.shapes.matmul import MatrixProduct
from acl_jax.core.call import Call

_CHUNK_DEPTH = 768
_MOST_ROWS = 384  # of an item, whose chunk then stays in the second-level cache

# Costs in vector multiply-adds: of rounding one vector of a factor, and of finishing one of sums.
_ROUND, _FINISH = 5, 3
_UNEVENNESS = 0.1  # of an item, by which the last thread is late


def plan_in_bfloat16(call: Call, product: MatrixProduct, fields: Fields) -> Launch | None:
    """The launch, if bfloat16 is permitted and is faster. `fields` describe the product."""
    isa, (a, b, bias, residual) = isa_of(call), call.operands
    arithmetic = fastest_arithmetic(isa, call.precision)
    if not arithmetic.parts or product.columns <= isa.lanes // 2:
        return None
    plain = product.rows * product.depth * ceil_div(product.columns, isa.lanes)
    if b.value is None and _item_time(call, arithmetic, product, 1, 1) >= plain:
        return None

    blocks = ceil_div(product.columns, conv_bfloat16.block_columns(isa))
    wanted = pieces_for_threads(product.members * plain * isa.lanes, threads())
    batch_pieces = min(product.members, wanted)
    each, fewest = ceil_div(wanted, batch_pieces), ceil_div(product.rows, _MOST_ROWS)

    def time(pieces: tuple[int, int]) -> float:
        turns = ceil_div(batch_pieces * math.prod(pieces), threads()) + _UNEVENNESS
        return turns * _item_time(call, arithmetic, product, *pieces)

    row_pieces, column_pieces = min(
        (
            (rows, columns)
            for columns in range(1, min(blocks, each) + 1)
            for rows in range(fewest, min(product.rows + 1, fewest + each // columns))
        ),
        key=time,
    )
    if b.value is not None:
        bank = FilterBank(0, 1, 1, product.depth, product.columns, 1, 0, 0, *product.b[1:], 0)
        b = conv_bfloat16.pack(call, b, bank, conv_bfloat16.Panels(arithmetic, 1, product.depth))[0]
    chunk = ceil_div(product.depth, ceil_div(product.depth, _CHUNK_DEPTH // arithmetic.parts))
    plan = {
        "product": fields,
        "arithmetic": arithmetic,
        "is_packed": b is not call.operands[1],
        "chunk_depth": round_up(chunk, 2 * isa.lanes),
        "batch_pieces": batch_pieces,
        "row_pieces": row_pieces,
        "column_pieces": column_pieces,
    }
    return Launch("matmul_bfloat16", plan, [a, b, bias, residual, call.result], arithmetic)


def _item_time(
    call: Call, arithmetic: Arithmetic, product: MatrixProduct, row_pieces: int, column_pieces: int
) -> float:
    isa = isa_of(call)
    rows = round_up(ceil_div(product.rows, row_pieces), granule(arithmetic.unit, isa))
    width = min(conv_bfloat16.block_columns(isa), round_up(product.columns, isa.lanes))
    vectors = ceil_div(ceil_div(product.columns, width), column_pieces) * width // isa.lanes
    depth = 2 * arithmetic.steps(product.depth, isa)
    rounding = _ROUND * arithmetic.parts * (rows / isa.lanes + vectors)
    return depth * (rows * vectors * arithmetic.time + rounding) + _FINISH * rows * vectors
