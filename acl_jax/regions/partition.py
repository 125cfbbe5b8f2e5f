"""Decides which steps run together in a region, and which are left to XLA."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence

from acl_jax.regions.steps import Step, Variable


def partition(
    steps: Sequence[Step],
    can_join: Callable[[Step], bool],
    via_xla: Collection[tuple[Step, Variable]] = (),
) -> list[list[Step]]:
    """Groups steps into as few stages as their order allows: even ones are XLA's, odd ones regions.

    `can_join` says whether a region can run a step that has no job. For each step and operand in
    `via_xla`, the step does not share a region with whatever makes the operand.
    """
    glue = {step for step in steps if step.job is None and can_join(step)}
    movable = {step for step in glue if not step.request.operator}  # either side may run these
    stage: dict[Step, int] = {}
    ready: dict[Variable, int] = collections.defaultdict(int)
    for step in steps:
        earliest = max(
            (ready[x] + ((step, x) in via_xla and ready[x] % 2) for x in step.inputs), default=0
        )
        needs_region = step.job is not None or step in glue
        stage[step] = earliest if step in movable else earliest + (earliest % 2 != needs_region)
        ready.update(dict.fromkeys(step.outputs, stage[step]))

    # Glue has followed its operands. What only prepares a region's inputs now joins that region.
    first_use: dict[Variable, int] = {}
    for step in reversed(steps):
        due = min((first_use[x] for x in step.outputs if x in first_use), default=0)
        if step in movable and stage[step] % 2 == 0 and due % 2 == 1:
            stage[step] = due
        for x in step.inputs:
            first_use[x] = min(first_use.get(x, stage[step]), stage[step])

    stages: list[list[Step]] = [[] for _ in range(max(stage.values(), default=0) + 1)]
    for step in steps:
        stages[stage[step]].append(step)
    return stages
