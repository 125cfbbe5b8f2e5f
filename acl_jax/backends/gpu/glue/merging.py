"""Merges the formulas that read the same arrays, so that one launch stores or reduces them all."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Hashable, Sequence

from acl_jax.backends.gpu.glue.programs import fits_together, together
from acl_jax.backends.gpu.glue.reductions import Reduction
from acl_jax.core.job import Buffer, Launch
from acl_jax.regions.formula import Formula

_MOST_REDUCED = 4  # formulas in one launch; each takes local memory
_CANDIDATES = 4  # earlier tasks that are tried for each array, which bounds the time


@dataclasses.dataclass(eq=False)
class Task:
    """Formulas of one shape, each for a new buffer: as they are, or else reduced."""

    formulas: dict[Buffer, Formula]
    reduction: Reduction | None = None
    position: int = 0
    can_wait: bool = True  # nothing has read its results or overwritten its operands yet

    @property
    def formula(self) -> Formula:
        return together(list(self.formulas.values()))

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.formulas.values())).shape


def merge(work: Sequence[Launch | Task], outputs: Collection[Buffer]) -> list[Launch | Task]:
    """The same work in fewer tasks. A launch is taken to read and to write all of its buffers."""
    merger, placed = _Merger(), dict[int, Launch | Task]()
    for position, each in enumerate(work):
        if isinstance(each, Task):
            each.position = position
            merger.add(each)
        else:
            placed[position] = each
            merger.touch([x for x in each.buffers if isinstance(x, Buffer)], position)
    needed = {*outputs, *merger.touched, *merger.readers}
    for task in merger.tasks:
        task.formulas = {buffer: x for buffer, x in task.formulas.items() if buffer in needed}
        placed |= {task.position: task} if task.formulas else {}
    return [placed[position] for position in sorted(placed)]


class _Merger:
    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.touched: dict[Buffer, int] = {}  # the position of the last launch that has it
        self.writers: dict[Buffer, Task] = {}
        self.readers: dict[Buffer, list[Task]] = collections.defaultdict(list)
        self.related: dict[Hashable, dict[Task, None]] = collections.defaultdict(dict)

    def touch(self, buffers: Sequence[Buffer], position: int) -> None:
        for buffer in buffers:
            self.touched[buffer] = position
            for task in (*self.readers.get(buffer, ()), self.writers.pop(buffer, None)):
                if task:
                    task.can_wait = False

    def add(self, task: Task) -> None:
        ((result, formula),) = task.formulas.items()
        # A smaller array, such as a learning rate, is no reason to go together.
        whole = [
            a.buffer
            for a in formula.accesses
            if a.buffer and a.buffer.nbytes >= formula.size * a.dtype.itemsize
        ]
        writers = [self.writers[buffer] for buffer in whole if buffer in self.writers]
        links = [(task.reduction, formula.size, self.writers.get(x, x)) for x in whole]
        others = [*writers, *(x for link in links for x in list(self.related[link])[-_CANDIDATES:])]
        home = next((x for x in dict.fromkeys(others) if self._join(x, task)), task)
        self.tasks += [task] * (home is task)
        for buffer in home.formulas[result].reads:
            self.readers[buffer].append(home)
            if buffer in self.writers:
                self.writers[buffer].can_wait = False
        self.writers[result] = home
        for link in links:
            self.related[link][home] = None

    def _join(self, home: Task, task: Task) -> bool:
        """Adds the task to an earlier one, which waits for it if it has to and can."""
        ((result, given),) = task.formulas.items()
        is_alike = home.reduction == task.reduction and given.size == math.prod(home.shape)
        if not is_alike or not (formula := given.reshape(home.shape)):
            return False
        if not task.reduction:
            current = {x: own for x, own in home.formulas.items() if self.writers.get(x) is home}
            formula = formula.without_reading(current)
        elif len(home.formulas) == _MOST_REDUCED:
            return False
        reads, joint = formula.reads, [*home.formulas.values(), formula]
        ready = (
            self.writers[x].position if x in self.writers else self.touched.get(x, -1)
            for x in reads
        )
        has_to_wait = max(ready, default=-1) >= home.position
        is_in_order = home.formulas.keys().isdisjoint(reads) and (home.can_wait or not has_to_wait)
        if not is_in_order or not fits_together(joint):
            return False
        home.formulas[result] = formula
        home.position = task.position if has_to_wait else home.position
        return True
