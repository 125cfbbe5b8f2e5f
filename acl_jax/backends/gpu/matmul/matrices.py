"""Batches of strided matrices, as `matrices.cl` describes them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from acl_jax.backends.gpu.program import divisor
from acl_jax.regions.formula import merge_axes

_BATCH_AXES = 3  # of one launch
QUAD, QUAD_BYTES = 4, 16  # adjacent values that a kernel moves at once, and their size as float32


class Matrices(NamedTuple):
    """The steps, in elements, along each batch axis and from one row or column to the next."""

    offset: int
    batch: tuple[int, ...]
    row: int
    column: int
    repeat: int = 0  # along a further axis, which a kernel sums over

    def transposed(self) -> Matrices:
        return self._replace(row=self.column, column=self.row)

    def has_quads(self, columns: int) -> bool:
        """Whether rows of this many adjacent columns consist of whole, aligned quads."""
        counts = columns, self.offset, *self.batch, self.row, self.repeat
        return all(count % QUAD == 0 for count in counts)


class BatchPart(NamedTuple):
    """The members of a batch that one launch takes."""

    members: int
    batch: dict[str, object]  # the kernel's `Batch`
    operands: dict[str, Matrices]


def split_batch(shape: Sequence[int], **operands: Matrices) -> Iterator[BatchPart]:
    """One part, unless broadcasting leaves too many axes. Then the shortest are looped over."""
    axes = merge_axes(tuple(shape), [each.batch for each in operands.values()])[::-1]
    axes += [(1, (0,) * len(operands))] * (_BATCH_AXES - len(axes))
    by_length = sorted(range(len(axes)), key=lambda axis: -axes[axis][0])
    inner = [axes[axis] for axis in sorted(by_length[:_BATCH_AXES])]
    outer = [axes[axis] for axis in by_length[_BATCH_AXES:]]
    lengths = [length for length, _ in inner]
    for index in itertools.product(*(range(length) for length, _ in outer)):
        moved = {
            name: each._replace(
                offset=each.offset
                + sum(at * steps[i] for at, (_, steps) in zip(index, outer, strict=True)),
                batch=tuple(steps[i] for _, steps in inner),
            )
            for i, (name, each) in enumerate(operands.items())
        }
        yield BatchPart(math.prod(lengths), {"lengths": list(map(divisor, lengths))}, moved)
