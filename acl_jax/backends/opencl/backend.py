"""Turns a job into the custom call that `lowering/opencl/handler.cc` runs."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence

import jax
import numpy as np

from acl_jax.backends.abi import native
from acl_jax.backends.abi.plan import as_bytes, encode
from acl_jax.backends.abi.seal import sealed
from acl_jax.backends.gpu.backend import GpuBackend, Trial
from acl_jax.backends.gpu.glue import translation
from acl_jax.backends.gpu.launch import Launch, encode_launches
from acl_jax.backends.gpu.program import Program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.opencl import devices, memory
from acl_jax.backends.opencl.programs import build_kernel, largest_group
from acl_jax.backends.opencl.trial import OpenCLTrial
from acl_jax.backends.opencl.verdicts import known_verdict, require_trusted, trusted_session
from acl_jax.core import job as jobs
from acl_jax.core.backend import Device
from acl_jax.core.job import Buffer, Job, Keep
from acl_jax.core.naming import tag_for
from acl_jax.regions.glue import GlueBackend, GlueKernels
from acl_jax.regions.steps import Request, Step

_IN_HOST_MEMORY = -1  # in place of a slot of the arena


class _OpenCL(GpuBackend, GlueBackend):
    def why_not_glue(self, step: Step) -> str | None:
        has_doubles = any(x.dtype == np.float64 for x in (*step.inputs, *step.outputs))
        if has_doubles and not trusted_session(step.request.backend.device).has_doubles:
            return "the device has no float64"
        return translation.why_not_glue(step)

    def glue_kernels(
        self, device: str, launches: list[jobs.Launch], request: Request
    ) -> GlueKernels:
        return translation.Translator(self, device, launches, request.interprets)

    def devices(self) -> list[Device]:
        driver = devices.driver()
        usable = [
            Device(
                f"opencl:{index}",
                devices.describe(device),
                "gpu" if device.type & driver.cl.device_type.GPU else "cpu",
            )
            for index, device in enumerate(driver.devices)
            if not (devices.why_unusable(device) or known_verdict(devices.identify(device)))
        ]
        if not usable:
            self.resolve("")  # raises the first one's reason
        return usable

    def resolve(self, request: str) -> str:
        index = devices.find(request)
        require_trusted(devices.identify(devices.driver().devices[index]))
        return str(index)

    def identity(self, device: str) -> str:
        return trusted_session(device).identity

    def target(self, device: str) -> Target:
        return trusted_session(device).target

    def largest_group(self, device: str, launch: Launch) -> int:
        return largest_group(trusted_session(device), launch.program, launch.kernel)

    def trial(
        self, device: str, inputs: Sequence[np.ndarray], results: Sequence[jax.ShapeDtypeStruct]
    ) -> Trial:
        return OpenCLTrial(trusted_session(device), inputs, results)

    def emit(
        self,
        device: str,
        job: Job,
        arrays: Sequence[jax.Array],
        results: Sequence[jax.ShapeDtypeStruct],
        keep: Keep,
    ) -> list[jax.Array]:
        session = trusted_session(device)
        memory.require_room(session, job)
        resident = job.tables if memory.can_stay(keep) else []
        embedded = [] if resident else job.tables
        fresh = [buffer for buffer in job.outputs if buffer not in job.inputs]
        exchanged: list[Buffer | np.ndarray] = [*job.inputs, *embedded, *fresh]

        # Slots are numbered by size, so that all of a device's jobs can share one arena.
        sizes, slots = job.arena()
        temporaries = len(sizes)
        sizes += [] if session.shares_host_memory else [item.nbytes for item in exchanged]
        rank = np.argsort(np.argsort(np.negative(sizes), kind="stable")).tolist()
        numbers = {id(item): i for i, item in enumerate([*exchanged, *resident])}
        first_slot = len(numbers)
        numbers |= {id(buffer): first_slot + rank[slot] for buffer, slot in slots.items()}

        def key(launch: Launch) -> int:
            return build_kernel(session, launch.program, launch.kernel).key

        arena = sorted(sizes, reverse=True)
        places = rank[temporaries:] or [_IN_HOST_MEMORY] * len(exchanged)
        outputs = [numbers[id(buffer)] for buffer in job.outputs]
        lists = [(len(each), each) for each in (arena, places, outputs)]
        plan = encode(
            [session.key, lists, encode_launches(job.launches, key, numbers), tag_for(job.launches)]
        )
        held = memory.hold(session, resident, plan, keep) if memory.can_stay(keep) else []
        kernels = dict.fromkeys((launch.program, launch.kernel) for launch in job.launches)
        call = jax.ffi.ffi_call("acl_opencl", results, input_output_aliases=job.aliases)
        listing = json.dumps([device, list(kernels)])
        attributes = sealed(plan, encode(enumerate(held)), kernels=listing)
        return list(call(*arrays, *map(as_bytes, embedded), **attributes))


@native.KernelBuilder
def _build_listed(listing: bytes) -> None:
    """Called for an executable that was loaded from a cache without being planned."""
    try:
        device, kernels = json.loads(listing)
        for (file, macros), name in kernels:
            build_kernel(trusted_session(device), Program(file, tuple(map(tuple, macros))), name)
    except Exception:  # nothing can be raised through XLA; running the executable is refused
        logging.getLogger("acl_jax").exception("cannot build a cached executable's OpenCL kernels")


OPENCL = _OpenCL("opencl", platform="cpu")
native.handlers().acl_opencl_set_builder(_build_listed)
native.register_targets(
    ["acl_opencl"], instantiate="acl_opencl_instantiate", execute="acl_opencl_handler"
)
