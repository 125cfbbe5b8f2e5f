"""One axis of a separable reduction, such as a resize: a banded matrix known while tracing."""

from __future__ import annotations

import functools
import hashlib

import numpy as np
from numpy.typing import ArrayLike

from acl_jax.errors import ValidationError

# 8-bit images are resized in int32: two weights of this many bits and a pixel leave room for a
# cubic's overshoot.
FRACTION_BITS = 11


class Taps:
    """The inputs that each output reads along one axis, and their weights. Hashable.

    `out[i] = sum(weights[i, k] * x[first[i] + k] for k in range(count[i]))`. Zeros at either end of
    a row are not taps, so a NaN does not spread through them.
    """

    def __init__(self, inputs: int, first: np.ndarray, count: np.ndarray, weights: np.ndarray):
        self.inputs, self.first, self.count, self.weights = inputs, first, count, weights
        content = b"".join(array.tobytes() for array in (first, count, weights))
        self._identity = (inputs, weights.shape, hashlib.sha256(content).digest())

    @classmethod
    def from_entries(
        cls, shape: tuple[int, int], output: ArrayLike, source: ArrayLike, weight: ArrayLike
    ) -> Taps:
        """The `[outputs, inputs]` matrix with these entries, which broadcast. Repeats add up."""
        output, source, weight = np.broadcast_arrays(output, source, weight)
        used = weight != 0
        output, source, weight = output[used], source[used], weight[used]
        first, end = np.full(shape[0], shape[1], np.int64), np.zeros(shape[0], np.int64)
        np.minimum.at(first, output, source)
        np.maximum.at(end, output, source + 1)
        first = np.minimum(first, end)
        weights = np.zeros((shape[0], (end - first).max(initial=1)))
        np.add.at(weights, (output, source - first[output]), weight)
        return cls(shape[1], first, end - first, weights)

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Taps:
        """The taps of `matrix @ x`, for a dense `[outputs, inputs]` matrix."""
        dense = np.asarray(matrix, np.float64)
        if dense.ndim != 2:
            raise ValidationError(
                f"a matrix of taps must be [outputs, inputs], got shape {dense.shape}"
            )
        used = np.nonzero(dense)
        return cls.from_entries(dense.shape, used[0], used[1], dense[used])

    @classmethod
    def from_ranges(
        cls, inputs: int, begin: np.ndarray, end: np.ndarray, weight: ArrayLike = 1.0
    ) -> Taps:
        """Output `i` is `weight[i]` times the sum of the inputs in `[begin[i], end[i])`."""
        first = np.clip(begin, 0, inputs).astype(np.int64)
        count = np.clip(end, first, inputs) - first
        inside = np.arange(count.max(initial=1)) < count[:, None]
        weights = inside * np.asarray(weight, np.float64).reshape(-1, 1)
        return cls(inputs, np.where(count > 0, first, 0), count, weights)

    @classmethod
    def from_indices(cls, inputs: int, indices: np.ndarray) -> Taps:
        """Output `i` is a copy of input `indices[i]`."""
        return cls.from_ranges(inputs, indices, indices + 1)

    @classmethod
    def identity(cls, length: int) -> Taps:
        return cls.from_indices(length, np.arange(length))

    @property
    def outputs(self) -> int:
        return len(self.first)

    @property
    def width(self) -> int:
        """The most taps that one output has."""
        return int(self.weights.shape[1])

    @property
    def only_picks(self) -> bool:
        """Whether every output is a copy of one input."""
        return self.width == 1 and bool(np.all(self.weights == 1))

    @functools.cached_property
    def transposed(self) -> Taps:
        """The taps of the transposed matrix, which give the gradient."""
        sources = self.first[:, None] + np.arange(self.width)
        outputs = np.arange(self.outputs)[:, None]
        return Taps.from_entries((self.inputs, self.outputs), sources, outputs, self.weights)

    def fixed_point(self) -> np.ndarray:
        """The weights in units of `2**-FRACTION_BITS`. Rounding running sums keeps each total."""
        totals = np.rint(np.cumsum(self.weights, axis=1) * 2**FRACTION_BITS)
        return np.diff(totals, axis=1, prepend=0).astype(np.int32)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Taps) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Taps({self.inputs} to {self.outputs}, {self.width} wide)"
