"""The planner contract: a planner returns launches, and one custom call runs a list of them."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.backend import Backend, Implementation
from acl_jax.core.call import Call, Operand, buffer_types
from acl_jax.core.naming import label_for


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for launches. A temporary one starts with arbitrary contents."""

    nbytes: int


class Launch(Protocol):
    """One run of a kernel. Each back end has its own kind, with the kernel's name and plan."""

    @property
    def kernel(self) -> str: ...

    @property
    def buffers(self) -> Sequence[Any]:
        """Each is one of the call's `Operand`s, a NumPy table, a `Buffer`, or None if unused."""

    def replace(self, **changes: Any) -> Self: ...


_LaunchT = TypeVar("_LaunchT", bound=Launch)
# Keeps an object alive until the program is compiled. None if the plan must stand alone.
Keep = Callable[[Any], None] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Job(Generic[_LaunchT]):
    """Launches over `Buffer`s and tables. An output that is also an input is written in place."""

    launches: Sequence[_LaunchT]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    operators: int = 1  # how many were joined to make it

    @classmethod
    def of(cls, call: Call, launches: Sequence[_LaunchT]) -> tuple[Job[_LaunchT], list[Any]]:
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

        label = label_for(call)
        steps = [
            each.replace(buffers=list(map(resolved, each.buffers)), label=label)
            for each in launches
        ]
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

    def output_types(self, call: Call) -> list[jax.ShapeDtypeStruct]:
        """The first is bfloat16 if the job itself rounds it, as `call.is_rounded` allows."""
        first, *others = buffer_types(call.results)
        is_half = call.is_rounded and self.outputs[0].nbytes < call.result.nbytes
        return [jax.ShapeDtypeStruct(first.shape, jnp.bfloat16) if is_half else first, *others]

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


class JobBackend(Backend):
    """A back end whose custom call runs a `Job`: one operator's, or that of several joined."""

    @abc.abstractmethod
    def job(self, call: Call) -> tuple[Job, list[Any]]:
        """Plans an operator. Returns its job, and the arrays for the job's inputs."""

    @abc.abstractmethod
    def emit(
        self, device: str, job: Job, arrays: Sequence[Any], results: Sequence[Any], keep: Keep
    ) -> list[jax.Array]:
        """The custom call that runs `job` on `arrays`. `results` are its outputs' types."""

    def run(self, implementation: Implementation, call: Call) -> Any:
        job, arrays = self.job(call)
        return self.emit(call.device, job, arrays, job.output_types(call), call.keep)
