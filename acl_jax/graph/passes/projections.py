"""Turns products whose weights have more than two axes, as attention's do, into dense layers.

A bias has those axes too, so it is flattened along with them, for `fusion` to absorb.
"""

from __future__ import annotations

import dataclasses
import math

import jax.numpy as jnp
from jax import lax

from acl_jax.core.geometry import Geometry
from acl_jax.graph.axes import Axes
from acl_jax.graph.builder import Builder, arranged_type, collapse, inverse
from acl_jax.graph.layers import Convolution
from acl_jax.graph.match.factors import ProductAxes
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.patterns import Apply, Capture, Rearranged
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.convolutions import has_matrix
from acl_jax.graph.passes.limits import has_own_algorithm, suits_kernels
from acl_jax.graph.passes.precision import stated_precision

_PRODUCT, _BIAS = Apply("dot_general", Capture(), Capture()), Capture()
_ARRANGED = Rearranged(_PRODUCT)


@dataclasses.dataclass
class _Projection:
    nodes: list[Node]  # the product, and any steps up to the sum with its bias
    side: int  # of the weights
    axes: Axes  # of the last node's result, from those of the product's
    bias: Value | None = None

    def free_axes(self) -> tuple[list[int], list[int]]:
        """Those of the product's result that come from the rows, and from the weights."""
        product = self.nodes[0]
        left = product.operands[0].ndim - len(product.params["dimension_numbers"][0][0])
        first, second = list(range(left)), list(range(left, product.output.ndim))
        return (first, second) if self.side else (second, first)


def find_projections(graph: Graph) -> Graph:
    matcher, groups = Matcher(graph), dict[Node, _Projection]()
    for node in graph.nodes:
        if node.kind == "dot_general" and (side := _find_weights(node)) is not None:
            groups[node] = _Projection([node], side, tuple(range(node.output.ndim)))
        elif node.kind == "add" and (biased := _with_bias(node, matcher, groups)):
            groups |= dict.fromkeys(biased.nodes, biased)
    return collapse(graph, groups, _emit_layer) if groups else graph


def _find_weights(product: Node) -> int | None:
    """Their side, if the product is a projection."""
    (summed, _), (batched, _) = product.params["dimension_numbers"]
    values = *product.operands, product.output
    if batched or not summed or has_matrix(product) or has_own_algorithm(product):
        return None
    if product.output.known or not all(suits_kernels(x) and not x.sharded for x in values):
        return None
    known = [side for side in (0, 1) if product.operands[side].known]
    if known:
        return known[0]
    # Weights that are arguments must lie as the kernel reads them. `products` takes the others.
    rows, weights = ProductAxes.of(product, 0), ProductAxes.of(product, 1)
    orders = [*rows.free, *rows.summed], [*weights.summed, *weights.free]
    return (
        1 if rows.free and weights.free and all(each == sorted(each) for each in orders) else None
    )


def _with_bias(add: Node, matcher: Matcher, groups: dict[Node, _Projection]) -> _Projection | None:
    found = matcher.match(_ARRANGED + _BIAS, add.output)
    plain = groups.get(found.node(_PRODUCT)) if found else None
    if not found or not plain or add.output.size != plain.nodes[0].output.size:
        return None
    bias, axes = found.value(_BIAS), found.axes(_ARRANGED)
    if bias.ndim != add.output.ndim or len(axes) != bias.ndim or bias.sharded:
        return None
    columns = plain.free_axes()[1]
    is_per_column = all(n == 1 or axis in columns for n, axis in zip(bias.shape, axes, strict=True))
    return _Projection(list(found.nodes), plain.side, axes, bias) if is_per_column else None


def _emit_layer(builder: Builder, group: _Projection) -> Value:
    product, side, (rows, columns) = group.nodes[0], group.side, group.free_axes()
    w, x, result = product.operands[side], product.operands[1 - side], product.output
    x_axes, w_axes = ProductAxes.of(product, 1 - side), ProductAxes.of(product, side)
    x_summed, w_summed = zip(*sorted(zip(x_axes.summed, w_axes.summed, strict=True)), strict=True)
    # The first axis stays apart, since it may be sharded.
    batch, *others = [result.shape[axis] for axis in rows] or [1]
    widths = tuple(result.shape[axis] for axis in columns)
    pixels, filters = (batch, 1, math.prod(others)), math.prod(widths)
    depth = w.size // filters

    def flatten(value: Value, axes: Axes, shape: tuple[int, ...]) -> Value:
        return builder.convert(builder.reshape(builder.arrange(value, axes), shape), jnp.float32)

    layer = Convolution(
        Geometry(),
        (1, 1),
        is_dense=True,
        is_projection=True,
        declared_dtype=result.dtype,
        precision=stated_precision(product),
    )
    image = flatten(x, (*x_axes.free, *x_summed), (*pixels, depth))
    weights = flatten(w, (*w_summed, *w_axes.free), (1, 1, depth, filters))
    y = builder.add(layer, (image, weights, None, None), (*pixels, filters))
    if group.bias:
        own = builder.arrange(
            group.bias, tuple(inverse(group.axes, result.ndim)[a] for a in columns)
        )
        bias = builder.reshape(builder.broadcast(own, widths), (1, 1, 1, filters))
        y = builder.arithmetic(lax.add, y, builder.convert(bias, jnp.float32))
    order = (*rows, *columns)
    y = builder.reshape(builder.convert(y, result.dtype), arranged_type(result, order)[0])
    return builder.arrange(builder.arrange(y, inverse(order, result.ndim)), group.axes)
