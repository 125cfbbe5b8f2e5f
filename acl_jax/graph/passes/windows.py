"""Turns pooling and constant padding into layers, and joins a resize's two halves.

This runs once the layout is settled, because these kernels take either layout.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
from jax import lax

from acl_jax.compat import AnyJaxpr, open_jaxpr
from acl_jax.graph.builder import Builder, number
from acl_jax.graph.constants import known_scalar
from acl_jax.graph.layers import Pad, Pool, PoolGradient, Resample
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.limits import suits_kernels, why_unsupported
from acl_jax.ir.folding import evaluate
from acl_jax.tensor.sweep import Sweep

_POOLS = ("reduce_window", "reduce_window_max", "reduce_window_sum", "select_and_scatter_add")


def find_windows(graph: Graph) -> Graph:
    builder, users = Builder(), graph.users()
    absorbed: set[Node] = set()
    for node in builder.visit(graph):
        if node in absorbed:
            continue
        if len(node.outputs) != 1 or node.output.known:
            builder.keep(node)
            continue
        follower = users[node.output][0] if len(users[node.output]) == 1 else None
        found = None
        if node.kind in _POOLS and (reason := _why_not_pool(node)):
            node = node.replace(note=reason)
        elif node.kind in _POOLS:
            found = _pool(builder, node, follower)
        elif isinstance(node.op, Resample):
            found = _both_axes(builder, node, follower)
        elif node.kind == "pad":
            found = _constant_pad(builder, node)
        if found is None:
            builder.keep(node)
        else:
            last, result = found
            absorbed.add(last)
            builder.replace(last.output, result)
    return builder.finish(graph.inputs, graph.outputs)


def _as_pool(node: Node) -> Pool:
    params = node.params
    return Pool(
        "avg" if node.kind == "reduce_window_sum" else "max",
        tuple(params["window_dimensions"]),
        tuple(params["window_strides"]),
        tuple((int(before), int(after)) for before, after in params["padding"]),
    )


def _why_not_pool(node: Node) -> str:
    pool, params = _as_pool(node), node.params
    if not 1 <= len(pool.axes) <= 2:
        return f"its window moves along {len(pool.axes)} axes; kernels take one or two"
    if max((*params.get("base_dilation", ()), *params.get("window_dilation", ()), 1)) > 1:
        return "it is dilated"
    if any(not 0 <= p < k for k, pair in zip(pool.window, pool.padding, strict=True) for p in pair):
        return "its padding is negative, or as wide as its window"
    if node.kind == "select_and_scatter_add" and params["select_prim"] is not lax.ge_p:
        return "it is the gradient of a minimum"
    if node.kind == "reduce_window" and not _is_maximum(params["jaxpr"]):
        return "it reduces with a function of its own"
    reasons = (why_unsupported(value, pool.axes) for value in (*node.operands, node.output))
    return next(filter(None, reasons), "")


def _is_maximum(reducer: AnyJaxpr) -> bool:
    jaxpr = open_jaxpr(reducer)[0]
    if len(jaxpr.eqns) != 1 or jaxpr.eqns[0].primitive is not lax.max_p:
        return False
    eqn = jaxpr.eqns[0]
    takes_both = set(map(id, eqn.invars)) == set(map(id, jaxpr.invars))
    return takes_both and jaxpr.outvars[0] is eqn.outvars[0]


def _pool(builder: Builder, node: Node, follower: Node | None) -> tuple[Node, Value]:
    """The last node that the layer stands for, and that node's new result."""
    pool, x, shape = _as_pool(node), node.operands[0], node.output.shape
    if node.kind == "select_and_scatter_add":
        return node, builder.add(PoolGradient(pool), node.operands, shape)
    if pool.reduction == "max":
        result = builder.add(pool, [x], shape)
        if node.kind == "reduce_window" and known_scalar(node.operands[1]) != -math.inf:
            result = builder.arithmetic(lax.max, result, node.operands[1])
        return node, result

    area = math.prod(pool.window)
    if follower and follower.kind == "div" and follower.output.shape == shape:
        recipe = follower.operands[1].known
        divisor = evaluate(recipe) if recipe else np.nan
        for exclude, counts in (False, area), (True, _pixels_in_windows(pool, x, shape)):
            if np.all(divisor == counts):
                mean = dataclasses.replace(pool, exclude_padding=exclude)
                return follower, builder.add(mean, [x], shape)
    return node, builder.arithmetic(lax.mul, builder.add(pool, [x], shape), number(area, x.dtype))


def _pixels_in_windows(pool: Pool, x: Value, shape: tuple[int, ...]) -> np.ndarray:
    counts = []
    for axis in pool.axes:
        steps = pool.window[axis], pool.stride[axis], *pool.padding[axis]
        inside = Sweep(x.shape[axis], shape[axis], *steps).counts(exclude_padding=True)
        counts.append(inside.reshape(-1, *[1] * (x.ndim - axis - 1)))
    return np.asarray(functools.reduce(np.multiply, counts))


def _both_axes(builder: Builder, node: Node, follower: Node | None) -> tuple[Node, Value] | None:
    if follower is None or not isinstance(follower.op, Resample):
        return None
    first, second = node.op_as(Resample), follower.op
    axes = first.axes + second.axes
    if len(axes) != 2 or abs(axes[0] - axes[1]) != 1:
        return None
    taps = tuple(a or b for a, b in zip(first.taps, second.taps, strict=True))
    return follower, builder.add(Resample(taps), node.operands, follower.output.shape)


def _constant_pad(builder: Builder, node: Node) -> tuple[Node, Value] | None:
    (x, value), config = node.operands, node.params["padding_config"]
    if x.ndim < 3 or any(before < 0 or after < 0 or inner for before, after, inner in config):
        return None
    fill = known_scalar(value)
    layer = Pad(tuple((int(a), int(b)) for a, b, _ in config), "constant", fill or 0.0)
    if fill is None or not layer.axes or not suits_kernels(x, layer.axes):
        return None
    return node, builder.add(layer, [x], node.output.shape)
