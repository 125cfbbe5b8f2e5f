"""Turns the products that are no dense layer into `matmul`, which reads either operand transposed.

They are batched products, and the gradients of dense layers within a training step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from acl_jax.graph.builder import Builder, arranged_type, inverse
from acl_jax.graph.layers import Matmul
from acl_jax.graph.match.factors import ProductAxes
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.convolutions import has_matrix
from acl_jax.graph.passes.limits import has_own_algorithm, suits_kernels
from acl_jax.graph.passes.precision import stated_precision
from acl_jax.tensor.factors import Factors

_Groups = list[Sequence[int]]  # an operand's axes, in runs that are each merged into one
_MOST_BATCH_AXES = 4


def find_products(graph: Graph) -> Graph:
    builder, matcher = Builder(), Matcher(graph)
    for node in builder.visit(graph):
        if node.kind == "dot_general" and _is_wanted(node):
            builder.replace(node.output, _emit_layer(builder, node, matcher))
        else:
            builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)


def _is_wanted(product: Node) -> bool:
    """Products with a vector, or with nothing to sum, are left for their neighbours to fuse."""
    if has_matrix(product) or has_own_algorithm(product) or product.output.known:
        return False
    (left, right), first, second = product.operands, *(ProductAxes.of(product, i) for i in (0, 1))
    sizes = _size(left, first.free), _size(left, first.summed), _size(right, second.free)
    are_plain = all(suits_kernels(x) and not x.sharded for x in (left, right, product.output))
    return are_plain and min(sizes) > 1 and len(first.batch) <= _MOST_BATCH_AXES


def _size(x: Value, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _is_stored_as(x: Value, *groups: Sequence[int]) -> bool:
    order = [axis for group in groups for axis in group if x.shape[axis] > 1]
    return order == sorted(order)


def _emit_layer(builder: Builder, product: Node, matcher: Matcher) -> Value:
    result, (first, second) = product.output, (ProductAxes.of(product, i) for i in (0, 1))
    batch, end = len(first.batch), len(first.batch) + len(first.free)
    sides = [
        (product.operands[0], first, range(batch, end)),
        (product.operands[1], second, range(end, result.ndim)),
    ]
    is_summed = not batch and all(_is_stored_as(x, own.summed, own.free) for x, own, _ in sides)
    if is_summed or batch:  # the gradient of weights comes with a transpose, which this spares
        follower = matcher.only_user(result)
        is_transposed = follower is not None and follower.kind == "transpose"
        swaps = follower and is_transposed and follower.params["permutation"][-1] in sides[0][2]
    else:  # the larger one's axes stay apart, since one of them may be a sharded batch
        swaps = _size(result, sides[1][2]) > _size(result, sides[0][2])
    (a, left, rows), (b, right, columns) = sides[::-1] if swaps else sides

    def apart(axes: Sequence[int]) -> _Groups:
        return [[axis] for axis in axes]

    flips_b = not _is_stored_as(b, right.summed, right.free)
    matrix: _Groups = [right.free, right.summed] if flips_b else [right.summed, right.free]
    groups: tuple[_Groups, _Groups, _Groups]
    if is_summed:
        factors = Factors("summed")
        groups = [*apart(left.summed), left.free], [*apart(right.summed), right.free], [rows]
    elif not batch:
        factors = Factors("dense", transpose_b=flips_b)
        groups = [*apart(left.free), left.summed], matrix, apart(rows)
    else:
        factors = Factors("batched", not _is_stored_as(a, left.free, left.summed), flips_b)
        own = [left.summed, left.free] if factors.transpose_a else [left.free, left.summed]
        groups = apart(left.batch) + own, apart(right.batch) + matrix, [*apart(range(batch)), rows]

    operands = [_merge(builder, x, each) for x, each in zip((a, b), groups, strict=False)]
    shape = [_size(result, group) for group in (*groups[2], columns)]
    made = builder.convert(
        builder.add(Matmul(factors, stated_precision(product)), operands, shape), result.dtype
    )
    order = (*range(batch), *rows, *columns)
    made = builder.reshape(made, arranged_type(result, order)[0])
    return builder.arrange(made, inverse(order, result.ndim))


def _merge(builder: Builder, x: Value, groups: _Groups) -> Value:
    moved = builder.arrange(x, tuple(axis for group in groups for axis in group))
    merged = builder.reshape(moved, tuple(_size(x, group) for group in groups))
    return builder.convert(merged, np.float32)
