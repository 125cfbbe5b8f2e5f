"""One run of a GPU kernel, and a list of them as the handlers read it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.program import Program, plan_structs
from acl_jax.core.call import Operand
from acl_jax.core.job import Buffer
from acl_jax.core.naming import Label

Argument = Operand | np.ndarray | Buffer


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """One kernel over `items` work-items, rounded up to whole work-groups.

    A buffer is one of the call's operands, a constant table, or a `Buffer` of scratch memory.
    `plan` has the fields of the kernel's last parameter, by name.
    `group` is left out unless the kernel depends on the size of its work-group.
    """

    program: Program
    kernel: str
    items: int
    buffers: Sequence[Argument]
    plan: Mapping[str, object]
    group: int | None = None
    label: Label | None = None

    def replace(self, **changes: object) -> Launch:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def encode_plan(self) -> np.ndarray:
        """The kernel's last argument, as int64 words."""
        struct = plan_structs(self.program.file)[self.kernel]
        return self.program.declarations().encode(struct, self.plan)

    @property
    def groups(self) -> int:
        return ceil_div(self.items, self.group or 1)


def encode_launches(
    launches: Sequence[Launch], key: Callable[[Launch], int], numbers: Mapping[int, int]
) -> list[object]:
    """The words that `lowering/common/launch_list.h` reads.

    `key` gives the handler's number for a launch's kernel, and `numbers` that for a buffer's `id`.
    """
    words: list[object] = [len(launches)]
    for launch in launches:
        buffers, fields = [numbers[id(item)] for item in launch.buffers], launch.encode_plan()
        words += [key(launch), launch.groups, launch.group, len(buffers), buffers]
        words += [len(fields), fields]
    return words
