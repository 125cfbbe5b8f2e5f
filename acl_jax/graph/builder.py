"""Builds the graph that a pass returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from jax import lax
from jax.typing import DTypeLike

from acl_jax.graph.axes import Axes
from acl_jax.graph.constants import recipe_of_result
from acl_jax.graph.nodes import Equation, Graph, Node, Op, Origin, Shape, Value
from acl_jax.ir.folding import Recipe


class _HasNodes(Protocol):
    nodes: list[Node]


_Group = TypeVar("_Group", bound=_HasNodes)


class Builder:
    """Collects nodes. New ones take `origin`, and read the replacement of a replaced value."""

    origin: Origin

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._replacements: dict[Value, Value] = {}
        self._arranged: dict[tuple[Value, Axes], Value] = {}

    def visit(self, graph: Graph) -> Iterator[Node]:
        for node in graph.nodes:
            self.origin = node.origin
            yield node

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(inputs), tuple(self.nodes), tuple(map(self._current, outputs))).prune()

    def replace(self, old: Value, new: Value) -> None:
        self._replacements[old] = self._current(new)

    def _current(self, value: Value) -> Value:
        return self._replacements.get(value, value)

    def keep(self, node: Node) -> None:
        self.nodes.append(node.replace(inputs=tuple(x and self._current(x) for x in node.inputs)))

    def add(
        self,
        op: Op,
        inputs: Sequence[Value | None],
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        sharded: Sequence[int] | None = None,
        note: str = "",
    ) -> Value:
        """Adds a node and returns its result, whose dtype and sharding default to input 0's."""
        first = inputs[0]
        assert first is not None
        shape, dtype = tuple(shape), first.dtype if dtype is None else np.dtype(dtype)
        sharded = first.sharded if sharded is None else tuple(sharded)
        result = Value(shape, dtype, sharded, recipe_of_result(op, inputs, shape, dtype))
        self.keep(Node(op, tuple(inputs), (result,), self.origin, note=note))
        return result

    def arithmetic(self, function: Callable[..., Any], *operands: Value) -> Value:
        """An elementwise `lax` function of scalars and values of one rank."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        sharded = sorted({axis for operand in operands for axis in operand.sharded})
        return self.add(Equation(function, {}), operands, shape, sharded=sharded)

    def convert(self, x: Value, dtype: DTypeLike) -> Value:
        if x.dtype == dtype:
            return x
        op = Equation(lax.convert_element_type, {"new_dtype": np.dtype(dtype)})
        return self.add(op, [x], x.shape, dtype)

    def reshape(self, x: Value, shape: Shape, sharded: Sequence[int] = ()) -> Value:
        if x.shape == shape:
            return x
        return self.add(Equation(lax.reshape, {"new_sizes": shape}), [x], shape, sharded=sharded)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        """Broadcasts a scalar, or a value of the same rank, to `shape`."""
        if x.shape == shape:
            return x
        params = {"shape": shape, "broadcast_dimensions": tuple(range(x.ndim))}
        return self.add(Equation(lax.broadcast_in_dim, params), [x], shape)

    def arrange(self, x: Value, axes: Axes) -> Value:
        """`x` with these axes in this order. None is a new unit axis; unit axes may be left out."""
        if (x, axes) not in self._arranged:
            result, named = x, [axis for axis in axes if axis is not None]
            order = [axis for axis in named if x.shape[axis] != 1]
            if order != sorted(order):
                permutation = (*(axis for axis in range(x.ndim) if axis not in named), *named)
                op = Equation(lax.transpose, {"permutation": permutation})
                shape, sharded = arranged_type(x, permutation)
                result = self.add(op, [x], shape, sharded=sharded)
            self._arranged[x, axes] = self.reshape(result, *arranged_type(x, axes))
        return self._arranged[x, axes]


def collapse(
    graph: Graph, groups: Mapping[Node, _Group], layer: Callable[[Builder, _Group], Value]
) -> Graph:
    """The graph with a `layer` in place of each group's `nodes`."""
    builder = Builder()
    for node in builder.visit(graph):
        if node not in groups:
            builder.keep(node)
        elif node is groups[node].nodes[-1]:  # here every operand has been computed
            builder.origin = groups[node].nodes[0].origin
            builder.replace(node.output, layer(builder, groups[node]))
    return builder.finish(graph.inputs, graph.outputs)


def arranged_type(x: Value, axes: Axes) -> tuple[Shape, tuple[int, ...]]:
    """The shape and the sharded axes of `x` when it is arranged by `axes`."""
    shape = tuple(1 if axis is None else x.shape[axis] for axis in axes)
    return shape, tuple(i for i, axis in enumerate(axes) if axis in x.sharded)


def inverse(axes: Axes, rank: int) -> Axes:
    """The axes that undo arranging a value of `rank` by `axes`."""
    return tuple(axes.index(axis) if axis in axes else None for axis in range(rank))


def number(value: float, dtype: DTypeLike) -> Value:
    array = np.asarray(value, dtype)
    return Value((), array.dtype, known=Recipe((), array.dtype, array), held=array)
