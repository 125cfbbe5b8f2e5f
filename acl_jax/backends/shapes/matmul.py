"""Every form of `matmul` as one batch of strided matrices."""

from __future__ import annotations

import math
from typing import NamedTuple

from acl_jax.core.call import Call, Operand
from acl_jax.regions.formula import merge_axes


class Matrices(NamedTuple):
    """Where an operand's elements are. One of `row_stride` and `column_stride` is 1."""

    batch_strides: tuple[int, ...]  # 0 along an axis that is broadcast
    row_stride: int
    column_stride: int


class MatrixProduct(NamedTuple):
    """`a [rows, depth]` times `b [depth, columns]` for each index of `batch`, stored densely."""

    batch: tuple[int, ...]  # as few axes as the strides allow, and none of length one
    rows: int
    depth: int
    columns: int
    a: Matrices
    b: Matrices
    residual: Matrices  # its rows are `columns` apart

    @property
    def members(self) -> int:
        return math.prod(self.batch)

    @classmethod
    def of(cls, call: Call) -> MatrixProduct:
        """Needs dense operands: register the planner with `views="none"`."""
        (a, b, _, residual), result = call.operands, call.result
        form, transpose_a, transpose_b = call.options["factors"]
        columns, batch, strides = result.shape[-1], tuple[int, ...](), [tuple[int, ...]()] * 3
        if form == "dense":
            rows, depth = result.size // columns, a.shape[-1]
        elif form == "summed":
            rows, depth, transpose_a = result.shape[0], b.size // columns, True
        else:
            rows, depth = result.shape[-2], a.shape[-2 if transpose_a else -1]
            batch, strides = _merge_batch_axes(result, [a, b, residual or result])
        return cls(
            batch,
            rows,
            depth,
            columns,
            Matrices(strides[0], *((1, rows) if transpose_a else (depth, 1))),
            Matrices(strides[1], *((1, depth) if transpose_b else (columns, 1))),
            Matrices(strides[2], columns, 1),
        )


def _merge_batch_axes(
    result: Operand, operands: list[Operand]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The batch's shape, and each operand's strides along it."""
    strides = [
        tuple(step * (size > 1) for size, step in zip(x.shape, x.strides, strict=True))
        for x in operands
    ]
    axes = merge_axes(result.shape[:-2], strides)
    by_operand = [tuple(steps[i] for _, steps in axes) for i in range(len(operands))]
    return tuple(size for size, _ in axes), by_operand
