"""Writes the instructions that `lowering/runtime/executable.h` runs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

import numpy as np

from acl_jax.backends.abi.plan import as_bytes
from acl_jax.backends.gpu.launch import Launch
from acl_jax.core.job import Buffer, Job
from acl_jax.device.host import HostWork

Op = enum.IntEnum("Op", "ALLOCATE FREE SHARE OWN LAUNCH JUMP BRANCH COUNT REPEAT HOST", start=0)


class Place:
    """A slot that holds an array, or a position in the code. Each is numbered at the end."""


_Words = Sequence[int | Place]


class Code:
    """Instructions in the making. Each method that takes `operands` leaves those slots empty."""

    def __init__(self, arguments: int) -> None:
        self.arguments = [Place() for _ in range(arguments)]
        self.host_work: list[HostWork] = []
        self.launches: list[Launch] = []
        self._tables: dict[int, tuple[Place, np.ndarray]] = {}
        self._instructions: list[tuple[Op, _Words, _Words | Launch]] = []
        self._labels: dict[Place, int] = {}
        self._counters = 0

    def add(self, op: Op, first: _Words, second: _Words | Launch = ()) -> None:
        self._instructions.append((op, first, second))

    def mark(self, label: Place) -> None:
        self._labels[label] = len(self._instructions)

    def table(self, array: np.ndarray) -> Place:
        return self._tables.setdefault(id(array), (Place(), array))[0]

    @property
    def tables(self) -> list[np.ndarray]:
        return [as_bytes(array) for _, array in self._tables.values()]

    def counter(self, turns: int) -> int:
        self.add(Op.COUNT, [self._counters, turns])
        self._counters += 1
        return self._counters - 1

    def share(self, slots: Sequence[Place]) -> list[Place]:
        """New slots with the same arrays."""
        targets = [Place() for _ in slots]
        self.add(Op.SHARE, targets, slots)
        return targets

    def move(self, targets: Sequence[Place], operands: Sequence[Place]) -> None:
        self.add(Op.SHARE, targets, operands)
        self.free(operands)

    def free(self, operands: Sequence[Place]) -> None:
        if operands:
            self.add(Op.FREE, operands)

    def run_job(self, job: Job, operands: Sequence[Place]) -> list[Place]:
        """A buffer has memory only from the first launch that uses it to the last."""
        slots = dict(zip(job.inputs, operands, strict=True))
        last = {id(item): launch for launch in job.launches for item in launch.buffers}
        outputs = set(job.outputs)

        def slot_of(item: Buffer | np.ndarray) -> Place:
            if isinstance(item, np.ndarray):
                return self.table(item)
            if item not in slots:
                slots[item] = Place()
                self.add(Op.ALLOCATE, [slots[item], max(item.nbytes, 1)])
            return slots[item]

        for index in job.aliases:
            self.add(Op.OWN, [operands[index], job.inputs[index].nbytes])
        for launch in job.launches:
            self.add(Op.LAUNCH, list(map(slot_of, launch.buffers)), launch)
            buffers = (item for item in launch.buffers if isinstance(item, Buffer))
            self.free([slots[b] for b in buffers if last[id(b)] is launch and b not in outputs])
        self.launches += job.launches
        return list(map(slot_of, job.outputs))

    def run_on_host(self, work: HostWork, number: int, operands: Sequence[Place]) -> list[Place]:
        """`number` is the one under which the runtime will ask for it."""
        results, places = [Place() for _ in work.outputs], list[int | Place]()
        for slot, x in zip([*operands, *results], [*work.inputs, *work.outputs], strict=True):
            places += slot, x.nbytes
        self.add(Op.HOST, [number, len(operands)], places)
        self.host_work.append(work)
        self.free(operands)
        return results

    def words(self, results: Sequence[Place], key: Callable[[Launch], int]) -> list[int]:
        """`key` gives the runtime's number for a launch's kernel."""
        first_slots = [*self.arguments, *(slot for slot, _ in self._tables.values())]
        slots = {slot: number for number, slot in enumerate(first_slots)}

        def counted(words: _Words) -> list[int]:
            return [len(words), *map(number_of, words)]

        def number_of(word: int | Place) -> int:
            if not isinstance(word, Place):
                return word
            return (
                self._labels[word] if word in self._labels else slots.setdefault(word, len(slots))
            )

        words = [*counted(results), len(self._instructions)]
        for op, first, second in self._instructions:
            if isinstance(second, Launch):
                first = [key(second), second.groups, second.group or 1, *first]
                second = second.encode_plan().tolist()
            words += [op, *counted(first), *counted(second)]
        return [len(self.arguments), len(slots), self._counters, *words]
