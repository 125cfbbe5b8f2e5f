"""Spares attention the work of preparing its operands on every call.

It reads its heads where a joint projection left them, takes over a scale on q or k, and gets a
known bias or mask ready-made. This comes after fusion, which may have folded that scale into
weights, and which a calibration must find as it was.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from acl_jax.graph.builder import Builder
from acl_jax.graph.constants import evaluate_constant, is_stored, known_scalar
from acl_jax.graph.layers import Attention
from acl_jax.graph.match.factors import (
    Labeled,
    Producers,
    arrange,
    finest,
    size_of,
    skip_views,
)
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.attention.forward import is_moderate
from acl_jax.graph.passes.attention.slices import Part, find_part
from acl_jax.ir.folding import Recipe

_LARGEST_TABLE = 1 << 22  # elements of a bias or a mask that is stored in the executable


def ready_attention_operands(graph: Graph) -> Graph:
    builder, producers = Builder(), graph.producers()
    for node in builder.visit(graph):
        is_ours = isinstance(node.op, Attention) and not node.op.saves
        builder.keep(_ready(builder, node, producers) if is_ours else node)
    return builder.finish(graph.inputs, graph.outputs)


def _ready(builder: Builder, node: Node, producers: Producers) -> Node:
    layer, arrays, heads = node.op_as(Attention), list[Value](), list[range]()
    scale = layer.scoring.scale
    for slot, operand in enumerate(node.operands[:3]):
        wanted = Labeled.anew(operand)
        x = skip_views(wanted, producers, broadcasts=False)
        while (
            slot < 2 and (scaled := _before_scale(x, producers)) and is_moderate(scale * scaled[1])
        ):
            x, scale = skip_views(scaled[0], producers, broadcasts=False), scale * scaled[1]
        part = find_part(x, producers)
        if part and (own := _heads_within(part, wanted)):
            whole = part.whole.value
            count = whole.size * operand.shape[-2] // operand.size
            arrays.append(builder.reshape(whole, (*operand.shape[:-2], count, operand.shape[-1])))
            heads.append(own)
        else:
            arrays.append(arrange(builder, x, wanted.runs))
            heads.append(range(operand.shape[-2]))
    bias, mask = (x and _fold(x) for x in node.inputs[3:])
    if bias and isinstance(bias.held, np.ndarray) and not bias.held.any():
        bias = None
    scoring = layer.scoring._replace(scale=scale)
    layer = dataclasses.replace(layer, scoring=scoring, heads=(heads[0], heads[1], heads[2]))
    return node.replace(op=layer, inputs=(*arrays, bias, mask))


def _before_scale(x: Labeled, producers: Producers) -> tuple[Labeled, float] | None:
    """The array that is multiplied by a number to give `x`, and that number."""
    node = producers.get(x.value)
    if not node or node.kind not in ("mul", "div") or x.value.known:
        return None
    for array, other in (node.operands, node.operands[::-1])[: 1 + (node.kind == "mul")]:
        if array.shape == x.value.shape and (number := known_scalar(other)):
            return x.operand(array), number if node.kind == "mul" else 1 / number
    return None


def _heads_within(part: Part, wanted: Labeled) -> range | None:
    """The wanted heads, if the whole differs from `wanted` only by having more of them."""
    *outer, heads, features = map(finest, wanted.runs)
    outer_run, taken = finest(*outer), finest(part.taken)
    if not (around := part.around_cut()) or part.whole.value.sharded:
        return None
    before, after = around[0][len(outer_run) :], around[1][: len(around[1]) - len(features)]
    if around != (outer_run + before, after + features) or before + taken + after != heads:
        return None
    shape = size_of(before), part.cut.size, size_of(after)
    numbers = np.arange(math.prod(shape)).reshape(shape)
    own = numbers[:, part.start : part.start + size_of(taken)].ravel().tolist()
    found = range(own[0], own[-1] + 1, own[1] - own[0] if own[1:] else 1)
    return found if list(found) == own else None


def _fold(x: Value) -> Value:
    if not x.known or is_stored(x.known) or x.size > _LARGEST_TABLE:
        return x
    array = np.ascontiguousarray(evaluate_constant(x))
    return Value(x.shape, x.dtype, known=Recipe(x.shape, x.dtype, array), held=array)
