"""Keeps activations channels-last between layers, whatever order the model is written in.

Transposes, unit axes and broadcasts are not run but remembered, as an *arrangement* of a stored
value. What a layer produced stays as it is stored: elementwise operations, reductions, pools and
the like are rewritten to work on it there. An arrangement is carried out only for an operation
that has no such rule. Whatever does not come from a layer is left alone.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from acl_jax.core.choice import Choice
from acl_jax.graph.axes import Axes, compose, rearrangement
from acl_jax.graph.builder import Builder, arranged_type, inverse
from acl_jax.graph.layers import (
    Attention,
    Convolution,
    Layer,
    Matmul,
    Resample,
    Standardization,
    active_axes,
)
from acl_jax.graph.nodes import Equation, Graph, Node, Op, Shape, Value
from acl_jax.ir.primitives import (
    BROADCASTING,
    CUSTOM_DERIVATIVES,
    ELEMENTWISE,
    REDUCTIONS,
)

_WINDOW = {"window_dimensions": 1, "window_strides": 1, "padding": (0, 0)}
_DILATED_WINDOW = {**_WINDOW, "base_dilation": 1, "window_dilation": 1}

# The parameters that have one entry for each axis, and the entry for a new unit axis.
_PER_AXIS: dict[str, dict[str, Any]] = {
    "slice": {"start_indices": 0, "limit_indices": 1, "strides": 1},
    "pad": {"padding_config": (0, 0, 0)},
    "select_and_scatter_add": _WINDOW,
    **{f"reduce_window{end}": _DILATED_WINDOW for end in ("", "_max", "_min", "_sum")},
}
# The parameter that names an axis, or several.
_NAMES_AXES = {
    "concatenate": "dimension",
    "split": "axis",
    "rev": "dimensions",
    **dict.fromkeys(REDUCTIONS, "axes"),
}


@dataclasses.dataclass(frozen=True)
class _Arrangement:
    """A value as `stored`, arranged by `axes` and then broadcast."""

    stored: Value
    axes: Axes
    from_layer: bool = False


def keep_one_layout(graph: Graph) -> Graph:
    rewriter = _Rewriter()
    for node in rewriter.builder.visit(graph):
        rewriter.rewrite(node)
    return rewriter.builder.finish(graph.inputs, [rewriter.materialize(v) for v in graph.outputs])


class _Rewriter:
    """Rewrites node by node. A *frame* is the order of axes in which an operation runs."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.arrangements: dict[Value, _Arrangement] = {}

    def arrangement(self, value: Value) -> _Arrangement:
        return self.arrangements.get(value) or _Arrangement(value, tuple(range(value.ndim)))

    def materialize(self, value: Value) -> Value:
        """The value in its own order of axes."""
        if not self.arrangement(value).from_layer:
            return value
        return self.place(value, tuple(range(value.ndim)))

    def place(self, value: Value, frame: Axes, *, broadcast: bool = True) -> Value:
        arrangement = self.arrangement(value)
        arranged = self.builder.arrange(arrangement.stored, compose(frame, arrangement.axes))
        shape = arranged_type(value, frame)[0]
        return self.builder.broadcast(arranged, shape) if broadcast else arranged

    def frame(self, candidates: Sequence[Value], needed: Sequence[int] = ()) -> Axes | None:
        """The stored axis order of the first candidate that comes, unbroadcast, from a layer."""
        for value in candidates:
            arrangement = self.arrangement(value)
            if (
                not arrangement.from_layer
                or arrangement.stored.size != value.size
                or value.size == 0
            ):
                continue
            frame = list(inverse(arrangement.axes, arrangement.stored.ndim))
            for axis in [axis for axis, stored in enumerate(arrangement.axes) if stored is None]:
                if None in frame:
                    frame[frame.index(None)] = axis
                elif axis in needed:
                    frame.insert(frame.index(axis - 1) + 1 if axis - 1 in frame else 0, axis)
            return tuple(frame)
        return None

    def rewrite(self, node: Node) -> None:
        if (axes := rearrangement(node)) is not None:
            arrangement = self.arrangement(node.operands[0])
            self.arrangements[node.output] = dataclasses.replace(
                arrangement, axes=compose(axes, arrangement.axes)
            )
            if not arrangement.from_layer:
                self.builder.keep(node)
        elif not self._move(node):
            self.builder.keep(
                node.replace(inputs=tuple(x and self.materialize(x) for x in node.inputs))
            )
            if isinstance(node.op, (Attention, Convolution, Matmul, Resample, Standardization)):
                self.arrangements[node.output] = _Arrangement(
                    node.output, tuple(range(node.output.ndim)), True
                )

    def _move(self, node: Node) -> bool:
        """Runs the node where its operand is stored, if there is a rule for that."""
        if isinstance(node.op, Convolution):
            return node.op.is_dense and self._dense(node)
        if isinstance(node.op, Layer):
            return bool(node.op.per_axis) and self._per_axis(node, vars(node.op), node.op.per_axis)
        if node.kind in CUSTOM_DERIVATIVES:
            return self._custom_derivative(node)
        if node.kind == "reshape":
            return self._reshape(node)
        if any(
            isinstance(p, jax.sharding.Sharding) for p in getattr(node.op, "params", {}).values()
        ):
            return False
        if node.kind in ELEMENTWISE:
            return self._elementwise(node)
        if node.kind in _PER_AXIS:
            return self._per_axis(node, node.params, _PER_AXIS[node.kind])
        return node.kind in _NAMES_AXES and self._named_axes(node)

    def _add(self, node: Node, op: Op, frame: Axes, kept: Axes | None = None) -> bool:
        """Adds `op` on operands in `frame`. The results are in `kept`, if they have other axes."""
        kept = frame if kept is None else kept
        whole = node.kind not in BROADCASTING
        inputs = [
            self.place(v, frame, broadcast=whole) if v.ndim else self.materialize(v)
            for v in node.operands
        ]
        types = [arranged_type(value, kept) for value in node.outputs]
        results = [
            Value(s, v.dtype, split) for (s, split), v in zip(types, node.outputs, strict=True)
        ]
        self.builder.keep(node.replace(op=op, inputs=tuple(inputs), outputs=tuple(results)))
        for value, stored in zip(node.outputs, results, strict=True):
            self.arrangements[value] = _Arrangement(stored, inverse(kept, value.ndim), True)
        return True

    def _elementwise(self, node: Node) -> bool:
        frame = self.frame([v for v in node.operands if v.ndim and v.shape == node.output.shape])
        return frame is not None and self._add(node, node.op, frame)

    def _custom_derivative(self, node: Node) -> bool:
        shape = node.output.shape if len(node.outputs) == 1 else ()
        inside = {inner.kind for inner in node.op.bodies[0].walk()}
        if not shape or not inside <= {*ELEMENTWISE, *CUSTOM_DERIVATIVES, "broadcast_in_dim"}:
            return False
        frame = self.frame([value for value in node.operands if value.ndim])
        if frame is None or any(value.shape not in (shape, ()) for value in node.operands):
            return False
        return self._add(node, Reframed(node.op, shape, frame), frame)

    def _per_axis(self, node: Node, fields: Mapping[str, Any], neutral: dict[str, Any]) -> bool:
        images = [value for value in node.operands if value.ndim]
        needed = active_axes(fields, neutral)
        frame = self.frame(images[::-1], needed)
        if frame is None or len(node.outputs) != 1:
            return False
        is_window = "window_dimensions" in neutral
        if is_window and [axis for axis in frame if axis in needed] != needed:
            return False  # among equal maxima, the first in the user's order gets the gradient
        changes = {
            name: tuple(entry if axis is None else fields[name][axis] for axis in frame)
            for name, entry in neutral.items()
            if fields[name] is not None
        }
        if isinstance(node.op, Layer):
            return self._add(node, dataclasses.replace(node.op, **changes), frame)  # type: ignore[type-var]
        return self._add(node, node.op_as(Equation).with_params(**changes), frame)

    def _named_axes(self, node: Node) -> bool:
        name = _NAMES_AXES[node.kind]
        given = node.params[name]
        named = list(given) if isinstance(given, Sequence) else [given]
        frame = self.frame([value for value in node.operands if value.ndim], named)
        if frame is None:
            return False
        moved = tuple(sorted(frame.index(axis) for axis in named))
        op = node.op_as(Equation).with_params(
            **{name: moved if isinstance(given, Sequence) else moved[0]}
        )
        if node.kind not in REDUCTIONS:
            return self._add(node, op, frame)
        left = [axis for axis in range(node.operands[0].ndim) if axis not in named]
        kept = tuple(a if a is None else left.index(a) for a in frame if a not in named)
        return self._add(node, op, frame, kept)

    def _dense(self, node: Node) -> bool:
        """Runs a dense layer on its rows in their stored order, which does not matter to it."""
        x, w, *_ = node.operands
        frame = self.frame([x])
        if frame is None or len(frame) < 3 or frame[-1] != x.ndim - 1 or x.sharded:
            return False
        operands = self.place(x, frame), self.materialize(w), None, None
        stored = self.builder.add(node.op, operands, arranged_type(node.output, frame)[0])
        self.arrangements[node.output] = _Arrangement(stored, inverse(frame, x.ndim), True)
        return True

    def _reshape(self, node: Node) -> bool:
        """Reshapes the stored value, if any axes that are merged are stored side by side."""
        x, result = node.operands[0], node.output
        frame = self.frame([x])
        if frame is None or node.params.get("dimensions") or x.sharded or result.sharded:
            return False
        order = [axis for axis in frame if axis is not None and x.shape[axis] != 1]
        becomes: dict[int | None, list[int]] = {}
        for before, after in _factor_groups(x.shape, result.shape):
            if order[order.index(before[0]) :][: len(before)] != before:
                return False
            becomes |= {axis: after if axis == before[0] else [] for axis in before}
        kept = tuple(new for axis in frame for new in becomes.get(axis, [None]))
        stored = self.builder.reshape(self.place(x, frame), arranged_type(result, kept)[0])
        self.arrangements[result] = _Arrangement(stored, inverse(kept, result.ndim), True)
        return True


