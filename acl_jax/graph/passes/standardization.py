"""Turns layer, RMS, group and instance norm, their gradients, and softmax into layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from jax import lax

from acl_jax.graph.builder import Builder, collapse, number
from acl_jax.graph.layers import Softmax, Standardization, StandardizationGradients
from acl_jax.graph.match import softmax
from acl_jax.graph.match.factors import Labeled, Run, arrange
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.norm import Norm, Scaled, find_norms
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.activations import Spelling, match_activation
from acl_jax.graph.passes.layout import keep_one_layout
from acl_jax.graph.passes.limits import suits_kernels


def find_standardizations(graph: Graph) -> Graph:
    norms = {x: norm for norm in find_norms(graph) for x in (norm.result.value, *norm.gradients)}
    if not norms:
        return graph
    builder, gradients = Builder(), dict[Norm, dict[int, Value]]()
    for node in builder.visit(graph):
        norm = norms.get(node.output) if node.outputs else None
        if norm is None:
            builder.keep(node)
            continue
        builder.origin = norm.root.origin
        if node.output is norm.result.value:
            made = arrange(builder, Labeled(_emit_norm(builder, norm), norm.runs), norm.result.runs)
        else:
            result, slot, factor, addend = norm.gradients[node.output]
            gradients[norm] = gradients.get(norm) or _emit_gradients(builder, norm)
            own = Labeled(gradients[norm][slot], norm.runs[-1:] if slot else norm.runs)
            made = _operand(builder, Scaled(own, factor), result.runs)
            if addend:
                made = builder.arithmetic(lax.add, made, _operand(builder, addend, result.runs))
        builder.replace(node.output, builder.convert(made, node.output.dtype))
    return builder.finish(graph.inputs, graph.outputs)


def settle_layout_again(graph: Graph) -> Graph:
    """Norms are found on stored layouts. The transposes that their reshapes needed then cancel."""
    has_norms = any(isinstance(node.op, Standardization) for node in graph.nodes)
    return keep_one_layout(graph) if has_norms else graph


def _operand(builder: Builder, x: Scaled, runs: Sequence[Run]) -> Value:
    """`x` in float32, with these runs."""
    factor = number(x.factor, np.float32)
    value = builder.convert(arrange(builder, x.array or Labeled(factor, ()), runs), np.float32)
    is_scaled = x.array and np.float32(x.factor) != 1
    return builder.arithmetic(lax.mul, value, factor) if is_scaled else value


def _emit_norm(builder: Builder, norm: Norm) -> Value:
    x, gamma = _operand(builder, Scaled(norm.x, 1), norm.runs), norm.gamma
    has_gamma = gamma.array or np.float32(gamma.factor) != 1
    vectors = (
        v and _operand(builder, v, norm.runs[-1:])
        for v in (gamma if has_gamma else None, norm.beta)
    )
    layer = Standardization(norm.statistics, x.shape[-1])
    return builder.add(layer, [x, *vectors, None], x.shape)


def _emit_gradients(builder: Builder, norm: Norm) -> dict[int, Value]:
    x, cotangent = (_operand(builder, Scaled(v, 1), norm.runs) for v in (norm.x, norm.cotangent))
    gamma = norm.gamma.array and _operand(builder, Scaled(norm.gamma.array, 1), norm.runs[-1:])
    wanted = tuple(sorted({gradient.slot for gradient in norm.gradients.values()}))
    types = Value(x.shape, x.dtype, x.sharded), Value(x.shape[-1:], x.dtype)
    results = {slot: types[slot] for slot in wanted}
    layer = StandardizationGradients(Standardization(norm.statistics, x.shape[-1]), wanted)
    builder.keep(Node(layer, (x, gamma, cotangent), tuple(results.values()), builder.origin))
    return results


@dataclasses.dataclass
class _Fused:
    """A norm's node, with the sum before it and the activation after."""

    nodes: list[Node]
    norm: Node
    addends: tuple[Value, ...]
    activation: Spelling | None


def fuse_into_standardizations(graph: Graph) -> Graph:
    """Runs after convolutions have taken the residuals that they can."""
    matcher, groups = Matcher(graph), dict[Node, _Fused]()
    for node in graph.nodes:
        if not isinstance(node.op, Standardization):
            continue
        x = node.operands[0]
        total = matcher.producer(x) if matcher.only_user(x) else None
        is_sum = total and total.kind == "add" and all(v.shape == x.shape for v in total.operands)
        before = [total] if total and is_sum and total not in groups else []
        found = match_activation(node.output, matcher)
        found = found if found and found.written.outputs[0].dtype == x.dtype else None
        nodes = [*before, node, *(found.written.nodes if found else ())]
        group = _Fused(nodes, node, before[0].operands if before else (x,), found)
        groups |= dict.fromkeys(nodes, group)
    return collapse(graph, groups, _emit_fused) if groups else graph


def _emit_fused(builder: Builder, group: _Fused) -> Value:
    (x, *residual), (activation, written) = group.addends, group.activation or (None, None)
    layer = dataclasses.replace(
        group.norm.op_as(Standardization),
        has_residual=bool(residual),
        activation=activation,
        written_activation=written,
    )
    constants = written.inputs[1:] if written else ()
    builder.origin = group.norm.origin
    return builder.add(
        layer, [x, *group.norm.inputs[1:3], next(iter(residual), None), *constants], x.shape
    )


def match_softmaxes(graph: Graph) -> Iterator[softmax.Softmax]:
    """Each one with all of its nodes, from the last to the first."""
    matcher, taken = Matcher(graph), set[Node]()
    for node in reversed(graph.nodes):
        is_free = node not in taken and len(node.outputs) == 1
        if is_free and (found := softmax.match_softmax(node.output, matcher)):
            taken.update(found.nodes)
            yield found


@dataclasses.dataclass
class _Softmax:
    nodes: list[Node]
    found: softmax.Softmax


def find_softmaxes(graph: Graph) -> Graph:
    groups: dict[Node, _Softmax] = {}
    for found in match_softmaxes(graph):
        is_plain = not (found.mask or found.x_axes or found.merges_logarithm)
        if is_plain and len(found.axes) == 1 and suits_kernels(found.x, found.axes):
            groups |= dict.fromkeys(found.nodes, _Softmax(list(found.nodes), found))
    return collapse(graph, groups, _emit_softmax) if groups else graph


def _emit_softmax(builder: Builder, group: _Softmax) -> Value:
    x = builder.convert(group.found.x, np.float32)
    builder.origin = next(n for n in group.nodes if n.kind in ("exp", "custom_jvp_call")).origin
    result = builder.add(Softmax(group.found.axes[0], group.found.is_log), [x], x.shape)
    return builder.convert(result, group.nodes[-1].output.dtype)
