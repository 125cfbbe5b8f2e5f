"""A tensor that has not been computed yet: arithmetic on numbers and on strided reads.

Moving data only changes the reads' strides, and elementwise work only adds a term.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from acl_jax.core.call import dense_strides
from acl_jax.core.job import Buffer

Shape = tuple[int, ...]
INDEX = np.dtype(np.int32)
_HALVES = np.dtype(np.float16), np.dtype(jax.dtypes.bfloat16)


@dataclasses.dataclass(frozen=True)
class Access:
    """The element of `buffer` at `offset + strides @ position`; with no buffer, that number.

    A lookup goes further by the value of the earlier term `index`.
    """

    dtype: np.dtype
    buffer: Buffer | None
    offset: int
    strides: Shape
    index: int | None = None


@dataclasses.dataclass(frozen=True)
class Number:
    dtype: np.dtype
    bits: (
        bytes | None
    )  # of a float or an integer of at least 32 bits; None where any number will do


@dataclasses.dataclass(frozen=True)
class Operation:
    dtype: np.dtype
    name: str
    operands: tuple[int, ...]  # earlier terms


Term = Access | Number | Operation


@dataclasses.dataclass(frozen=True)
class Formula:
    shape: Shape
    terms: tuple[Term, ...]  # the last is the value

    @classmethod
    def dense(cls, buffer: Buffer, shape: Shape, dtype: DTypeLike) -> Formula:
        return cls(shape, (_access(np.dtype(dtype), buffer, 0, dense_strides(shape), shape),))

    @classmethod
    def fresh(cls, shape: Shape, dtype: DTypeLike) -> Formula:
        return cls.dense(Buffer(math.prod(shape) * np.dtype(dtype).itemsize), shape, dtype)

    @classmethod
    def number(cls, value: Any, dtype: DTypeLike, shape: Shape = ()) -> Formula:
        wide = ("i" if np.dtype(dtype).kind in "biu" else "f") + str(
            max(4, np.dtype(dtype).itemsize)
        )
        bits = None if value is None else np.asarray(value, dtype).astype(wide).tobytes()
        return cls(shape, (Number(np.dtype(dtype), bits),))

    @classmethod
    def iota(cls, shape: Shape, axis: int) -> Formula:
        strides = [int(each == axis) for each in range(len(shape))]
        return cls(shape, (_access(INDEX, None, 0, strides, shape),))

    @property
    def dtype(self) -> np.dtype:
        return self.terms[-1].dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def accesses(self) -> list[Access]:
        return [term for term in self.terms if isinstance(term, Access)]

    @property
    def reads(self) -> list[Buffer]:
        """The buffer of each access that has one, in order."""
        return [access.buffer for access in self.accesses if access.buffer]

    @property
    def buffer(self) -> Buffer | None:
        """The buffer that holds exactly this tensor, if there is one."""
        first = self.terms[0]
        buffer = first.buffer if isinstance(first, Access) else None
        if buffer is None or buffer.nbytes != self.size * self.dtype.itemsize:
            return None
        return buffer if self == Formula.dense(buffer, self.shape, self.dtype) else None

    @property
    def is_undefined(self) -> bool:
        return self == Formula.number(None, self.dtype, self.shape)

    def convert(self, dtype: DTypeLike) -> Formula:
        last = self.terms[-1]
        if self.dtype == dtype:
            return self
        if self.is_undefined:
            return Formula.number(None, dtype, self.shape)
        is_widened = self.dtype == np.float32 and getattr(last, "name", "") == "convert"
        if is_widened and self.terms[-2].dtype == dtype and dtype in _HALVES:
            return Formula(self.shape, self.terms[:-1])
        return apply_elementwise("convert", dtype, self)

    def _move(self, shape: Sequence[int], move: Callable[[Shape], tuple[int, Any]]) -> Formula:
        """Changes every access: `move(strides)` gives a shift of its offset, and new strides."""

        def move_term(term: Term) -> Term:
            if not isinstance(term, Access):
                return term
            shift, strides = move(term.strides)
            moved = _access(term.dtype, term.buffer, term.offset + int(shift), strides, shape)
            return moved if term.index is None else dataclasses.replace(moved, index=term.index)

        return Formula(tuple(map(int, shape)), tuple(map(move_term, self.terms)))

    def arrange(self, axes: Sequence[int | None], shape: Sequence[int] | None = None) -> Formula:
        """Puts these axes in this order. New axes (None) and unit axes broadcast to `shape`."""
        if shape is None:
            shape = [1 if axis is None else self.shape[axis] for axis in axes]
        return self._move(shape, lambda old: (0, [0 if a is None else old[a] for a in axes]))

    def broadcast(self, shape: Shape) -> Formula:
        """Broadcasts a scalar, or a formula of the same rank, to `shape`."""
        return self.arrange(range(len(shape)) if self.shape else [None] * len(shape), shape)

    def slice(
        self, start: Sequence[int], shape: Sequence[int], steps: Sequence[int] | None = None
    ) -> Formula:
        def move(old: Shape) -> tuple[int, Any]:
            shift = sum(int(at) * stride for at, stride in zip(start, old, strict=True))
            return shift, [a * int(b) for a, b in zip(old, steps or [1] * len(old), strict=True)]

        return self._move(shape, move)

    def windows(self, counts: Shape, steps: Shape, window: Shape, dilation: Shape) -> Formula:
        """Axes that count the windows, and then axes within a window."""
        factors = (*steps, *dilation)
        return self._move(
            (*counts, *window),
            lambda old: (0, [a * b for a, b in zip(old * 2, factors, strict=True)]),
        )

    def look_up(self, offsets: Formula) -> Formula:
        """This view of a buffer, with each element taken from `offsets` elements further on."""
        (access,), terms = self.terms, offsets.broadcast(self.shape).terms
        assert isinstance(access, Access)
        return Formula(self.shape, (*terms, dataclasses.replace(access, index=len(terms) - 1)))

    def without_reading(self, contents: Mapping[Buffer, Formula]) -> Formula:
        """Computes again what it would read, at its own position, from these buffers."""
        known = {Formula.dense(b, x.shape, x.dtype).terms[0]: x for b, x in contents.items()}
        places: dict[Term, int] = {}
        value = _add_terms(places, self, known)
        return Formula(self.shape, tuple(places)[: value + 1])

    def reshape(self, shape: Shape) -> Formula | None:
        """The formula with another shape, or None if strides cannot express that."""
        found = {a.strides: _restride(self.shape, a.strides, shape) for a in self.accesses}
        return None if None in found.values() else self._move(shape, lambda old: (0, found[old]))


def _access(
    dtype: np.dtype, buffer: Buffer | None, offset: int, strides: Any, shape: Sequence[int]
) -> Access:
    settled = (0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    return Access(dtype, buffer, offset, tuple(settled))


def apply_elementwise(name: str, dtype: DTypeLike, *operands: Formula) -> Formula:
    """An operation on scalars, and on formulas of one rank whose unit axes are broadcast."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    places: dict[Term, int] = {}
    whole = (x if x.shape == shape else x.broadcast(shape) for x in operands)
    roots = tuple(_add_terms(places, operand, {}) for operand in whole)
    return Formula(shape, (*places, Operation(np.dtype(dtype), name, roots)))


