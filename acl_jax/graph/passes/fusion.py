"""Absorbs what follows a convolution: per-channel arithmetic, a residual, then an activation.

Only a value that has one user is absorbed. That alone keeps out training batch norm, group norm,
layer norm and squeeze-and-excite, which also read the convolution's result for their statistics.
"""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.choice import FACTORS_ONLY
from acl_jax.graph.builder import Builder, collapse, number
from acl_jax.graph.constants import evaluate_constant, known_scalar
from acl_jax.graph.layers import Convolution
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.activations import Spelling, match_activation
from acl_jax.graph.passes.affine import (
    SCALINGS,
    SUMS,
    Step,
    match_step,
    scale_and_bias,
    total_scale,
)
from acl_jax.ops.activation import familiar_name
from acl_jax.ops.conv.designed import has_whole_filter

# Weights between this and its reciprocal leave eight digits of room at both ends of float32.
_LARGEST_WEIGHT = 1e30
_WIDEST_BLIND_SCALE = 2.0**32  # for weights that are not known


@dataclasses.dataclass
class _Group:
    """A convolution and the nodes that it absorbs."""

    nodes: list[Node]
    steps: list[Step] = dataclasses.field(default_factory=list)  # per channel
    residual: Value | None = None
    activation: Spelling | None = None
    note: str = ""

    @property
    def result(self) -> Value:
        return self.nodes[-1].output


def fuse(graph: Graph, widely: bool = False) -> Graph:
    """`widely` also takes what a calibration does not expect to find in a layer."""
    matcher, groups = Matcher(graph), dict[Node, _Group]()
    for node in graph.nodes:
        if isinstance(node.op, Convolution):
            group = _follow(node, matcher, groups, widely)
            groups |= dict.fromkeys(group.nodes, group)

    return collapse(graph, groups, _emit_layer)


def _follow(convolution: Node, matcher: Matcher, taken: dict[Node, _Group], widely: bool) -> _Group:
    group = _Group([convolution])
    if len(matcher.users[group.result]) > 1:
        group.note = "its result has several users"
    while (node := matcher.only_user(group.result)) and node not in taken:
        is_free = widely and _changes_nothing(group, node, matcher, taken)
        if not (is_free or _is_harmless_conversion(group, node) or _absorb_step(group, matcher)):
            break
        group.nodes.append(node)
    if _ends_in_scale(group) and not _hides_sign_of_zero(group.result, matcher):
        _release_sign_changes(group)
    if found := match_activation(group.result, matcher):
        group.activation, group.note = found, ""
        group.nodes += found.written.nodes
    return group


def _ends_in_scale(group: _Group) -> bool:
    return not group.residual and bool(group.steps) and group.steps[-1].kind in SCALINGS


def _hides_sign_of_zero(x: Value, matcher: Matcher) -> bool:
    """Whether `x` goes only into sums, or into an activation that is the same at both zeros."""
    return all(user and user.kind in (*SUMS, "logistic") for user in matcher.users[x]) or (
        (found := match_activation(x, matcher)) is not None and found.activation.bounds is not None
    )


def _changes_nothing(
    group: _Group, node: Node, matcher: Matcher, taken: dict[Node, _Group]
) -> bool:
    """Whether it scales by one, or only regroups the pixels on their way to a residual."""
    x = group.result
    if node.kind in SCALINGS:
        is_same = node.operands[0] is x and node.output.shape == x.shape
        return is_same and known_scalar(node.operands[1]) == 1
    while node.kind == "reshape" and node.params.get("dimensions") is None and not group.residual:
        if node.output.shape[-1:] != x.shape[-1:] or node.output.sharded or x.sharded:
            return False
        step, following = match_step(node.output, matcher), matcher.only_user(node.output)
        if step or following is None:
            return step is not None and step.kind == "residual" and step.node not in taken
        node = following
    return False


def _is_harmless_conversion(group: _Group, node: Node) -> bool:
    """Whether skipping the node only adds precision, in a layer that is computed in float32."""
    declared = group.nodes[0].op_as(Convolution).declared_dtype
    return (
        node.kind == "convert_element_type"
        and node.output.dtype in (np.float32, declared)
        and node.output.sharded == group.result.sharded
    )