def _factor_groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape turns into each other, without unit axes."""
    old, new = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (before, after))
    groups = []
    while old:
        left, right = [old.pop(0)], [new.pop(0)]
        while gap := math.prod(before[a] for a in left) - math.prod(after[a] for a in right):
            (left if gap < 0 else right).append((old if gap < 0 else new).pop(0))
        groups.append((left, right))
    return groups


@dataclasses.dataclass(frozen=True, eq=False)
class Reframed(Op):
    """An elementwise function with a custom derivative, on operands that are in `frame`.

    The derivative is written for the user's `shape` and need not be elementwise, so the function
    runs between two transposes, which XLA cancels.
    """

    function: Op
    shape: Shape
    frame: Axes

    @property
    def kind(self) -> str:
        return self.function.kind

    @property
    def has_effects(self) -> bool:
        return self.function.has_effects

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.function.bodies

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        back = inverse(self.frame, len(self.shape))
        operands = [_arrange(x, back) if jax.numpy.ndim(x) else x for x in inputs]
        return [_arrange(self.function.run(operands, backend)[0], self.frame)]


def _arrange(array: jax.Array, axes: Axes) -> jax.Array:
    named = [axis for axis in axes if axis is not None]
    dropped = [axis for axis in range(array.ndim) if axis not in named]
    moved = jax.lax.squeeze(jax.lax.transpose(array, dropped + named), range(len(dropped)))
    return jax.lax.expand_dims(moved, [i for i, axis in enumerate(axes) if axis is None])
