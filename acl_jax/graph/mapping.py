"""Looks through a `vmap` around an accelerated function, which is traced for one sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax import compat
from acl_jax.graph.nodes import Graph
from acl_jax.graph.passes.declining import Mapped
from acl_jax.graph.reading import MAX_UNROLLED_STEPS, count_known_kernels
from acl_jax.graph.tracing import Traced, trace
from acl_jax.ir.jaxprs import dependent_results


def find_mapped(graph: Graph, arrays: Sequence[Any]) -> Mapped:
    """Which of the graph's inputs, given as `arrays`, and closed-over values are mapped."""
    held = {x: x.held for node in graph.nodes for x in node.operands}
    given = held | dict(zip(graph.inputs, arrays, strict=True))
    sizes = {value: math.prod(_mapped_sizes(array)) for value, array in given.items()}
    return Mapped(max(sizes.values(), default=1), [x for x, size in sizes.items() if size > 1])


def _mapped_sizes(array: Any) -> Iterator[int]:
    while inside := compat.look_inside(array):
        array, axis = inside
        if axis is not None and not jax.export.is_symbolic_dim(array.shape[axis]):
            yield array.shape[axis]


def run_members(traced: Traced, run: Callable[..., Sequence[Any]]) -> list[Any] | None:
    """The results, if `vmap` runs an ensemble whose stacked kernels are known; otherwise None.

    Each member is then a model of its own, for `run(fn, args, kwargs)`, so that its weights are
    folded and packed once.
    """
    jaxpr, consts = compat.open_jaxpr(traced.jaxpr)
    operands = [*consts, *traced.arrays]
    inside = [compat.look_inside_innermost_vmap(each) or (each, None) for each in operands]
    stacks = [(array, axis) for array, axis in inside if axis is not None]
    if not any(_is_at_hand(array) for array, _ in stacks):
        return None
    if jaxpr.effects or not traced.has_fixed_shapes():
        return None
    members = stacks[0][0].shape[stacks[0][1]]
    is_staged = any(isinstance(array, jax.core.Tracer) for array, _ in inside)
    is_sharded = any(any(jax.typeof(array).sharding.spec) for array, _ in stacks)
    if not is_staged or is_sharded or not 0 < members <= MAX_UNROLLED_STEPS:
        return None

    def model(*arrays: Any) -> list[Any]:
        return list(jax.core.eval_jaxpr(jaxpr, arrays[: len(consts)], *arrays[len(consts) :]))

    def operands_of(member: int) -> list[Any]:
        return [array if axis is None else _take(array, member, axis) for array, axis in inside]

    first = trace(model, operands_of(0), {})
    if count_known_kernels(first.graph()) <= count_known_kernels(traced.graph()):
        return None
    mapped = [index for index, (_, axis) in enumerate(inside) if axis is not None]
    varying = dependent_results(first.jaxpr, mapped)
    columns = zip(*(run(model, operands_of(i), {}) for i in range(members)), strict=True)
    return [
        compat.map_like(operands[mapped[0]], jnp.stack(column)) if index in varying else column[0]
        for index, column in enumerate(columns)
    ]


def _is_at_hand(array: Any) -> bool:
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        return isinstance(array.dtype, np.dtype) and len(array.devices()) == 1
    return isinstance(array, np.ndarray)


def _take(array: Any, index: int, axis: int) -> Any:
    if _is_at_hand(array) and not jax.typeof(array).weak_type:
        return np.moveaxis(np.asarray(array), axis, 0)[index, ...]
    return lax.index_in_dim(array, index, axis, keepdims=False)