def _absorb_step(group: _Group, matcher: Matcher) -> bool:
    step = match_step(group.result, matcher)
    if step is None or (group.residual and step.kind not in SUMS):
        return False
    if step.kind == "residual":
        group.residual = step.operand
        return True
    steps = [step]
    if step.kind == "subtract_from":
        steps = [Step("mul", number(-1, np.float32), step.node), step._replace(kind="add")]
    if steps[0].kind in SCALINGS and (reason := _why_not_scale(group, steps[0])):
        group.note = reason
        return False
    group.steps += steps
    return True


def _why_not_scale(group: _Group, step: Step) -> str:
    """Why the weights cannot take this scale as well as the earlier ones."""
    w = group.nodes[0].operands[1]
    if not step.operand.known:  # it might be infinite, which would make the sums NaN
        return "the scale after it is not closed over"
    if not w.known and w.size > group.result.size:
        return "scaling its result is cheaper than scaling weights on every call"
    scale = np.abs(total_scale([*group.steps, step]))
    is_exact = bool(np.all(np.frexp(scale)[0] == 0.5))  # a power of two
    if not w.known:
        is_safe = is_exact and _lies_within(scale, _WIDEST_BLIND_SCALE)
        return "" if is_safe else "the weights before the scale are not closed over"
    weights = evaluate_constant(w).reshape(-1, w.shape[-1])
    if not is_exact and has_whole_filter(weights):
        return "scaling its whole-number weights would round them"
    largest = np.maximum(weights.max(0), -weights.min(0)).astype(np.float64)
    with np.errstate(all="ignore"):
        is_safe = _lies_within(scale, _LARGEST_WEIGHT) and _lies_within(
            largest * scale, _LARGEST_WEIGHT
        )
    return "" if is_safe else "the scale after it would overflow or underflow its weights"


def _lies_within(sizes: np.ndarray, limit: float) -> bool:
    return bool(np.all((sizes == 0) | ((sizes > 1 / limit) & (sizes < limit))))


def _release_sign_changes(group: _Group) -> None:
    """Gives back a last scale that is not positive: it makes minus zero, which no sum does."""
    while _ends_in_scale(group):
        last_shift = max((i for i, s in enumerate(group.steps) if s.kind in SUMS), default=-1)
        if np.all(total_scale(group.steps[last_shift + 1 :]) > 0):
            return
        del group.nodes[group.nodes.index(group.steps.pop().node) :]
        group.note = "the scale after it changes the sign of a zero"


def _emit_layer(builder: Builder, group: _Group) -> Value:
    convolution, (x, w) = group.nodes[0].op_as(Convolution), group.nodes[0].operands
    scale, bias = scale_and_bias(builder, group.steps)
    if scale:
        w = builder.arithmetic(lax.mul, w, builder.arrange(scale, (*[None] * (w.ndim - 1), 0)))
    bias = bias and builder.broadcast(bias, w.shape[-1:])
    shape = group.nodes[0].output.shape
    residual = group.residual and builder.convert(
        builder.reshape(group.residual, shape), jnp.float32
    )

    activation, written = group.activation or (None, None)
    parts = {"scale": scale, "bias": bias, "residual": residual}
    absorbed = [name for name, part in parts.items() if part]
    absorbed += [familiar_name(activation)] if activation else []
    is_narrow = (
        convolution.precision == FACTORS_ONLY
        and group.residual is not None
        and group.residual.dtype == jnp.bfloat16
    )
    layer = dataclasses.replace(
        convolution,
        precision="bfloat16" if is_narrow else convolution.precision,
        absorbed=(*convolution.absorbed, *absorbed),
        activation=activation,
        written_activation=written,
    )
    operands = x, w, bias, residual, *(written.inputs[1:] if written else ())
    result = builder.add(layer, operands, shape, note=group.note)
    return builder.convert(builder.reshape(result, group.result.shape), group.result.dtype)
