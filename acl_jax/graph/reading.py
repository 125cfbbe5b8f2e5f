"""Reads a jaxpr into a graph, with plain `jit` calls inlined."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from acl_jax import compat
from acl_jax.graph.builder import Builder
from acl_jax.graph.constants import recipe_of_array, recipe_of_result
from acl_jax.graph.control import Control, is_ref, slots
from acl_jax.graph.nodes import Equation, Graph, Node, Origin, Value
from acl_jax.ir.folding import Recipe
from acl_jax.ir.jaxprs import inline
from acl_jax.ir.primitives import CALLS

# A scan over stacked weights is unrolled, so that each step's can be packed once. Beyond this
# length, compiling would take longer than the user meant it to by writing a scan.
MAX_UNROLLED_STEPS = 32


def read(jaxpr: compat.AnyJaxpr, recipes: Sequence[Recipe | None] = ()) -> Graph:
    """The jaxpr's graph. `recipes` say which of the first inputs are constants."""
    return _Reader(itertools.count()).graph(jaxpr, recipes, source_info_util.new_name_stack())


class _Reader:
    def __init__(self, positions: Iterator[int]) -> None:
        self.positions, self.builder = positions, Builder()

    def graph(
        self,
        jaxpr: compat.AnyJaxpr,
        recipes: Sequence[Recipe | None],
        scope: source_info_util.NameStack,
    ) -> Graph:
        inputs = [Value.of(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars]
        for index, recipe in enumerate(recipes):
            if recipe and recipe.shape == inputs[index].shape:  # a shard is smaller, and not known
                inputs[index] = dataclasses.replace(inputs[index], known=recipe)
        return self.builder.finish(inputs, self._inline(jaxpr, inputs, scope))

    def _inline(
        self, closed: compat.AnyJaxpr, inputs: Sequence[Value], scope: source_info_util.NameStack
    ) -> list[Value]:
        def read_equation(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
            return self._equation(eqn, operands, scope + eqn.source_info.name_stack)

        return inline(closed, inputs, _constant, read_equation)

    def _equation(
        self, eqn: JaxprEqn, operands: list[Value], scope: source_info_util.NameStack
    ) -> list[Value]:
        if eqn.primitive.name == "jit" and compat.is_plain_jit(eqn.params):
            return self._inline(eqn.params["jaxpr"], operands, scope)
        origin = Origin(next(self.positions), scope, eqn.source_info.traceback)
        if eqn.primitive.name == "scan" and _scans_known_weights(eqn, operands):
            return self._unroll(eqn, operands, origin)

        inner = source_info_util.new_name_stack()
        bodies = tuple(
            _Reader(self.positions).graph(s.jaxpr, [operands[i].known for i in s.operands], inner)
            for s in slots(eqn)
        )
        op = Control(eqn, bodies) if bodies else Equation(eqn, eqn.params)
        results = [Value.of(var.aval) for var in eqn.outvars]
        if op.kind in CALLS and all(operand.known for operand in operands):
            recipes = [output.known for output in bodies[0].outputs]
        else:
            recipes = [
                recipe_of_result(op, operands, r.shape, r.dtype, i) for i, r in enumerate(results)
            ]
        results = [dataclasses.replace(v, known=r) for v, r in zip(results, recipes, strict=True)]
        self.builder.keep(Node(op, tuple(operands), tuple(results), origin))
        return results

    def _unroll(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        builder, (fixed, carried) = self.builder, compat.scan_counts(eqn.params)
        carry, stacks = operands[fixed : fixed + carried], operands[fixed + carried :]
        length, rows = eqn.params["length"], {}
        builder.origin = origin
        for step in reversed(range(length)) if eqn.params["reverse"] else range(length):
            inputs = [*operands[:fixed], *carry, *(self._row(stack, step) for stack in stacks)]
            results = self._inline(eqn.params["jaxpr"], inputs, origin.scope)
            builder.origin, carry = origin, results[:carried]
            rows[step] = [builder.arrange(y, (None, *range(y.ndim))) for y in results[carried:]]
        join = Equation(concatenate, {"dimension": 0})
        columns = zip(*(rows[step] for step in range(length)), strict=True)
        return carry + [builder.add(join, ys, (length, *ys[0].shape[1:])) for ys in columns]

    def _row(self, stack: Value, index: int) -> Value:
        rest = stack.shape[1:]
        box = {"start_indices": (index,) + (0,) * len(rest), "limit_indices": (index + 1, *rest)}
        row = self.builder.add(Equation(lax.slice, box | {"strides": None}), [stack], (1, *rest))
        return self.builder.arrange(row, tuple(range(1, stack.ndim)))


def concatenate(*parts: jax.Array, dimension: int) -> jax.Array:
    return lax.concatenate(parts, dimension)


def _constant(aval: jax.core.AbstractValue, array: jax.Array) -> Value:
    return Value.of(aval, known=recipe_of_array(array, aval), held=array)


def count_known_kernels(graph: Graph) -> int:
    """How many of its convolutions have weights that can be packed once."""
    return sum(n.kind == "conv_general_dilated" and bool(n.operands[1].known) for n in graph.walk())


def _scans_known_weights(eqn: JaxprEqn, operands: Sequence[Value]) -> bool:
    fixed, carried = compat.scan_counts(eqn.params)
    stacks = operands[fixed + carried :]
    if not 0 < eqn.params["length"] <= MAX_UNROLLED_STEPS or not any(s.known for s in stacks):
        return False
    if any(map(is_ref, eqn.invars[fixed + carried :])):  # a row of one is not a slice
        return False

    def count_known_weights(recipes: Sequence[Recipe | None]) -> int:
        return count_known_kernels(read(eqn.params["jaxpr"], recipes))

    in_loop = [operand.known for operand in operands[:fixed]] + [None] * carried
    rows = [stack.known and Recipe(stack.shape[1:], stack.dtype) for stack in stacks]
    return count_known_weights(in_loop + rows) > count_known_weights(in_loop)
