"""Keeps Winograd's algorithm from the convolutions whose exact results matter.

Its errors are tiny beside a tile's largest value, but they can change the sign of a small one, or
make a whole number fractional. A comparison, root, logarithm, divisor or rounding *magnifies* that.
An activation, a reduction or another layer on the way there hides it among ordinary rounding.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import jax.numpy as jnp
from jax import lax

from acl_jax import compat
from acl_jax.graph.constants import evaluate_constant
from acl_jax.graph.control import Control, slots
from acl_jax.graph.layers import Convolution, Pad
from acl_jax.graph.nodes import Equation, Graph, Node, Value
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES, IDENTITIES, NUMPY_MOVEMENT, PLACEMENTS
from acl_jax.ops.conv.designed import is_designed

_Users = Mapping[Value, Sequence[Node | None]]

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MAGNIFYING = {
    *("sqrt", "rsqrt", "cbrt", "pow", "log", "log1p", "log2", "atan2", "rem"),
    *("sign", "floor", "ceil", "round", "argmax", "argmin", "sort", "top_k"),
    "bitcast_convert_type",
}
# An error in an operand comes out of these as an error of the same kind.
_TRANSPARENT = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "square", "integer_pow", "select_n"),
    *("convert_element_type", "pad", "gather", "scatter", "scatter-add", "split", "stack"),
    *("unstack", "tile", "dynamic_slice", "dynamic_update_slice"),
    *NUMPY_MOVEMENT,
    *IDENTITIES,
    *PLACEMENTS,
}
_ACTIVATIONS = ("max", "min", "clamp", "abs", *CUSTOM_DERIVATIVES)


def needs_exact_sums(precision: object, weights: Value) -> bool:
    """Whether a convolution's own equation rules Winograd out. `weights` are HWIO."""
    if isinstance(precision, tuple) and lax.Precision.HIGHEST in precision:
        return True
    is_candidate = weights.known is not None and weights.shape[-4:-2] == (3, 3)
    return is_candidate and is_designed(evaluate_constant(weights))


def keep_exact(graph: Graph) -> Graph:
    """Marks as exact each convolution whose errors would be magnified."""
    return _mark(graph, ())[0]


def _mark(graph: Graph, outputs: Collection[int]) -> tuple[Graph, set[int]]:
    """Given the outputs whose errors are magnified: the marked graph, and such inputs."""
    users, nodes = graph.users(), list[Node]()
    magnified = {graph.outputs[i] for i in outputs}
    for node in reversed(graph.nodes):
        reached = {i for i, value in enumerate(node.outputs) if value in magnified}
        if isinstance(node.op, Control):
            node, operands = _mark_bodies(node, node.op, reached)
        else:
            operands = [*_magnified_by(node, users), *(_passed_on(node) if reached else ())]
            if reached and isinstance(node.op, Convolution) and node.op.activation is None:
                node = node.replace(op=dataclasses.replace(node.op, is_exact=True))
        magnified.update(operands)
        nodes.append(node)
    inputs = {i for i, value in enumerate(graph.inputs) if value in magnified}
    return dataclasses.replace(graph, nodes=tuple(reversed(nodes))), inputs


def _mark_bodies(node: Node, op: Control, outputs: set[int]) -> tuple[Node, list[Value]]:
    count, graphs, operands = len(node.inputs), list[Graph](), set[int]()
    for slot, body in zip(slots(op.eqn), op.graphs, strict=True):
        graph, inputs = _mark(body, () if slot.param == "cond_jaxpr" else outputs)
        graphs.append(graph)
        sources = [*slot.operands, *range(count - len(body.inputs) + len(slot.operands), count)]
        operands.update(sources[i] for i in inputs)
    fed_back = {i for i, operand in enumerate(_carried(node, op)) if operand in operands}
    if not fed_back <= outputs:
        return _mark_bodies(node, op, outputs | fed_back)
    return node.replace(op=Control(op.eqn, tuple(graphs))), [node.operands[i] for i in operands]


def _carried(node: Node, op: Control) -> range:
    """The operands of a loop that its first results replace on each step."""
    if op.kind == "scan":
        fixed, carried = compat.scan_counts(op.eqn.params)
        return range(fixed, fixed + carried)
    count = len(node.inputs)
    return range(count - len(node.outputs) if op.kind == "while" else count, count)


def _magnified_by(node: Node, users: _Users) -> Sequence[Value]:
    if not isinstance(node.op, Equation):
        return ()
    if node.kind == "div":
        return node.operands[1:]
    if node.kind in _COMPARISONS:
        is_nan_test = node.operands[0] is node.operands[1]
        return [x for x in node.operands if not (is_nan_test or _picks_slope(node, x, users))]
    magnifies = (
        node.kind in _MAGNIFYING
        or (node.kind == "integer_pow" and node.params["y"] < 0)
        or (
            node.kind == "convert_element_type"
            and not jnp.issubdtype(node.output.dtype, jnp.inexact)
        )
    )
    return node.operands if magnifies else ()


def _passed_on(node: Node) -> Sequence[Value]:
    """The operands whose errors reach the node's results."""
    if isinstance(node.op, Convolution):
        residual = node.inputs[3]
        return [residual] if residual and node.op.activation is None else []
    is_transparent = isinstance(node.op, Equation) and node.kind in _TRANSPARENT
    return node.operands if is_transparent or isinstance(node.op, Pad) else ()


def _picks_slope(comparison: Node, x: Value, users: _Users) -> bool:
    """Whether the comparison only picks a piece of an activation of `x`, or of its derivative."""
    selections, pending = list[Node](), [comparison]
    while pending:
        for user in users.get(pending.pop().output, ()):
            if user is None or user.kind not in ("and", "select_n", *NUMPY_MOVEMENT):
                return False
            (selections if user.kind == "select_n" else pending).append(user)
    return any(user and (user in selections or user.kind in _ACTIVATIONS) for user in users[x])
