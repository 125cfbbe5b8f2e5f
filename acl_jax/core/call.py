"""What a back end is told about one operator: shapes and strides of one shard, and the options."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from acl_jax.tensor.cutout import Cutout


class Shaped(Protocol):
    """An array, or a description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayType:
    """A shape and a dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class Operand(ArrayType):
    """An input or a result. Strides and the offset count elements of the underlying buffer."""

    strides: tuple[int, ...]
    offset: int = 0
    # The buffer, which for a view is its parent. None for a result that is not written in place.
    array: jax.Array | np.ndarray | None = None
    value: np.ndarray | None = None  # the contents, if they were known while tracing

    @classmethod
    def of(cls, array: jax.Array | np.ndarray, cutout: Cutout | None = None) -> Operand:
        shape, strides = tuple(array.shape), dense_strides(tuple(array.shape))
        if cutout is None:
            return cls(shape, array.dtype, strides, 0, array)
        offset = sum(i * stride for i, stride in zip(cutout.coords(shape), strides, strict=True))
        return cls(cutout.shape(shape), array.dtype, strides, offset, array)

    @classmethod
    def fresh(cls, shape: tuple[int, ...], dtype: DTypeLike) -> Operand:
        return cls(tuple(shape), np.dtype(dtype), dense_strides(tuple(shape)))

    @property
    def whole(self) -> Operand | jax.Array | np.ndarray:
        """The underlying array, or the operand itself if it is a result that has none yet."""
        return self if self.array is None else self.array

    @property
    def is_whole(self) -> bool:
        """Whether it covers all of its buffer."""
        return self.shape == self.whole.shape


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One unmapped use of an operator. An optional operand that was left out is None."""

    name: str
    # `Any` stands for None, so that a planner need not check the operands that are required.
    operands: tuple[Operand | Any, ...]
    results: tuple[Operand, ...]
    options: Mapping[str, Any]
    device: str
    # Keeps an object alive until the executable is compiled. None if the plan must stand alone.
    keep: Callable[[Any], None] | None = None
    precision: str | None = None  # the lowest that products may use
    # A kernel may spare the casts around a call that was widened. These are each float32 array with
    # the bfloat16 one that it was cast from, and whether the first result is cast back.
    widened: Sequence[tuple[Any, Any]] = ()
    is_rounded: bool = False

    @property
    def result(self) -> Operand:
        return self.results[0]


def buffer_types(results: Sequence[Operand]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(result.whole.shape, result.whole.dtype) for result in results]
