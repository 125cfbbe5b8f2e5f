"""Describes transposes, squeezes and broadcasts in one way, so that passes can combine them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from acl_jax.graph.nodes import Node, Value
from acl_jax.ir.primitives import RESHAPES

Axes = tuple[int | None, ...]  # for each axis of a result: the operand's axis, or None if it is new


def rearrangement(node: Node) -> Axes | None:
    """The axes of a node that only reorders axes, adds or drops unit ones, or broadcasts."""
    if node.kind not in ("transpose", "squeeze", "broadcast_in_dim", "reshape"):
        return None
    x, result, params = node.operands[0], node.output, node.params
    axes: list[int | None] = [None] * result.ndim
    if node.kind == "transpose":
        axes = list(params["permutation"])
    elif node.kind == "squeeze":
        axes = [axis for axis in range(x.ndim) if axis not in params["dimensions"]]
    elif node.kind == "broadcast_in_dim":
        for axis, target in enumerate(params["broadcast_dimensions"]):
            axes[target] = axis if x.shape[axis] == result.shape[target] else None
    else:
        before = [a for a in params.get("dimensions") or range(x.ndim) if x.shape[a] != 1]
        after = [a for a in range(result.ndim) if result.shape[a] != 1]
        if [x.shape[a] for a in before] != [result.shape[a] for a in after]:
            return None
        for source, target in zip(before, after, strict=True):
            axes[target] = source
    reshards = {axes[axis] for axis in result.sharded} != set(x.sharded)
    return None if reshards else tuple(axes)


def compose(outer: Axes, inner: Axes) -> Axes:
    """The axes of rearranging by `inner`, then by `outer`."""
    return tuple(None if axis is None else inner[axis] for axis in outer)


def maker_before_reshapes(value: Value, producers: Mapping[Value, Node]) -> Node | None:
    node = producers.get(value)
    while node and node.kind in RESHAPES:
        node = producers.get(node.operands[0])
    return node


def readers_after_reshapes(
    value: Value, users: Mapping[Value, Sequence[Node | None]]
) -> Iterator[Node | None]:
    """None stands for being an output."""
    for node in users[value]:
        if node and node.kind in RESHAPES:
            yield from readers_after_reshapes(node.output, users)
        else:
            yield node
