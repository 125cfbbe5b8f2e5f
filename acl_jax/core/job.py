"""What one custom call does on a GPU: a list of launches over buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, encode
from acl_jax.backends.gpu.program import Program
from acl_jax.core.call import Call, Operand


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Device memory. One that is neither an input nor an output starts with arbitrary contents."""

    nbytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """One kernel over `items` work-items, rounded up to whole work-groups.

    A buffer is one of the call's operands, a constant table, or a `Buffer` of scratch memory.
    `group` is left out unless the kernel depends on the size of its work-group.
    """

    program: Program
    kernel: str
    items: int
    buffers: Sequence[Any]
    plan: Mapping[str, Any]
    group: int | None = None

    def replace(self, **changes: Any) -> Launch:
        return dataclasses.replace(self, **changes)

    @property
    def groups(self) -> int:
        return ceil_div(self.items, self.group or 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """Launches over `Buffer`s and tables. An output that is also an input is written in place."""

    launches: Sequence[Launch]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]

    @classmethod
    def of(cls, call: Call, launches: Sequence[Launch]) -> tuple[Job, list[Any]]:
        """An operator's job, and the arrays for its inputs."""
        arrays: dict[Buffer, Any] = {}
        known: dict[int, Buffer] = {}

        def resolved(item: Any) -> Any:
            if not isinstance(item, Operand):
                return item
            if item.value is not None:
                return item.value
            whole = item.whole
            if id(whole) not in known:
                known[id(whole)] = Buffer(whole.size * whole.dtype.itemsize)
                if item.array is not None:
                    arrays[known[id(whole)]] = whole
            return known[id(whole)]

        steps = [each.replace(buffers=list(map(resolved, each.buffers))) for each in launches]
        outputs = list(map(resolved, call.results))
        return cls(steps, list(arrays), outputs), list(arrays.values())

    @property
    def tables(self) -> list[np.ndarray]:
        used = (item for launch in self.launches for item in launch.buffers)
        return list({id(item): item for item in used if isinstance(item, np.ndarray)}.values())

    @property
    def aliases(self) -> dict[int, int]:
        """For each input that is written in place, the output that it becomes."""
        return {self.inputs.index(b): i for i, b in enumerate(self.outputs) if b in self.inputs}

    def arena(self) -> tuple[list[int], dict[Buffer, int]]:
        """The sizes of the slots that hold the temporaries, and the slot of each.

        Temporaries that are never in use together share a slot. The largest are placed first.
        """
        spans: dict[Buffer, tuple[int, int]] = {}
        outer = {*self.inputs, *self.outputs}
        for index, launch in enumerate(self.launches):
            for item in launch.buffers:
                if isinstance(item, Buffer) and item not in outer:
                    spans[item] = spans.get(item, (index,))[0], index
        sizes: list[int] = []
        busy: list[int] = []  # for each slot, a bit for each launch
        slots = {}
        for buffer in sorted(spans, key=lambda each: -each.nbytes):
            needed = (2 << spans[buffer][1]) - (1 << spans[buffer][0])
            slot = next((i for i, bits in enumerate(busy) if not bits & needed), len(busy))
            if slot == len(busy):
                sizes.append(max(buffer.nbytes, 1))
                busy.append(0)
            busy[slot] |= needed
            slots[buffer] = slot
        return sizes, slots

    def encoded(self, key: Callable[[Launch], Any], numbers: Mapping[int, int]) -> list[Any]:
        """The launches as `lowering/common/launch_list.h` reads them. `numbers` is keyed by `id`."""
        words: list[Any] = [len(self.launches)]
        for launch in self.launches:
            buffers, fields = [numbers[id(item)] for item in launch.buffers], encode(launch.plan)
            words += [key(launch), launch.groups, launch.group, len(buffers), buffers]
            words += [len(fields), fields.tobytes()]
        return words
