"""The `opencl` back end itself. A planner returns `Launch`es, and they become one custom call."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from acl_jax.backends import native
from acl_jax.backends.opencl import devices
from acl_jax.backends.opencl.programs import Program, built_kernel
from acl_jax.backends.plan import encode, round_up
from acl_jax.core.backend import Backend, Device, Kernel
from acl_jax.core.call import Call, Operand

_GROUP = 128  # a multiple of every vendor's SIMD width; a kernel's own limit may lower it


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """One kernel over `items` work-items. A buffer is one of the call's operands, or a table."""

    program: Program
    kernel: str
    items: int
    buffers: Sequence[Operand | np.ndarray]
    plan: Mapping[str, Any]


def program(call: Call, file: str, **macros: int | str) -> Program:
    operands = [operand for operand in (*call.operands, *call.results) if operand is not None]
    largest = max((x if x.array is None else x.array).size for x in operands)
    # Padded positions and mirror periods reach twice a tensor's size.
    defaults = {"WIDE_INDEX": int(largest >= 2**29), "UNIT_BYTES": 1}
    return Program(file, tuple(sorted((defaults | macros).items())))


def widest_unit(element_bytes: int, counts: Sequence[int]) -> int:
    """How many adjacent elements one item can move, given counts that it has to divide."""
    return int(np.gcd.reduce([16 // element_bytes, *counts]))


class _OpenCL(Backend):
    def devices(self) -> list[Device]:
        driver = devices.driver()
        return [
            Device(
                f"opencl:{index}",
                devices.describe(device),
                "gpu" if device.type & driver.cl.device_type.GPU else "cpu",
            )
            for index, device in enumerate(driver.devices)
        ]

    def resolve(self, request: str) -> str:
        return str(devices.find(request))

    def run(self, kernel: Kernel, call: Call) -> Any:
        session, launches = devices.session(call.device), kernel.plan(call)
        used = [buffer for launch in launches for buffer in launch.buffers]
        contents = (_contents(buffer) for buffer in [*used, *call.results])
        inputs = list({id(array): array for array in contents if array is not None}.values())
        numbers = {id(array): number for number, array in enumerate(inputs)}
        numbers |= {id(result): len(inputs) + i for i, result in enumerate(call.results)}

        def encoded(launch: Launch) -> list[Any]:
            built = built_kernel(session, launch.program, launch.kernel)
            group, fields = min(_GROUP, built.largest_group), encode(launch.plan)
            buffers = [numbers.get(id(b), numbers.get(id(_contents(b)))) for b in launch.buffers]
            items = round_up(launch.items, group)
            return [built.key, items, group, len(buffers), buffers, len(fields), fields]

        wholes = [result if result.array is None else result.array for result in call.results]
        return jax.ffi.ffi_call(
            "acl_opencl",
            [jax.ShapeDtypeStruct(whole.shape, whole.dtype) for whole in wholes],
            input_output_aliases={
                numbers[id(result.array)]: i
                for i, result in enumerate(call.results)
                if result.array is not None
            },
        )(*inputs, plan=encode([session.key, len(launches), map(encoded, launches)]))


def _contents(buffer: Operand | np.ndarray) -> Any:
    return buffer.array if isinstance(buffer, Operand) else buffer


OPENCL = _OpenCL("opencl", platform="cpu")
native.register_targets(["acl_opencl"], execute="acl_opencl_handler")
