"""Finds the values that do not depend on the function's arguments: weights, tables and scalars."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from acl_jax.graph.nodes import Equation, Op, Shape, Value
from acl_jax.ir.folding import Operation, Recipe, dependencies, evaluate, is_numeric
from acl_jax.ir.jaxprs import without_sharding
from acl_jax.ir.primitives import FOLDABLE, IDENTITIES, PLACEMENTS

_REPEATING = ("broadcast_in_dim", "reshape", "transpose", "squeeze", *IDENTITIES)


def recipe_of_array(array: ArrayLike, aval: jax.core.AbstractValue) -> Recipe | None:
    """The recipe of a concrete array of numbers that this process can read; otherwise None."""
    if not isinstance(aval, jax.core.ShapedArray) or not is_numeric(aval.dtype):
        return None
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return Recipe(aval.shape, aval.dtype, array)


def recipe_of_result(
    op: Op, inputs: Sequence[Value | None], shape: Shape, dtype: np.dtype, index: int = 0
) -> Recipe | None:
    """The recipe of result `index` of `op(*inputs)`, if that is a constant that can be folded."""
    if not isinstance(op, Equation):
        return None
    recipes = [value.known if value else None for value in inputs]
    # A resharded value's type is split over a mesh, which a folded one's would not be.
    if op.kind in PLACEMENTS and op.kind != "reshard":
        return recipes[index]
    if op.kind not in FOLDABLE or not all(recipes) or not is_numeric(dtype):
        return None
    unsharded = Equation(op.source, without_sharding(op.params))
    operation = Operation(op.kind, op.params, lambda *arrays: unsharded.bind(arrays))
    return Recipe(shape, dtype, None, operation, tuple(filter(None, recipes)), index)


def is_generated(recipe: Recipe) -> bool:
    """Whether it is made from scalars and counting, as a table is, and not from stored weights."""
    return all(each.op or each.shape == () for each in dependencies([recipe]))


def is_stored(recipe: Recipe) -> bool:
    """Whether it is a stored array, at most rearranged, so that reading it computes nothing."""
    return _before_repeats(recipe).op is None


def _before_repeats(recipe: Recipe) -> Recipe:
    while recipe.op and recipe.op.kind in _REPEATING:
        recipe = recipe.inputs[0]
    return recipe


def known_scalar(value: Value) -> float | None:
    """The number that every element of `value` is known to be, if there is one."""
    recipe = value.known and _before_repeats(value.known)
    if recipe is None or np.prod(recipe.shape) != 1 or recipe.dtype.kind == "c":
        return None
    return float(evaluate(recipe).reshape(()))


def evaluate_constant(value: Value) -> np.ndarray:
    """The contents of a value that the caller has found to be known."""
    assert value.known is not None
    return evaluate(value.known)
