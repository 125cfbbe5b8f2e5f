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
from acl_jax.graph.axes import Axes
from acl_jax.graph.builder import Builder
from acl_jax.graph.constants import evaluate_constant, is_stored, known_scalar
from acl_jax.graph.layers import MaximumFrom, Pad, Pool, PoolGradient, Resample
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.patterns import Apply, Capture, Number, Rearranged
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.limits import suits_kernels, why_unsupported
from acl_jax.tensor.sweep import Sweep

_POOLS = ("reduce_window", "reduce_window_max", "reduce_window_sum", "select_and_scatter_add")

_SUMS, _AREA = Capture(), Number()
_TABLE = Capture(lambda value: value.known is not None and is_stored(value.known))
_COUNTS = Apply("reduce_window_sum", 1, where=lambda node: not _is_dilated(node))
_SPREAD_COUNTS = Rearranged(_COUNTS)
_MEAN = _SUMS / (_AREA | _SPREAD_COUNTS | _TABLE)


def find_windows(graph: Graph) -> Graph:
    builder, matcher = Builder(), Matcher(graph)
    absorbed: set[Node] = set()
    for node in builder.visit(graph):
        if node in absorbed:
            continue
        if len(node.outputs) != 1 or node.output.known:
            builder.keep(node)
            continue
        found = None
        if node.kind in _POOLS and (reason := _why_not_pool(node)):
            node = node.replace(note=reason)
        elif node.kind in _POOLS:
            found = _pool(builder, node, matcher)
        elif isinstance(node.op, Resample):
            found = _both_axes(builder, node, matcher.only_user(node.output))
        elif node.kind == "pad":
            found = _constant_pad(builder, node)
        if found is None:
            builder.keep(node)
        else:
            last, result = found
            absorbed.add(last)
            builder.replace(last.output, result)
    return builder.finish(graph.inputs, graph.outputs)


def _is_dilated(node: Node) -> bool:
    params = node.params
    return bool(max((*params.get("base_dilation", ()), *params.get("window_dilation", ()), 1)) > 1)


def _as_pool(node: Node) -> Pool:
    params = node.params
    return Pool(
        "sum" if node.kind == "reduce_window_sum" else "max",
        tuple(params["window_dimensions"]),
        tuple(params["window_strides"]),
        tuple((int(before), int(after)) for before, after in params["padding"]),
    )


def _why_not_pool(node: Node) -> str:
    pool, params = _as_pool(node), node.params
    if not 1 <= len(pool.axes) <= 3:
        return f"its window moves along {len(pool.axes)} axes; kernels take up to three"
    if _is_dilated(node):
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


def _pool(builder: Builder, node: Node, matcher: Matcher) -> tuple[Node, Value]:
    """The last node that the layer stands for, and that node's new result."""
    pool, x, shape = _as_pool(node), node.operands[0], node.output.shape
    if node.kind == "select_and_scatter_add":
        return node, builder.add(PoolGradient(pool), node.operands, shape)
    if node.kind == "reduce_window":
        maximum = MaximumFrom(**vars(pool), written=node.op)
        has_start = known_scalar(node.operands[1]) != -math.inf
        return node, builder.add(maximum, node.operands[: 1 + has_start], shape)
    last, layer = _match_mean(node, matcher) or (node, pool)
    return last, builder.add(layer, [x], shape)


def _match_mean(node: Node, matcher: Matcher) -> tuple[Node, Pool] | None:
    """The division that makes a mean of a window sum, and that mean."""
    pool, x, shape = _as_pool(node), node.operands[0], node.output.shape
    found = matcher.match_user(_MEAN, _SUMS, node.output)
    if found is None or pool.reduction != "sum" or found.nodes[-1].output.shape != shape:
        return None
    if len(pool.axes) == 3:  # two passes would each round a quotient
        return None
    area = math.prod(pool.window)
    if _AREA in found:
        fits = found.number(_AREA) == area, False
    elif _COUNTS in found:
        fits = False, _counts_alike(found.node(_COUNTS), found.axes(_SPREAD_COUNTS), node)
    else:
        table = evaluate_constant(found.value(_TABLE))
        fits = (
            bool(np.all(table == area)),
            bool(np.all(table == _pixels_in_windows(pool, x, shape))),
        )
    if not any(fits):
        return None
    exclude_padding = not fits[0] and bool(np.any(pool.padding))
    return found.nodes[-1], dataclasses.replace(
        pool, reduction="avg", exclude_padding=exclude_padding
    )


def _counts_alike(counts: Node, axes: Axes, sums: Node) -> bool:
    """Whether a window sum of ones, rearranged by `axes`, counts the pixels that `sums` adds."""

    def sweeps(node: Node) -> dict[int | None, tuple[int, ...]]:
        pool, lengths = _as_pool(node), node.operands[0].shape
        return {
            a: (lengths[a], pool.window[a], pool.stride[a], *pool.padding[a]) for a in pool.axes
        }

    counted, summed = sweeps(counts), sweeps(sums)
    # An axis with a single window may have been dropped or moved, so only its sweep is compared.
    moving = (axis for axis in _as_pool(sums).axes if sums.output.shape[axis] > 1)
    in_place = all(counted.get(axes[axis]) == summed[axis] for axis in moving)
    return in_place and sorted(counted.values()) == sorted(summed.values())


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
    if fill is None:
        return None
    layer = Pad(tuple((int(a), int(b)) for a, b, _ in config), "constant", fill)
    if not layer.axes or not suits_kernels(x, layer.axes):
        return None
    return node, builder.add(layer, [x], node.output.shape)
