"""What a planner knows about its device, and how it offers choices to the tuner."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

_T = TypeVar("_T")
SECTOR, LINE = 8, 32  # float32s in a GPU's smallest read from memory, and in a cache line
_ITEMS_PER_UNIT = 2048  # the most that a compute unit of an H200 holds at once


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    units: int  # compute units, or multiprocessors
    largest_group: int
    local_bytes: int
    has_fast_local: bool  # local memory is a memory of its own, not a part of the global one
    is_cpu: bool
    has_many_registers: bool  # 255 for an item, as on NVIDIA's GPUs
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    offered: dict[str, list[str]] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def resident_items(self) -> int:
        """How many items fill the device."""
        return _ITEMS_PER_UNIT * self.units

    def replace(self, **changes: int | Mapping[str, str]) -> Target:
        """A copy with these fields changed, to which nothing has been offered yet."""
        return dataclasses.replace(self, offered={}, **changes)  # type: ignore[arg-type]

    def choose(self, name: str, candidates: Sequence[_T]) -> _T:
        """The tuned candidate, or else the first. List them best first, each with its own `str`.

        A stored setting only ever picks among the candidates, so a file cannot reach a kernel.
        """
        by_text = {str(candidate): candidate for candidate in candidates}
        self.offered[name] = list(by_text)
        return by_text.get(self.settings.get(name, ""), candidates[0])
