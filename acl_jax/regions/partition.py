"""Deals steps out to stages that take turns: even ones are XLA's, and odd ones are regions."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from acl_jax.backends.gpu.glue.translation import objection
from acl_jax.regions.steps import Step, Variable


def divided(steps: Sequence[Step]) -> list[list[Step]]:
    """As few stages as the dependencies allow."""
    glue = {step for step in steps if step.job is None and objection(step) is None}
    free = {step for step in glue if not step.request.operator}  # either side may run these
    stage: dict[Step, int] = {}
    ready: dict[Variable, int] = collections.defaultdict(int)
    for step in steps:
        earliest = max((ready[x] for x in step.inputs), default=0)
        is_on_device = step.job is not None or step in glue
        stage[step] = earliest if step in free else earliest + (earliest % 2 != is_on_device)
        ready.update(dict.fromkeys(step.outputs, stage[step]))

    # Glue has followed its operands. What only prepares a region's inputs now joins that region.
    first_use: dict[Variable, int] = {}
    for step in reversed(steps):
        due = min((first_use[x] for x in step.outputs if x in first_use), default=0)
        if step in free and stage[step] % 2 == 0 and due % 2 == 1:
            stage[step] = due
        for x in step.inputs:
            first_use[x] = min(first_use.get(x, stage[step]), stage[step])

    stages: list[list[Step]] = [[] for _ in range(max(stage.values(), default=0) + 1)]
    for step in steps:
        stages[stage[step]].append(step)
    return stages
