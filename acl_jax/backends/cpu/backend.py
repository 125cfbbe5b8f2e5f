"""The `cpu` back end: turns a job into the custom call that `lowering/cpu/handler.cc` runs.

XLA owns all of a call's memory but its large constants. Temporaries are parts of one more result,
and the small tables are parts of one constant.
"""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import os
import platform
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from acl_jax.backends.abi import native
from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.held import WORTH_HOLDING, Held, is_worth_holding
from acl_jax.backends.abi.plan import as_bytes, round_up
from acl_jax.backends.abi.seal import sealed
from acl_jax.backends.cpu import isa, temporaries
from acl_jax.backends.cpu.encoding import Location, encode_job
from acl_jax.backends.cpu.launch import Banded, Launch
from acl_jax.backends.cpu.mapping import repeat_job
from acl_jax.core.backend import Device
from acl_jax.core.call import Call, Operand
from acl_jax.core.job import Job, JobBackend, Keep
from acl_jax.core.naming import tag_for
from acl_jax.errors import BackendError
from acl_jax.tensor.limits import require_memory

_ANY_MACHINE = 2**40  # bytes; less may be meant for a larger machine than the one that compiles
_ALIGNMENT = 64  # bytes: a cache line, and the widest vector
_SEVERAL = "layers"  # names a call that computes more than one tensor of a model

_Fusion = Callable[[Launch, Launch], Launch | None]


class _Cpu(JobBackend):
    plain_lax = "xla"
    runs_mapped = (
        "conv2d",
        "conv2d_input_adjoint",
        "conv2d_weight_adjoint",
        "conv3d",
        "conv3d_input_adjoint",
        "conv3d_weight_adjoint",
        "conv2d_rescaled",
        "rescale",
    )

    def __init__(self) -> None:
        super().__init__("cpu", platform="cpu")
        self._fusions: dict[str, _Fusion] = {}

    def fuses(self, kernel: str) -> Callable[[_Fusion], _Fusion]:
        """Registers how a launch of `kernel` becomes part of the one before, or None if it cannot.

        It is asked where those two are all that use the second's first buffer.
        """
        return lambda fusion: self._fusions.setdefault(kernel, fusion)

    def fuse(self, job: Job) -> Job:
        uses, launches = temporaries.count_uses(job), list[Any]()
        for launch in job.launches:
            fusion = self._fusions.get(launch.kernel) if launches else None
            if (
                fusion
                and uses[id(launch.buffers[0])] == 2
                and (fused := fusion(launches[-1], launch))
            ):
                launches[-1] = fused
            else:
                launches.append(launch)
        return dataclasses.replace(job, launches=launches)

    def devices(self) -> list[Device]:
        return [
            Device(f"cpu:{name}", f"{platform.machine()}, {threads()} threads, {name}", "cpu")
            for name in reversed(isa.allowed())
        ]

    def resolve(self, request: str) -> str:
        return isa.resolve(request)

    def job(self, call: Call) -> tuple[Job[Launch | Banded], list[Any]]:
        # XLA would refuse it too, but only after tables in proportion to it had been planned.
        require_memory("this call", call.result.shape, call.result.dtype, _ANY_MACHINE)
        job, arrays = Job.of(call, self.implementations[call.name].plan(call))
        return temporaries.spare_casts(call, job, arrays)

    def run_mapped(self, call: Call, mapped: Collection[Operand], members: int) -> list[jax.Array]:
        job, arrays = self.job(call)
        stacks = {id(operand.array) for operand in mapped}
        inputs = [each for each, x in zip(job.inputs, arrays, strict=True) if id(x) in stacks]
        results = [jax.ShapeDtypeStruct((members, *r.shape), r.dtype) for r in call.results]
        repeated = repeat_job(job, inputs, members, threads())
        return self.emit(call.device, repeated, arrays, results, call.keep)

    def emit(
        self, device: str, job: Job, arrays: Sequence[Any], results: Sequence[Any], keep: Keep
    ) -> list[jax.Array]:
        job = temporaries.overwrite_residuals(temporaries.narrow(self.fuse(job)))
        arguments, types, digests = list(arrays), list(results), list[int]()
        locations = {
            id(buffer): Location(owner, number, 0, buffer.nbytes)
            for owner, buffers in (("argument", job.inputs), ("result", job.outputs))
            for number, buffer in enumerate(buffers)
        }
        for constant, offsets in _gather_tables(job.tables):
            owner, number = "argument", len(arguments)
            if keep is not None and is_worth_holding(constant):
                owner, number = "held", len(digests)
                keep(held := Held(constant))
                digests.append(held.digest)
            else:
                arguments.append(constant)
            for table, offset in offsets:
                locations[id(table)] = Location(owner, number, offset, table.nbytes)

        sizes, slots = job.arena()
        starts = _lay_out(sizes)
        for buffer, slot in slots.items():
            locations[id(buffer)] = Location("result", len(types), starts[slot], buffer.nbytes)
        if sizes:
            types.append(jax.ShapeDtypeStruct((starts[-1],), np.uint8))

        plan = encode_job(
            device, job.launches, locations, job.aliases.values(), tag_for(job.launches)
        )
        name = _SEVERAL if job.operators > 1 else job.launches[-1].kernel
        call = jax.ffi.ffi_call(f"acl_cpu_{name}", types, input_output_aliases=job.aliases)
        pins = np.array(list(enumerate(digests)), np.int64).ravel()
        return list(call(*arguments, **sealed(plan, pins)))[: len(results)]


