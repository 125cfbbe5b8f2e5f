"""Constant folding: computes, while compiling, values that depend on no argument.

A constant is held as a `Recipe`. It is computed when asked for, and kept only if it is small, so
folded weights exist only while they are being packed.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from acl_jax.ir.jaxprs import no_mesh
from acl_jax.ir.primitives import IDENTITIES, NUMPY_ELEMENTWISE, NUMPY_MOVEMENT, NUMPY_REDUCTIONS

_LARGEST_KEPT = 2**14  # elements: scalars, vectors over channels and short tables


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """A primitive with its parameters. `emit(*operands)` applies it in JAX, outside any mesh."""

    kind: str
    params: Mapping[str, Any]
    emit: Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """How to compute a constant: it is `array`, or a result of `op(*inputs)`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    array: ArrayLike | None = None
    op: Operation | None = None
    inputs: tuple[Recipe, ...] = ()
    index: int = 0  # among the results of `op`


_kept: weakref.WeakKeyDictionary[Recipe, np.ndarray] = weakref.WeakKeyDictionary()


def is_numeric(dtype: object) -> bool:
    """Whether arrays of this dtype hold numbers. Keys and the tangents of integers do not."""
    return isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0


def dependencies(recipes: Sequence[Recipe], given: Container[Recipe] = ()) -> list[Recipe]:
    """The recipes and all that they need, each after its own inputs. The `given` need nothing."""
    ordered: dict[Recipe, None] = {}
    pending = list(reversed(recipes))
    while pending:
        inputs = () if pending[-1] in given else pending[-1].inputs
        if missing := [source for source in inputs if source not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def evaluate(recipe: Recipe) -> np.ndarray:
    """The constant's value. NumPy computes it where it can, which saves a compilation."""
    needed = dependencies([recipe], _kept)
    done = {each: _kept[each] for each in needed if each in _kept}
    missing = [each for each in needed if each not in done]
    if all(map(_suits_numpy, missing)):
        done |= _stored_arrays(missing)
        for each in missing:
            if op := each.op:
                operands = [done[source] for source in each.inputs]
                done[each] = apply_in_numpy(op.kind, op.params, operands, each.dtype)
    else:
        done[recipe] = evaluate_in_xla([recipe])[0]
    for each in missing:
        if each.op and each in done and math.prod(each.shape) <= _LARGEST_KEPT:
            _kept[each] = done[each].copy()  # a view would keep a large array alive
    return done[recipe]


def evaluate_in_xla(recipes: Sequence[Recipe]) -> list[np.ndarray]:
    """The constants' values, from one executable, so that they round as the user's function does.

    For that, scalars must stay literals: XLA divides by one with a reciprocal.
    """
    needed = dependencies([recipe for recipe in recipes if recipe.op])
    stored = _stored_arrays([*needed, *recipes])
    large = [each for each in needed if each.op is None and each.shape]
    computed = [recipe for recipe in recipes if recipe.op]

    def fold(arrays: Sequence[jax.Array]) -> list[ArrayLike]:
        done: dict[Recipe, ArrayLike] = {**stored, **dict(zip(large, arrays, strict=True))}

        @functools.cache
        def results(op: Operation, inputs: tuple[Recipe, ...]) -> Sequence[ArrayLike]:
            operands = [done[source] for source in inputs]
            return operands if op.kind in IDENTITIES else op.emit(*operands)

        for each in needed:
            if each.op:
                done[each] = results(each.op, each.inputs)[each.index]
        return [done[recipe] for recipe in computed]

    found = {}
    if computed:
        with jax.core.eval_context(), no_mesh(), jax.disable_jit(False):
            values = jax.jit(fold)([stored[each] for each in large])
        found = dict(zip(computed, map(np.asarray, values), strict=True))
    return [found[recipe] if recipe.op else stored[recipe] for recipe in recipes]


def apply_in_numpy(
    kind: str, params: Mapping[str, Any], operands: Sequence[np.ndarray], dtype: np.dtype
) -> np.ndarray:
    """Applies a primitive from one of the `NUMPY_` tables, and casts to `dtype`."""
    function = NUMPY_ELEMENTWISE.get(kind) or NUMPY_MOVEMENT.get(kind) or NUMPY_REDUCTIONS[kind]
    with np.errstate(all="ignore"):
        return np.asarray(function(*operands, **params)).astype(dtype, copy=False)


def _stored_arrays(recipes: Sequence[Recipe]) -> dict[Recipe, np.ndarray]:
    return {each: np.asarray(each.array, each.dtype) for each in recipes if each.op is None}


def _suits_numpy(recipe: Recipe) -> bool:
    if recipe.op is None or recipe.op.kind in NUMPY_MOVEMENT or recipe.op.kind in IDENTITIES:
        return True
    if recipe.op.kind in NUMPY_REDUCTIONS:
        return recipe.dtype in (np.float32, np.float64)
    # NumPy divides and converts integers differently.
    return recipe.op.kind in NUMPY_ELEMENTWISE and not jnp.issubdtype(recipe.dtype, jnp.integer)
