"""One run of a GPU kernel, and a list of them as the handlers read it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from acl_jax.backends.abi.plan import ceil_div, encode
from acl_jax.backends.gpu.program import Program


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


def encode_launches(
    launches: Sequence[Launch], key: Callable[[Launch], Any], numbers: Mapping[int, int]
) -> list[Any]:
    """As `lowering/common/launch_list.h` reads them. `numbers` is keyed by a buffer's `id`."""
    words: list[Any] = [len(launches)]
    for launch in launches:
        buffers, fields = [numbers[id(item)] for item in launch.buffers], encode(launch.plan)
        words += [key(launch), launch.groups, launch.group, len(buffers), buffers]
        words += [len(fields), fields.tobytes()]
    return words
