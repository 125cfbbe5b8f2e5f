"""The `cpu` back end itself, and how a planner emits a custom call."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from acl_jax.backends.abi import native
from acl_jax.backends.abi.held import Held, is_worth_holding
from acl_jax.backends.abi.plan import encode
from acl_jax.backends.abi.seal import sealed
from acl_jax.backends.cpu import isa
from acl_jax.core.backend import Backend, Device, Implementation
from acl_jax.core.call import Call, Operand, buffer_types
from acl_jax.errors import BackendError
from acl_jax.tensor.limits import require_memory

_ANY_MACHINE = 2**40  # bytes; less may be meant for a larger machine than the one that compiles


class _Cpu(Backend):
    plain_lax = "xla"

    def devices(self) -> list[Device]:
        return [
            Device(f"cpu:{name}", f"{platform.machine()}, {threads()} threads, {name}", "cpu")
            for name in reversed(isa.allowed())
        ]

    def resolve(self, request: str) -> str:
        return isa.resolve(request)

    def run(self, implementation: Implementation, call: Call) -> Any:
        # XLA would refuse it too, but only after tables in proportion to it had been planned.
        require_memory("this call", call.result.shape, call.result.dtype, _ANY_MACHINE)
        return super().run(implementation, call)


CPU = _Cpu("cpu", platform="cpu")
native.register_targets(
    [f"acl_cpu_{name}" for name in isa.kernel_names()],
    instantiate="acl_cpu_instantiate",
    execute="acl_cpu_handler",
)
for _name in isa.supported():
    isa.load(_name)  # a program from the persistent cache runs without being planned


def threads() -> int:
    """The size of XLA's pool. It only guides how work is cut up; any pool runs any plan."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def isa_of(call: Call) -> isa.Isa:
    return isa.load(call.device)


def launch(
    call: Call,
    kernel: str,
    plan: Mapping[str, Any],
    inputs: Sequence[Any],
    results: Sequence[Operand] | None = None,
) -> Any:
    """Emits a custom call whose kernel gets the buffers of `inputs`, then those of `results`.

    `plan` holds the fields of the kernel's struct, in order. An input that is None becomes a
    null pointer. A result that has an array is written in place. Results default to the call's.
    """
    results = call.results if results is None else results
    held = {}
    for index, array in enumerate(inputs):
        if call.keep is not None and is_worth_holding(array):
            call.keep(constant := Held(array))
            held[index] = constant.digest
    inputs = [None if index in held else array for index, array in enumerate(inputs)]
    arrays = [array for array in inputs if array is not None]
    aliases = {}
    for index, result in enumerate(results):
        if result.array is not None:
            if not any(array is result.array for array in arrays):
                arrays.append(result.array)
            aliases[next(i for i, a in enumerate(arrays) if a is result.array)] = index
    header = {
        "isa": isa_of(call).index,
        "inputs": len(inputs),
        "absent": sum(1 << i for i, array in enumerate(inputs) if array is None),
        "in_place": sum(1 << index for index in aliases.values()),
    }
    outputs = jax.ffi.ffi_call(
        f"acl_cpu_{kernel}",
        buffer_types(results),
        input_output_aliases=aliases,
    )(*arrays, **sealed(encode([header, plan]), encode(held.items()), kernel=kernel))
    return outputs[0] if len(outputs) == 1 else outputs


def run_now(call: Call, kernel: str, plan: Mapping[str, Any], arrays: Sequence[np.ndarray]) -> None:
    """Runs a kernel on dense NumPy arrays, results included, while the program is being lowered."""
    words = encode(plan)
    buffers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    arguments = (kernel.encode(), ctypes.c_void_p(words.ctypes.data), len(words), buffers)
    if not native.handlers().acl_cpu_run(isa_of(call).index, *arguments):
        raise BackendError(f"the cpu kernel {kernel} is out of memory, or from another build")


def scratch(nbytes: int) -> Operand:
    """Memory that all threads of one kernel share. XLA provides it, as one more result."""
    return Operand.fresh((max(nbytes, 1),), np.uint8)
