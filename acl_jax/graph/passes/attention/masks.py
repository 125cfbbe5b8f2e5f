"""Takes a mask apart into conditions that must all hold, and recognizes the causal one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.graph.builder import Builder
from acl_jax.graph.constants import evaluate_constant, is_generated, known_scalar
from acl_jax.graph.match.factors import (
    Labeled,
    Producers,
    Run,
    among,
    finest,
    size_of,
    skip_views,
    without,
)
from acl_jax.graph.nodes import Equation, Node, Value
from acl_jax.graph.passes.attention.formulas import Formula

_LARGEST_BUILT = 1 << 21  # elements of a mask that is computed while tracing, only to look at it
# For each comparison of whole numbers: the operand that is the larger, and by how much at least.
_COMPARISONS = {"ge": (0, 0), "gt": (0, 1), "le": (1, 0), "lt": (1, 1)}
_INDEX_DTYPES = (np.int32, np.int64, np.uint32, np.float32)


class Condition(NamedTuple):
    """A key is attended to only where `formula` is not zero; or only where it is."""

    formula: Formula
    is_negated: bool

    def is_same(self, other: Condition) -> bool:
        return self.is_negated == other.is_negated and self.formula.result.is_same(
            other.formula.result
        )


def read_conditions(x: Labeled, producers: Producers, is_negated: bool = False) -> list[Condition]:
    """The conditions for `x` to be nonzero, or zero, without those that always hold."""
    x = skip_views(x, producers)
    node = producers.get(x.value)
    if (number := known_scalar(x.value)) is not None and bool(number) != is_negated:
        return []
    if node and node.kind == ("or" if is_negated else "and") and x.value.dtype == bool:
        parts = (read_conditions(x.operand(each), producers, is_negated) for each in node.operands)
        return [condition for part in parts for condition in part]
    if node and (tested := _find_tested(node)):
        return read_conditions(x.operand(tested[0]), producers, is_negated != tested[1])
    return [Condition(Formula.read(x, producers), is_negated)]


def _find_tested(node: Node) -> tuple[Value, bool] | None:
    """The operand that is zero exactly where the result is; or, with True, where it is not."""
    x = node.operands[0] if node.operands else node.output
    if node.kind == "not" and x.dtype == bool:
        return x, True
    if node.kind == "convert_element_type" and bool in (x.dtype, node.output.dtype):
        return x, False
    if node.kind in ("eq", "ne") and known_scalar(node.operands[1]) == 0:
        return x, node.kind == "eq"
    if node.kind == "select_n" and x.dtype == bool:
        off, on = map(known_scalar, node.operands[1:])
        if off is not None and on is not None and bool(off) != bool(on):
            return x, bool(off)
    return None


def always_holds(condition: Condition) -> bool:
    """Whether it is a small table that masks nothing, such as the padding of a full sentence."""
    x = condition.formula.result.value
    if not x.known or x.size > _LARGEST_BUILT or is_generated(x.known):
        return False
    return bool(np.all((evaluate_constant(x) != 0) != condition.is_negated))


def find_causal_queries(condition: Condition, keys: Run, producers: Producers) -> Run | None:
    """The run that numbers the queries, if the condition is that no key is beyond its query."""
    x, keys = condition.formula.result, finest(keys)
    if not x.value.known or not keys:
        return None
    node = producers.get(x.value)
    if node and node.kind in _COMPARISONS:
        larger, gap = _COMPARISONS[node.kind]
        if condition.is_negated:
            larger, gap = 1 - larger, 1 - gap
        high, low = (
            _read_ramp(x.operand(node.operands[i]), producers) for i in (larger, 1 - larger)
        )
        if high and low:
            queries, keys = finest(high.run), finest(keys)
            is_causal = finest(low.run) == keys and high.start - low.start == gap
            return queries if is_causal and queries and not among(queries, keys) else None
    queries, keys = without(x.order, finest(keys)), finest(keys)
    is_too_large = x.value.size > _LARGEST_BUILT and x.value.known.op
    if is_too_large or not queries or x.order not in (queries + keys, keys + queries):
        return None
    table = (evaluate_constant(x.value) != 0) != condition.is_negated
    causal = np.tri(size_of(queries), size_of(keys), dtype=bool)
    causal = causal if x.order == queries + keys else causal.T
    return queries if np.array_equal(table.reshape(causal.shape), causal) else None


class _Ramp(NamedTuple):
    """The position along a run, counted from `start`."""

    run: Run
    start: float


def _read_ramp(x: Labeled, producers: Producers) -> _Ramp | None:
    x = skip_views(x, producers)
    node = producers.get(x.value)
    if x.value.dtype not in _INDEX_DTYPES:
        return None
    if node and node.kind == "iota":
        return _Ramp(x.runs[node.params["dimension"]], 0)
    if node and node.kind == "add" and known_scalar(node.operands[1]) in (-1, 0, 1):
        ramp = _read_ramp(x.operand(node.operands[0]), producers)
        if ramp and x.value.dtype != np.uint32:
            return _Ramp(ramp.run, ramp.start + (known_scalar(node.operands[1]) or 0))
    if node and node.kind == "convert_element_type":
        ramp = _read_ramp(x.operand(node.operands[0]), producers)
        return ramp if ramp and ramp.start >= 0 else None
    if x.value.size == max(x.value.shape, default=0):
        is_counting = np.array_equal(evaluate_constant(x.value).ravel(), np.arange(x.value.size))
        return _Ramp(x.order, 0) if is_counting else None
    return None


def emit_mask(
    builder: Builder, conditions: Sequence[Condition], runs: Sequence[Run]
) -> Value | None:
    def emit(condition: Condition) -> Value:
        holds = builder.convert(condition.formula.emit(builder, runs), jnp.bool_)
        if condition.is_negated:
            return builder.add(_Logic(lax.bitwise_not, {}), [holds], holds.shape)
        return holds

    def both(one: Value, other: Value) -> Value:
        shape = np.broadcast_shapes(one.shape, other.shape)
        sharded = one.sharded or other.sharded
        return builder.add(_Logic(lax.bitwise_and, {}), [one, other], shape, sharded=sharded)

    return functools.reduce(both, map(emit, conditions)) if conditions else None


class _Logic(Equation):
    """One of `lax`'s bitwise functions, whose primitives have shorter names."""

    @property
    def kind(self) -> str:
        return super().kind.removeprefix("bitwise_")
