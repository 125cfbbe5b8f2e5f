"""How the operands of a matrix product are stored, which the operator and its planners share."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Factors(NamedTuple):
    """Which axes of `a` and `b` are the rows (M), the depth (K) and the columns (N).

    `form` says which of the three arrays has no batch axes:

        "batched"  none    a [..., M, K]  b [..., K, N]  result [..., M, N]
        "dense"    b       a [..., K]     b [K, N]       result [..., N]
        "summed"   result  a [..., M]     b [..., N]     result [M, N]

    "batched" operands have the same rank, and a batch axis of length one serves every index. The
    other two are one plain product: the batch axes of "dense" are its rows, and those of "summed",
    which is the gradient of a dense layer's weights, are its depth.

    A transposed operand has its last two axes the other way round. Only those that are shown with
    two can be.
    """

    form: Literal["batched", "dense", "summed"] = "batched"
    transpose_a: bool = False
    transpose_b: bool = False
