"""Finds `jnp.pad`, `jax.image.resize` and `jnp.repeat` by what they compute.

None of them is one primitive. Padding and nearest resizing are slices, flips, gathers and
concatenations, so this follows which element of the source each position holds. The other resizes
multiply by a banded matrix that the function builds, so this computes the matrix.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.graph.builder import Builder
from acl_jax.graph.constants import is_generated, known_scalar
from acl_jax.graph.layers import Pad, Resample
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.patterns import Apply, Capture
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.limits import suits_kernels
from acl_jax.ir.folding import evaluate
from acl_jax.tensor.taps import Taps

_Taken = tuple[Value, int, np.ndarray]  # an array, an axis, and the indices taken along it

_PAD_MODES = ("reflect", "symmetric", "edge", "wrap")
_LONGEST_SIDE = 2**20  # every position along a side is followed
_MAX_TAPS = 12  # The widest Lanczos resize has ten. Shrinking widens it in proportion

_REPEATED = Capture()
_SPREAD = Apply("broadcast_in_dim", _REPEATED)
_REPEAT = Apply("reshape", _SPREAD, where=lambda node: not node.params.get("dimensions"))


@dataclasses.dataclass(frozen=True)
class _Selection:
    """A value that is known to equal `source[np.ix_(*indices)]`."""

    source: Value
    indices: tuple[np.ndarray, ...]

    def along(self, axis: int, indices: np.ndarray) -> _Selection:
        return _Selection(self.source, (*self.indices[:axis], indices, *self.indices[axis + 1 :]))


def find_resampling(graph: Graph) -> Graph:
    builder, matcher = Builder(), Matcher(graph)
    selections: dict[Value, _Selection] = {}

    def selection_of(value: Value) -> _Selection:
        return selections.get(value) or _whole(value)

    def layer_for(node: Node) -> Value | None:
        if node.kind == "dot_general":
            return _match_banded_product(builder, node)
        if taken := _match_repeat(node, matcher) or _match_take(node):
            x, axis, picks = taken
            if resized := _match_nearest(builder, node, x, axis, picks):
                return resized
            before = selection_of(x)
            selections[node.output] = before.along(axis, before.indices[axis][picks])
        elif node.kind in _STEPS:
            found = _STEPS[node.kind](*map(selection_of, node.operands), **node.params)
            if found is not None:
                selections[node.output] = found
                return _match_padding(builder, node, found) if node.kind == "concatenate" else None
        return None

    for node in builder.visit(graph):
        is_image = len(node.outputs) == 1 and node.output.ndim >= 2 and not node.output.known
        sides = (n for value in (*node.operands, *node.outputs) for n in value.shape)
        is_image = is_image and max(sides) <= _LONGEST_SIDE
        if is_image and suits_kernels(node.output, empty=True) and (result := layer_for(node)):
            builder.replace(node.output, result)
        else:
            builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)


def _whole(value: Value) -> _Selection:
    return _Selection(value, tuple(map(_positions, value.shape)))


@functools.lru_cache(maxsize=16)
def _positions(length: int) -> np.ndarray:
    return np.arange(length)


def _slice(x: _Selection, *, start_indices: Any, limit_indices: Any, strides: Any) -> _Selection:
    parts = map(slice, start_indices, limit_indices, strides or [1] * len(x.indices))
    return _Selection(x.source, tuple(i[part] for i, part in zip(x.indices, parts, strict=True)))


def _flip(x: _Selection, *, dimensions: Any) -> _Selection:
    for axis in dimensions:
        x = x.along(axis, x.indices[axis][::-1])
    return x


def _join(*parts: _Selection, dimension: int) -> _Selection | None:
    first = parts[0]
    for part in parts[1:]:
        aligned = part.along(dimension, first.indices[dimension]).indices
        if part.source is not first.source or not all(map(np.array_equal, aligned, first.indices)):
            return None
    return first.along(dimension, np.concatenate([part.indices[dimension] for part in parts]))


_STEPS: dict[str, Callable[..., _Selection | None]] = {
    "slice": _slice,
    "rev": _flip,
    "concatenate": _join,
}


def _match_repeat(node: Node, matcher: Matcher) -> _Taken | None:
    """`repeat`: a broadcast adds an axis, and a reshape merges it with the one before."""
    found = matcher.match(_REPEAT, node.output, shared=True) if node.kind == "reshape" else None
    if found is None:
        return None
    x, spread = found.value(_REPEATED), found.node(_SPREAD)
    wide = spread.output.shape
    new = set(range(len(wide))) - set(spread.params["broadcast_dimensions"])
    if len(new) != 1 or (axis := new.pop() - 1) < 0:
        return None
    before, length, copies, after = wide[:axis], wide[axis], wide[axis + 1], wide[axis + 2 :]
    shapes = (*before, length, *after), (*before, length * copies, *after)
    return (
        (x, axis, np.arange(length).repeat(copies))
        if (x.shape, node.output.shape) == shapes
        else None
    )


def _match_take(node: Node) -> _Taken | None:
    """`take` along one axis, with a table that the function makes."""
    if node.kind != "gather":
        return None
    (x, table), numbers = node.operands, node.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or table.ndim != 2 or table.size == 0:
        return None
    axis = numbers.start_index_map[0]
    others = tuple(a for a in range(x.ndim) if a != axis)
    if (
        (numbers.offset_dims, numbers.collapsed_slice_dims) != (others, (axis,))
        or any(node.params["slice_sizes"][a] != x.shape[a] for a in others)
        or not (table.known and is_generated(table.known))
    ):
        return None
    picks = evaluate(table.known)[:, 0].astype(np.int64)
    return (x, axis, picks) if picks.min() >= 0 and picks.max() < x.shape[axis] else None


def _match_nearest(
    builder: Builder, node: Node, x: Value, axis: int, picks: np.ndarray
) -> Value | None:
    if x.ndim < 3 or x.shape[axis] in (1, len(picks)) or np.any(np.diff(picks) < 0):
        return None
    if not all(suits_kernels(value, [axis]) for value in (x, node.output)):
        return None
    return _add_resample(builder, x, axis, Taps.from_indices(x.shape[axis], picks))


def _add_resample(builder: Builder, x: Value, axis: int, taps: Taps) -> Value:
    layer = Resample(tuple(taps if a == axis else None for a in range(x.ndim)))
    return builder.add(layer, [x], (*x.shape[:axis], taps.outputs, *x.shape[axis + 1 :]))


def _match_padding(builder: Builder, node: Node, selection: _Selection) -> Value | None:
    source = selection.source
    for mode in _PAD_MODES:
        sizes = zip(selection.indices, source.shape, strict=True)
        widths = tuple(filter(None, (_pad_widths(indices, n, mode) for indices, n in sizes)))
        layer = Pad(widths, mode)
        if len(widths) == source.ndim and layer.axes and suits_kernels(source, layer.axes):
            return builder.add(layer, [source], node.output.shape)
    return None


def _pad_widths(indices: np.ndarray, length: int, mode: str) -> tuple[int, int] | None:
    extra = len(indices) - length
    if extra < 0 or length == 0:
        return None
    # The source starts where a 0 is followed by a 1. All such places are alike, so try the first.
    starts = np.flatnonzero((indices[: extra + 1] == 0) & (np.roll(indices, -1)[: extra + 1] == 1))
    before = int(starts[0]) if starts.size else 0
    widths = before, extra - before
    padded = np.pad(_positions(length), widths, mode)  # type: ignore[call-overload]
    return widths if np.array_equal(indices, padded) else None


def _match_banded_product(builder: Builder, node: Node) -> Value | None:
    """A product with a banded matrix that the function builds, along one axis."""
    contracted, batched = node.params["dimension_numbers"]
    side = 0 if node.operands[0].known else 1
    matrix, x = node.operands[side], node.operands[1 - side]
    if batched[0] or len(contracted[0]) != 1 or matrix.ndim != 2 or not matrix.known:
        return None
    axis = contracted[1 - side][0]
    if not (suits_kernels(x, [axis]) and matrix.size and is_generated(matrix.known)):
        return None
    if not x.dtype == matrix.dtype == node.output.dtype or known_scalar(matrix) is not None:
        return None
    if isinstance(node.params["precision"], (lax.DotAlgorithm, lax.DotAlgorithmPreset)):
        return None
    weights = evaluate(matrix.known).astype(jnp.float32)
    if np.count_nonzero(weights) > _MAX_TAPS * max(weights.shape) or not np.isfinite(weights).all():
        return None
    taps = Taps.from_matrix(weights if contracted[side][0] == 1 else weights.T)
    if taps.width > _MAX_TAPS * max(1, taps.inputs / taps.outputs):
        return None
    result = _add_resample(builder, x, axis, taps)
    others = [a for a in range(x.ndim) if a != axis]
    return builder.arrange(result, (axis, *others) if side == 0 else (*others, axis))
