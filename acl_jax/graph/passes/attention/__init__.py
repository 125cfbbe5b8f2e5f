"""Finds attention by what it computes, however its axes are arranged.

`forward` recognizes it and `backward` its gradient, both in terms of `factors`. `roles` then picks
the operator's axes, and `emission` adds the layers. Once the layers around it are final, `operands`
has it read them in place.
"""

from __future__ import annotations

from acl_jax.graph.builder import Builder
from acl_jax.graph.match.factors import Labeled, after_view, arrange, is_view
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.attention.backward import find_backward
from acl_jax.graph.passes.attention.emission import Replacement
from acl_jax.graph.passes.attention.forward import Outline, Search, Unsupported, account_for


def find_attention(graph: Graph) -> Graph:
    search, replacements, notes = Search(graph), dict[Node, Replacement](), dict[Node, str]()
    for outline in filter(None, map(search.find_outline, graph.nodes)):
        try:
            replacement = _plan(outline, graph, search)
        except Unsupported as reason:
            notes |= dict.fromkeys(outline.nodes, str(reason))
            continue
        gradients = replacement.backward.gradients if replacement.backward else ()
        replacements |= dict.fromkeys([outline.second.node, *gradients], replacement)
    return _rewrite(graph, replacements, notes) if replacements or notes else graph


def _plan(outline: Outline, graph: Graph, search: Search) -> Replacement:
    found, second = account_for(outline, search), outline.second.node
    inner = (x for node in found.nodes - {second} for x in node.outputs)
    if all(user in found.nodes for x in inner for user in search.users[x]):
        return Replacement(found, None, search)
    backward = find_backward(found, graph, search)
    if not backward or min(map(graph.nodes.index, backward.gradients)) < graph.nodes.index(second):
        raise Unsupported("its scores or weights have other users")
    return Replacement(found, backward, search)


def _rewrite(graph: Graph, replacements: dict[Node, Replacement], notes: dict[Node, str]) -> Graph:
    builder = Builder()
    # For a layer's result and each view of it: the layer's own array, and the model's.
    results: dict[Value, tuple[Labeled, Labeled]] = {}

    def deliver(made: Labeled, wanted: Labeled) -> None:
        results[wanted.value] = made, wanted
        arranged = arrange(builder, made, wanted.runs)
        builder.replace(wanted.value, builder.convert(arranged, wanted.value.dtype))

    for node in builder.visit(graph):
        if replacement := replacements.get(node):
            if replacement.backward and node in replacement.backward.gradients:
                wanted = replacement.backward.gradients[node].value
                deliver(replacement.emit_gradient(builder, node), wanted)
            else:
                deliver(replacement.emit_forward(builder), replacement.found.result)
            continue
        source = results.get(node.operands[0]) if is_view(node) else None
        if (
            source
            and node.output.size == source[0].value.size
            and (view := after_view(source[1], node))
        ):
            deliver(source[0], view)
        else:
            builder.keep(node.replace(note=notes[node]) if node in notes else node)
    return builder.finish(graph.inputs, graph.outputs)
