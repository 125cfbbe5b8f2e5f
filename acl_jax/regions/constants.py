"""The steps that depend on no argument. What a region reads of them is computed while compiling."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from acl_jax.backends.gpu.glue.translation import IDENTITIES, has_rule, objection
from acl_jax.core.sharding import no_mesh
from acl_jax.regions.steps import Step, Variable, is_plain, needed, without_sharding

# Besides glue. Others may be slow, or may have to run on each call, as a callback does.
_FOLDED = ("gather", "cumsum", "sort", "reduce_window_sum")
# Glue that takes a launch of its own.
_STORING = ("concatenate", "stack", "pad", "tile", "dot_general")


class Constants:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps: dict[Step, None] = {}
        # For each constant, the size of the largest stored array that it is made from.
        self._stored: dict[Variable, int] = {}
        self._lazy: set[Step] = set()
        for step in steps:
            self._stored.update((x, x.size) for x in step.inputs if x.value is not None)
            if step.job is None and all(x in self._stored for x in step.inputs):
                self._add(step)

    def _add(self, step: Step) -> None:
        has_numbers = all(is_plain(x.dtype) for x in (*step.inputs, *step.outputs))
        if not has_numbers or not (has_rule(step) or step.name in _FOLDED):
            return
        stored = max((self._stored[x] for x in step.inputs), default=1)
        largest = max(x.size for x in step.outputs)
        if largest > stored and step.name not in _STORING and objection(step) is None:
            self._lazy.add(step)  # a broadcast costs less than a table of it
        self.steps[step] = None
        self._stored.update(dict.fromkeys(step.outputs, stored if step in self._lazy else largest))

    def __contains__(self, x: Variable) -> bool:
        return x in self._stored

    def behind(self, steps: Sequence[Step]) -> tuple[list[Step], dict[Variable, np.ndarray]]:
        """The steps with those that they need as glue, and the values of their constants."""
        lazy = [step for step in self.steps if step in self._lazy]
        whole = [*needed(lazy, (x for step in steps for x in step.inputs)), *steps]
        made = {x for step in whole for x in step.outputs}
        read = dict.fromkeys(x for step in whole for x in step.inputs)
        return whole, self._evaluated(x for x in read if x in self and x not in made)

    def _evaluated(self, variables: Iterable[Variable]) -> dict[Variable, np.ndarray]:
        wanted = list(variables)
        values = {x: np.asarray(x.value, x.dtype) for x in wanted if x.value is not None}
        if not (computed := [x for x in wanted if x not in values]):
            return values
        steps = needed(list(self.steps), computed)
        read = dict.fromkeys(x for step in steps for x in step.inputs if x.value is not None)
        large = [x for x in read if x.shape]

        def program(arrays: Sequence[Any]) -> list[Any]:
            known = {x: np.asarray(x.value, x.dtype) for x in read if not x.shape}
            known.update(zip(large, arrays, strict=True))
            for step in steps:
                results = _unsharded(step, [known[x] for x in step.inputs])
                known.update(zip(step.outputs, results, strict=True))
            return [known[x] for x in computed]

        with jax.core.eval_context(), no_mesh(), jax.disable_jit(False):
            results = jax.jit(program)([np.asarray(x.value, x.dtype) for x in large])
        return values | dict(zip(computed, map(np.asarray, results), strict=True))


def _unsharded(step: Step, arrays: list[Any]) -> list[Any]:
    if step.name in IDENTITIES:
        return arrays
    return step.bind(arrays, **without_sharding(step.params))
