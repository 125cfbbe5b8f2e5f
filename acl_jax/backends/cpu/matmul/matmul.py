"""Plans `matmul`: chooses its kernel, how that reads `b`, and how threads share the work."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, isa_of, threads
from acl_jax.backends.cpu.conv import weights as conv_weights
from acl_jax.backends.cpu.conv.problem import block_columns, pieces_for_threads
from acl_jax.backends.cpu.epilogue import activation_fields
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.launch import Launch, Launches, Memory
from acl_jax.backends.cpu.matmul.bfloat16 import plan_in_bfloat16
from acl_jax.backends.cpu.sources import declared_for
from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.backends.shapes.matmul import Matrices, MatrixProduct
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand

# Sizes in float32 values.
_STRIP_COLUMNS = 64  # four cache lines of a row of `b`, so that memory is read in runs
_CHUNK_DEPTH = 512
_CACHED_INPUT = 4 << 10  # of an item's rows over one chunk, for each lane of a vector
_SMALL = 16 << 10  # a matrix that is not worth copying or fetching
_STREAMED_DEPTH = 16  # rows of `b` that are read side by side, where there are few rows of `a`
_STREAMED_COLUMNS = 1 << 10

FEW_ROWS = 12  # two register tiles; with no more, copying `b` costs more than reading it twice
_FEWEST_ITEM_ROWS = 6  # one register tile
_FEWEST_ITEM_DEPTH = 256

# Costs in vector multiply-adds, measured on Emerald Rapids: of bringing one value into an item,
# and of copying it too.
_FETCH, _COPY = 0.15, 0.6
_UNEVENNESS = 0.1  # of an item, by which the last thread is late


class _Pieces(NamedTuple):
    """Into how many pieces each extent of the work is cut. An item has one piece of each."""

    batch_pieces: int
    row_pieces: int
    column_pieces: int
    depth_pieces: int = 1


def _why_unsupported(call: Call) -> str | None:
    most = declared_for("matmul").constant("kBatchAxes")
    has_many = (
        call.result.size and call.operands[0].size and len(MatrixProduct.of(call).batch) > most
    )
    return unless_dtype(*FLOATS)(call) or (
        f"its operands broadcast in more than {most} runs of batch axes" if has_many else None
    )


@CPU.implements("matmul", why_unsupported=_why_unsupported, views="none", widen=True)
def plan_matmul(call: Call) -> Launches:
    product, isa, activation = MatrixProduct.of(call), isa_of(call), call.options["activation"]
    a, b, bias, residual = call.operands
    if launch := plan_in_bfloat16(call, product, _product_fields(product, activation)):
        return [launch]
    if product.columns == 1 and product.a.column_stride != 1 and bias is None:
        product, a, b = _transpose(product), b, a
    if b.value is not None and product.columns <= isa.lanes // 2 and product.b.row_stride != 1:
        product, b = product._replace(b=Matrices((), 1, product.depth)), b.value.T.copy()
    if _is_for_dots(product, isa):
        return [_plan_dots(product, activation, [a, b, bias, residual, call.result])]
    source = "in_place" if _reads_in_place(product) else "copied"
    if isinstance(b, Operand) and b.value is not None and b is call.operands[1]:
        bank = FilterBank(0, 1, 1, product.depth, product.columns, 1, 0, 0, *product.b[1:], 0)
        source, b = "packed", conv_weights.pack(call, b, bank, conv_weights.DIRECT).buffer
    return _plan_tiles(product, source, isa, activation, [a, b, bias, residual, call.result])


def _transpose(product: MatrixProduct) -> MatrixProduct:
    """A matrix times a column, as a row times the transposed matrix, which gives the same array."""
    a, b = product.a, product.b
    return product._replace(
        rows=1,
        columns=product.rows,
        a=Matrices(b.batch_strides, product.depth, 1),
        b=Matrices(a.batch_strides, a.column_stride, a.row_stride),
    )


def _is_for_dots(product: MatrixProduct, isa: Isa) -> bool:
    is_thin = product.rows <= FEW_ROWS or product.columns <= isa.lanes // 2
    is_adjacent = product.a.column_stride == product.b.row_stride == 1
    return is_thin and is_adjacent and product.depth >= 2 * isa.lanes


def _reads_in_place(product: MatrixProduct) -> bool:
    is_small = product.depth * product.columns <= _SMALL
    return product.b.column_stride == 1 and (product.rows <= FEW_ROWS or is_small)


def _product_fields(product: MatrixProduct, activation: Any) -> Fields:
    def last_first(entries: tuple[int, ...], unused: int) -> list[int]:
        spare = declared_for("matmul").constant("kBatchAxes") - len(entries)
        return [*reversed(entries), *[unused] * spare]

    operands = {"a": product.a, "b": product.b, "residual": product.residual}
    return {
        **product._asdict(),
        **{
            name: each._asdict() | {"batch_strides": last_first(each.batch_strides, 0)}
            for name, each in operands.items()
        },
        "batch": last_first(product.batch, 1),
        "count": product.members,
        "activation": activation_fields(activation),
    }


def _most_items(product: MatrixProduct) -> int:
    """Loading `b` counts as much work as `FEW_ROWS` rows do."""
    work = product.members * (product.rows + FEW_ROWS) * product.depth * product.columns
    return pieces_for_threads(work, threads())


def _plan_dots(product: MatrixProduct, activation: Any, buffers: list[Memory]) -> Launch:
    count, rows, depth, columns = product.members, product.rows, product.depth, product.columns
    wanted = _most_items(product)
    batch_pieces = min(count, wanted)
    pieces = min(ceil_div(wanted, batch_pieces), ceil_div(max(rows, columns), _FEWEST_ITEM_ROWS))
    is_tall = rows > columns
    if is_tall:  # an item's rows are read again for each few columns
        pieces = min(rows, max(pieces, ceil_div(rows * depth, 4 * _SMALL)))
    plan = {
        "product": _product_fields(product, activation),
        "batch_pieces": batch_pieces,
        "row_pieces": pieces if is_tall else 1,
        "column_pieces": 1 if is_tall else pieces,
    }
    return Launch("matmul_dots", plan, buffers)


def _plan_tiles(
    product: MatrixProduct, source: str, isa: Isa, activation: Any, buffers: list[Memory]
) -> Launches:
    a, b, bias, residual, result = buffers
    width = block_columns(product.columns, isa)
    is_large = product.depth * product.columns > _SMALL
    is_streamed = source == "in_place" and is_large
    pieces = _share(product, source, isa, width, may_split_depth=bias is None)
    depth = ceil_div(product.depth, pieces.depth_pieces)
    chunks = ceil_div(depth, _STREAMED_DEPTH if is_streamed else _CHUNK_DEPTH)
    plan = {
        "product": _product_fields(product, activation if pieces.depth_pieces == 1 else None),
        "source": source,
        "panel_columns": width,
        "strip_panels": ceil_div(_STREAMED_COLUMNS, width)
        if is_streamed
        else _STRIP_COLUMNS // width,
        "chunk_depth": round_up(ceil_div(depth, chunks), _STREAMED_DEPTH),
        **pieces._asdict(),
        "fetches": is_large or product.rows * product.depth > _SMALL,
    }
    if pieces.depth_pieces == 1:
        return [Launch("matmul", plan, buffers)]

    # A row of ones adds up the pieces' results.
    parts = pieces.depth_pieces
    size = product.rows * product.columns
    partial = Operand.fresh((parts, size), np.float32)
    row = Matrices((), size, 1)
    total = MatrixProduct((), 1, parts, size, Matrices((), parts, 1), row, row)
    summed: list[Memory] = [np.ones(parts, np.float32), partial, None, residual, result]
    return [
        Launch("matmul", plan, [a, b, None, None, partial]),
        *_plan_tiles(total, "in_place", isa, activation, summed),
    ]


def _share(
    product: MatrixProduct, source: str, isa: Isa, width: int, may_split_depth: bool
) -> _Pieces:
    """The items with which the threads finish soonest. Smaller ones read operands more often."""
    count, rows, depth, columns = product.members, product.rows, product.depth, product.columns
    workers, panels = threads(), ceil_div(columns, width)
    most = _most_items(product)
    most_rows = 2 * _CACHED_INPUT * isa.lanes // min(depth, _CHUNK_DEPTH)
    fewest = ceil_div(rows, most_rows)
    if count >= most:
        return _Pieces(most, fewest, 1)
    a_cost = _FETCH + _COPY * (product.a.column_stride != 1)
    b_cost = _FETCH + _COPY * (source == "copied")

    def time(pieces: _Pieces) -> float:
        _, row_pieces, column_pieces, depth_pieces = pieces
        height, breadth = ceil_div(rows, row_pieces), width * ceil_div(panels, column_pieces)
        step = height * breadth / isa.lanes + a_cost * height + b_cost * breadth
        item = step * ceil_div(depth, depth_pieces)
        summing = _COPY * rows * columns * depth_pieces * (depth_pieces > 1) / workers
        return item * (ceil_div(math.prod(pieces), workers) + _UNEVENNESS) + summing

    wanted = ceil_div(most, count)
    most_depth = depth // _FEWEST_ITEM_DEPTH if may_split_depth and count == 1 else 1
    candidates = (
        _Pieces(count, row_pieces, column_pieces, depth_pieces)
        for depth_pieces in range(1, max(1, min(most_depth, workers, wanted)) + 1)
        for column_pieces in range(1, min(panels, wanted // depth_pieces) + 1)
        for row_pieces in itertools.islice(
            range(fewest, max(fewest, rows // _FEWEST_ITEM_ROWS) + 1),
            wanted // (depth_pieces * column_pieces),
        )
    )
    return min(candidates, key=time)
