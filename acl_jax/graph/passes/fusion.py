"""Absorbs what follows a convolution: per-channel arithmetic, a residual, then an activation.

Only a value that has one user is absorbed. That alone keeps out training batch norm, group norm,
layer norm and squeeze-and-excite, which also read the convolution's result for their statistics.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.graph.builder import Builder, collapse, number
from acl_jax.graph.layers import Convolution
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.activations import Users, familiar_name, match_activation
from acl_jax.ir.folding import evaluate
from acl_jax.ops.activation import Activation

_ARITHMETIC = {"add": lax.add, "add_any": lax.add, "sub": lax.sub, "mul": lax.mul, "div": lax.div}
_WIDEST_SCALE = 1e12


@dataclasses.dataclass
class _Group:
    """A convolution and the nodes that it absorbs."""

    nodes: list[Node]
    steps: list[tuple[str, Value]] = dataclasses.field(default_factory=list)  # per channel
    residual: Value | None = None
    activation: tuple[Activation, Graph] | None = None
    note: str = ""

    @property
    def result(self) -> Value:
        return self.nodes[-1].output


def fuse(graph: Graph) -> Graph:
    users, groups = graph.users(), dict[Node, _Group]()
    for node in graph.nodes:
        if isinstance(node.op, Convolution):
            group = _Group([node])
            while _absorb_next(group, users, groups):
                pass
            if found := match_activation(group.result, users):
                group.activation, group.note = found, ""
                group.nodes += found[1].nodes
            groups |= dict.fromkeys(group.nodes, group)

    return collapse(graph, groups, _emit_layer)


def _absorb_next(group: _Group, users: Users, taken: dict[Node, _Group]) -> bool:
    x, (node, *others) = group.result, users[group.result] or [None]
    if others and len(group.nodes) == 1:
        group.note = "its result has several users"
    if others or node is None or node in taken:
        return False
    if len(node.outputs) != 1 or (node.output.shape, node.output.sharded) != (x.shape, x.sharded):
        return False
    if node.kind == "convert_element_type":  # skipping it only adds precision
        absorbed = node.output.dtype in (
            np.float32,
            group.nodes[0].op_as(Convolution).declared_dtype,
        )
    else:
        absorbed = node.kind in _ARITHMETIC and _absorb_arithmetic(group, node)
    if absorbed:
        group.nodes.append(node)
    return absorbed


def _absorb_arithmetic(group: _Group, node: Node) -> bool:
    x = group.result
    is_first = node.operands[0] is x
    other, kind = node.operands[is_first], node.kind
    if node.output.dtype != x.dtype or (kind == "div" and not is_first):
        return False
    if not is_per_channel(other):
        is_residual = kind in ("add", "add_any") and other.shape == x.shape
        if not is_residual or group.residual or other.sharded != x.sharded:
            return False
        group.residual = other
    elif kind == "sub" and not is_first:
        minus_one = number(-1, np.float32)
        if not _can_scale(group, "mul", minus_one):
            return False
        group.steps += [("mul", minus_one), ("add", other)]
    elif kind in ("mul", "div") and not _can_scale(group, kind, other):
        return False
    else:
        group.steps.append((kind, other))
    return True


def is_per_channel(operand: Value) -> bool:
    """Whether an operand that broadcasts against a channels-last image varies only by channel."""
    return math.prod(operand.shape[:-1]) == 1 and not operand.sharded


def _can_scale(group: _Group, kind: str, factor: Value) -> bool:
    w = group.nodes[0].operands[1]
    if group.residual:
        return False
    if w.known and not factor.known:
        group.note = "the scale after it is not closed over"
        return False
    if not w.known and w.size > group.result.size:
        group.note = "scaling its result is cheaper than scaling weights on every call"
        return False
    if factor.known is None:
        return True
    values = evaluate(factor.known).astype(np.float32)
    with np.errstate(all="ignore"):
        largest = np.abs(values if kind == "mul" else 1 / values).max()
    # Otherwise the weights might underflow, or turn a zero pixel into NaN by overflowing.
    return bool(largest == 0 or 1 / _WIDEST_SCALE < largest < _WIDEST_SCALE)


def _emit_layer(builder: Builder, group: _Group) -> Value:
    convolution, (x, w) = group.nodes[0].op_as(Convolution), group.nodes[0].operands
    scale, bias = scale_and_bias(builder, group.steps)
    if scale:
        w = builder.arithmetic(lax.mul, w, builder.arrange(scale, (None, None, None, 0)))
    bias = bias and builder.broadcast(bias, w.shape[-1:])
    residual = group.residual and builder.convert(group.residual, jnp.float32)

    activation, written = group.activation or (None, None)
    parts = {"scale": scale, "bias": bias, "residual": residual}
    absorbed = [name for name, part in parts.items() if part]
    absorbed += [familiar_name(activation)] if activation else []
    layer = dataclasses.replace(
        convolution,
        absorbed=(*convolution.absorbed, *absorbed),
        activation=activation,
        written_activation=written,
    )
    operands = x, w, bias, residual, *(written.inputs[1:] if written else ())
    result = builder.add(layer, operands, group.nodes[0].output.shape, note=group.note)
    return builder.convert(result, group.result.dtype)


def scale_and_bias(
    builder: Builder, steps: list[tuple[str, Value]]
) -> tuple[Value | None, Value | None]:
    """The vectors for which the steps are `x * scale + bias`."""
    scale = bias = None
    for kind, operand in steps:
        vector = builder.convert(builder.reshape(operand, (operand.size,)), jnp.float32)
        apply = functools.partial(builder.arithmetic, _ARITHMETIC[kind])
        if kind in ("mul", "div"):
            scale = apply(scale or number(1, np.float32), vector)
            bias = bias and apply(bias, vector)
        else:
            bias = apply(bias or number(0, np.float32), vector)
    return scale, bias