def _add_terms(places: dict[Term, int], formula: Formula, known: Mapping[Term, Formula]) -> int:
    """Numbers the formula's terms, with `known` formulas for some. Returns its value's number."""
    own: list[int] = []
    for term in formula.terms:
        if isinstance(term, Operation):
            term = Operation(term.dtype, term.name, tuple(own[i] for i in term.operands))
        elif isinstance(term, Access) and term.index is not None:
            term = dataclasses.replace(term, index=own[term.index])
        elif known and term in known:
            own.append(_add_terms(places, known[term], {}))
            continue
        own.append(places.setdefault(term, len(places)))
    return own[-1]


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """The fewest axes that walk the same way: the length of each, and each walker's stride."""
    axes: list[tuple[int, Shape]] = []
    for axis, length in enumerate(shape):
        steps = tuple(each[axis] for each in strides)
        if length > 1 and axes and axes[-1][1] == tuple(step * length for step in steps):
            axes[-1] = axes[-1][0] * length, steps
        elif length > 1:
            axes.append((length, steps))
    return axes


def _restride(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    runs, found = merge_axes(old, [strides]), []
    left, stride = 1, 0
    for length in reversed(new):
        if left == 1 and length > 1:
            left, (stride,) = runs.pop()
        if left % length:
            return None
        found.append(stride)
        left, stride = left // length, stride * length
    return tuple(found[::-1])
