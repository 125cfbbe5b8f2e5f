"""What a CPU planner returns: launches of the kernels in `kernels/cpu`, as data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.cpu.matrix_units import FLOAT32, Arithmetic
from acl_jax.core.call import Operand
from acl_jax.core.job import Buffer
from acl_jax.core.naming import Label

# An operand that is neither one of the call's nor a result of it is a temporary, as a `Buffer` is.
Memory = Operand | Buffer | np.ndarray | None


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """One kernel, spread over the threads. A buffer that is None becomes a null pointer."""

    kernel: str
    plan: Fields
    buffers: Sequence[Memory]
    arithmetic: Arithmetic = FLOAT32  # as the plan has it, for reports
    label: Label | None = None
    # What temporaries.py may do, by the numbers of the buffers.
    halves: Mapping[int, str] = dataclasses.field(default_factory=dict)  # with their dtypes' fields
    keeps_type: bool = False  # all of `halves` are bfloat16, or none is
    may_overwrite: tuple[int, int] | None = None  # a residual, and a result of the same layout

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


class Place(NamedTuple):
    """Where a buffer of a `BandLaunch` starts, in bytes. By default it is a null pointer.

    It is in the thread's own "bands", or in the buffer of the `Banded` that has this number.
    """

    within: int | Literal["bands"] | None = None
    offset: int = 0
    image_stride: int = 0


class BandLaunch(NamedTuple):
    kernel: str
    plan: Fields
    places: Sequence[Place]


@dataclasses.dataclass(frozen=True, eq=False)
class Banded:
    """Lists of launches. One thread runs a whole list on one image, in its own `band_bytes`.

    With no `images` there is one list, and each of its launches is spread over the threads.
    """

    lists: Sequence[Sequence[BandLaunch]]
    images: int
    band_bytes: int
    buffers: Sequence[Memory]
    kernel: str = "chain"  # as reports and profiles name it
    label: Label | None = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


Launches = list[Launch | Banded]
