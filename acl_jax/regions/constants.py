"""Finds the steps that depend on no argument, so that a region can hold their results as tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from acl_jax.ir.dead_code import remove_dead_code
from acl_jax.ir.folding import Operation, Recipe, evaluate_in_xla, is_numeric
from acl_jax.ir.primitives import FOLDABLE_WHILE_LOWERING, PLACEMENTS
from acl_jax.regions.steps import Step, Variable

# Glue that takes a launch of its own.
_STORING = (
    "concatenate",
    "stack",
    "pad",
    "tile",
    "dot_general",
    "cumsum",
    "sort",
    "reduce_window_sum",
)


class Constants:
    """The constant ones among some steps. `can_join` says whether a region could run a step."""

    def __init__(self, steps: Sequence[Step], can_join: Callable[[Step], bool]) -> None:
        self.steps: dict[Step, None] = {}
        self._recipes: dict[Variable, Recipe] = {}
        # For each constant, the size of the largest stored array that it is made from.
        self._stored: dict[Variable, int] = {}
        # Those that a region runs on each call, since a broadcast costs less than a table of it.
        self._unfolded: list[Step] = []
        for step in steps:
            for x in step.inputs:
                if x.value is not None and x not in self._recipes:
                    self._recipes[x], self._stored[x] = Recipe(x.shape, x.dtype, x.value), x.size
            if step.name in FOLDABLE_WHILE_LOWERING and self._recipes.keys() >= set(step.inputs):
                self._add(step, can_join)

    def _add(self, step: Step, can_join: Callable[[Step], bool]) -> None:
        if not step.emit or not all(is_numeric(x.dtype) for x in (*step.inputs, *step.outputs)):
            return
        self.steps[step] = None
        op = Operation(step.name, step.params, step.emit)
        inputs = tuple(self._recipes[x] for x in step.inputs)
        for index, x in enumerate(step.outputs):
            computed = Recipe(x.shape, x.dtype, None, op, inputs, index)
            self._recipes[x] = inputs[index] if step.name in PLACEMENTS else computed

        stored = max((self._stored[x] for x in step.inputs), default=1)
        largest = max(x.size for x in step.outputs)
        if largest > stored and step.name not in _STORING and can_join(step):
            self._unfolded.append(step)
            largest = stored
        self._stored.update(dict.fromkeys(step.outputs, largest))

    def fold_for(self, steps: Sequence[Step]) -> tuple[list[Step], dict[Variable, np.ndarray]]:
        """A region's steps after the constant ones that it runs too, and its tables' values."""
        whole = remove_dead_code(self._unfolded, (x for step in steps for x in step.inputs))
        whole += steps
        made = {x for step in whole for x in step.outputs}
        read = dict.fromkeys(x for step in whole for x in step.inputs)
        tables = [x for x in read if x in self._recipes and x not in made]
        values = evaluate_in_xla([self._recipes[x] for x in tables])
        return whole, dict(zip(tables, values, strict=True))
