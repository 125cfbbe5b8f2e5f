"""Values that do not depend on the function's arguments: weights, tables and scalars.

They are computed when asked for and never kept, so folded weights exist only while being packed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.sharding import no_mesh
from acl_jax.graph.nodes import Equation, Recipe, Shape, Value
from acl_jax.ir.primitives import (
    FOLDABLE,
    IDENTITIES,
    NUMPY_ELEMENTWISE,
    NUMPY_MOVEMENT,
    PLACEMENTS,
)
from acl_jax.regions.steps import is_plain, without_sharding

_REPEATING = ("broadcast_in_dim", "reshape", "transpose", "squeeze", *IDENTITIES)


def of_array(array: Any, aval: Any) -> Recipe | None:
    if not isinstance(aval, jax.core.ShapedArray) or not is_plain(aval.dtype):
        return None
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return Recipe(aval.shape, aval.dtype, array)


def of_result(
    op: Any, inputs: Sequence[Value], shape: Shape, dtype: Any, index: int = 0
) -> Recipe | None:
    if op.kind in PLACEMENTS:
        return inputs[index].known
    if op.kind not in FOLDABLE or not all(value.known for value in inputs) or not is_plain(dtype):
        return None
    return Recipe(
        shape, dtype, None, op, tuple(value.known for value in inputs if value.known), index
    )


def _steps(recipe: Recipe) -> list[Recipe]:
    """The recipe and all that it needs, each after its own inputs."""
    ordered: dict[Recipe, None] = {}
    pending = [recipe]
    while pending:
        if missing := [step for step in pending[-1].inputs if step not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def is_generated(recipe: Recipe) -> bool:
    """Whether it is made from scalars and counting, as a table is, and not from stored weights."""
    return all(step.op or step.shape == () for step in _steps(recipe))


def scalar(value: Value) -> float | None:
    """The number that every element of `value` is known to be."""
    recipe = value.known
    while recipe and recipe.op and recipe.op.kind in _REPEATING:
        recipe = recipe.inputs[0]
    if recipe is None or np.prod(recipe.shape) != 1 or recipe.dtype.kind == "c":
        return None
    return float(evaluate(recipe).reshape(()))


def evaluate(recipe: Recipe) -> np.ndarray:
    steps = _steps(recipe)
    arrays = [np.asarray(step.array, step.dtype) for step in steps if step.op is None]
    if all(map(_suits_numpy, steps)):
        return np.asarray(_follow(steps, arrays, in_numpy))

    # As one program, so that XLA rounds a resize's indices as it does in the user's function.
    # For that, scalars must stay literals: XLA divides by one with a reciprocal.
    def program(large: Sequence[Any]) -> Any:
        given = iter(large)
        return _follow(steps, [next(given) if a.ndim else a for a in arrays], _in_jax)

    with jax.core.eval_context(), no_mesh(), jax.disable_jit(False):
        return np.asarray(jax.jit(program)([array for array in arrays if array.ndim]))


def _follow(steps: Sequence[Recipe], arrays: Sequence[Any], apply: Callable[..., Any]) -> Any:
    given, done = iter(arrays), dict[Recipe, Any]()
    for step in steps:
        operands = [done[source] for source in step.inputs]
        done[step] = apply(step.op, operands, step) if step.op else next(given)
    return done[steps[-1]]


def _suits_numpy(step: Recipe) -> bool:
    if step.op is None or step.op.kind in NUMPY_MOVEMENT or step.op.kind in IDENTITIES:
        return True
    # NumPy divides and converts integers differently.
    return step.op.kind in NUMPY_ELEMENTWISE and not jnp.issubdtype(step.dtype, jnp.integer)


def in_numpy(op: Equation, operands: Sequence[np.ndarray], result: Recipe | Value) -> np.ndarray:
    function = NUMPY_ELEMENTWISE.get(op.kind) or NUMPY_MOVEMENT[op.kind]
    with np.errstate(all="ignore"):
        return np.asarray(function(*operands, **op.params)).astype(result.dtype, copy=False)


def _in_jax(op: Equation, operands: Sequence[Any], result: Recipe) -> Any:
    if op.kind in IDENTITIES:
        return operands[0]
    return op.with_params(**without_sharding(op.params)).bind(operands)[result.index]