def _lay_out(sizes: Iterable[int]) -> list[int]:
    """Where aligned pieces of these sizes start, and last where they end."""
    return [0, *itertools.accumulate(round_up(size, _ALIGNMENT) for size in sizes)]


def _gather_tables(
    tables: Sequence[np.ndarray],
) -> list[tuple[np.ndarray, list[tuple[np.ndarray, int]]]]:
    """Constants, each with the tables in it and their offsets. The small tables share one."""
    constants = [(as_bytes(each), [(each, 0)]) for each in tables if each.nbytes >= WORTH_HOLDING]
    if small := [each for each in tables if each.nbytes < WORTH_HOLDING]:
        *starts, end = _lay_out(each.nbytes for each in small)
        joined = np.zeros(max(end, 1), np.uint8)
        for table, start in zip(small, starts, strict=True):
            joined[start : start + table.nbytes] = as_bytes(table)
        constants.append((joined, list(zip(small, starts, strict=True))))
    return constants


CPU = _Cpu()
native.register_targets(
    [f"acl_cpu_{name}" for name in (*isa.kernel_names(), Banded.kernel, _SEVERAL)],
    instantiate="acl_cpu_instantiate",
    execute="acl_cpu_handler",
)
for _name in isa.supported():
    isa.load(_name)  # an executable from the persistent cache runs without being planned


def threads() -> int:
    """The size of XLA's pool. It only guides how work is cut up; any pool runs any plan."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def isa_of(call: Call) -> isa.Isa:
    return isa.load(call.device)


def run_now(call: Call, kernel: str, plan: Fields, arrays: Sequence[np.ndarray]) -> None:
    """Runs a kernel on distinct, dense NumPy arrays while the call is being lowered.

    The last of them is its result.
    """
    locations = {
        id(array): Location("result" if array is arrays[-1] else "argument", i, 0, array.nbytes)
        for i, array in enumerate(arrays)
    }
    words = encode_job(call.device, [Launch(kernel, plan, arrays)], locations)
    if not run_words(words, arrays):
        raise BackendError(f"the cpu kernel {kernel} is out of memory, or from another build")


def run_words(words: np.ndarray, arrays: Sequence[np.ndarray]) -> bool:
    """Runs an encoded job on this thread, with an array for each memory. Says whether it ran."""
    addresses = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    return bool(native.handlers().acl_cpu_run(words.ctypes.data, addresses))
