"""Turns a job into the custom call that `lowering/cuda/handler.cc` runs.

The call carries its compiled programs, and XLA provides every buffer: tables are constant
arguments, and temporaries are extra results.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.backends.abi import native
from acl_jax.backends.abi.plan import as_bytes, counted_words, digest, encode
from acl_jax.backends.abi.seal import sealed
from acl_jax.backends.cuda import nvrtc
from acl_jax.backends.cuda.device import description, jax_devices
from acl_jax.backends.gpu.backend import UNWRITTEN, GpuBackend, Trial
from acl_jax.backends.gpu.launch import Launch, encode_launches
from acl_jax.backends.gpu.target import Target
from acl_jax.core.backend import Device
from acl_jax.core.call import Call
from acl_jax.core.job import Job, Keep
from acl_jax.errors import BackendError

_ALWAYS_FITS = 256  # threads in a block, even with the most registers that a thread can have
_TIMED_CALLS = 5  # after one that compiles


class _Cuda(GpuBackend):
    plain_lax = "xla"

    def devices(self) -> list[Device]:
        return [Device("cuda", description().identity, "gpu")]

    def resolve(self, request: str) -> str:
        if request:
            raise BackendError(
                f"cuda runs where its arrays are, so cuda:{request} picks nothing; use "
                'backend="cuda" and jax.device_put'
            )
        description()
        return ""

    def why_slower(self, call: Call) -> str | None:
        try:
            description()
        except BackendError as error:
            return str(error)
        if self.implementations[call.name].beats_xla(call):
            return None
        return "it is not known to be faster than XLA for this call"

    def identity(self, device: str) -> str:
        return description().identity

    def target(self, device: str) -> Target:
        return description().target

    def largest_group(self, device: str, launch: Launch) -> int:
        # A kernel that fixes its work-group is compiled to fit it.
        return description().target.largest_group if launch.group else _ALWAYS_FITS

    def trial(
        self, device: str, inputs: Sequence[np.ndarray], results: Sequence[jax.ShapeDtypeStruct]
    ) -> Trial:
        return _CudaTrial(inputs, results)

    def emit(
        self,
        device: str,
        job: Job,
        arrays: Sequence[jax.Array],
        results: Sequence[jax.ShapeDtypeStruct],
        keep: Keep,
    ) -> list[jax.Array]:
        if not job.launches:  # XLA refuses a command buffer that stays empty
            unchanged = dict(zip(job.inputs, arrays, strict=True))
            return [
                unchanged[output] if output in unchanged else jnp.zeros(result.shape, result.dtype)
                for output, result in zip(job.outputs, results, strict=True)
            ]
        sizes, slots = job.arena()
        tables = job.tables
        given = [*job.inputs, *tables, *job.outputs]
        numbers = {id(item): index for index, item in enumerate(given)}
        numbers |= {id(buffer): len(given) + slot for buffer, slot in slots.items()}
        listed = dict.fromkeys((launch.program, launch.kernel) for launch in job.launches)
        kernels = {kernel: index for index, kernel in enumerate(listed)}
        plan: list[object] = [len(kernels)]
        for program, name in kernels:
            binary = nvrtc.cubin(description().compiler, program, description().architecture)
            plan += [
                digest(binary, name),
                counted_words(binary),
                counted_words(name.encode() + b"\0"),
            ]
        plan += encode_launches(
            job.launches, lambda launch: kernels[launch.program, launch.kernel], numbers
        )
        types = [*results, *(jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes)]
        call = jax.ffi.ffi_call("acl_cuda", types, input_output_aliases=job.aliases)
        return list(call(*arrays, *map(as_bytes, tables), **sealed(encode(plan))))[: len(results)]


class _CudaTrial(Trial):
    def __init__(
        self, inputs: Sequence[np.ndarray], results: Sequence[jax.ShapeDtypeStruct]
    ) -> None:
        self.inputs, self.results = jax.device_put(list(inputs), jax_devices()[0]), results

    def _jit(self, job: Job) -> Callable[..., list[jax.Array]]:
        return jax.jit(lambda *arrays: CUDA.emit("", job, arrays, self.results, None))

    def outputs(self, job: Job) -> list[np.ndarray]:
        marked = {
            output: np.full(output.nbytes, UNWRITTEN).view(result.dtype).reshape(result.shape)
            for output, result in zip(job.outputs, self.results, strict=True)
            if output not in job.inputs
        }
        in_place = self._jit(Job(job.launches, [*job.inputs, *marked], job.outputs))
        marks = jax.device_put(list(marked.values()), jax_devices()[0])
        return list(map(np.asarray, in_place(*self.inputs, *marks)))

    def seconds(self, job: Job, repeats: int) -> float:
        """What repeating the launches adds to a call, which leaves out the cost of calling."""
        longer = Job([*job.launches] * (1 + 2 * repeats), job.inputs, job.outputs)
        once, often = (self._call_seconds(self._jit(each)) for each in (job, longer))
        return max(often - once, 0) / (2 * repeats)

    def _call_seconds(self, function: Callable[..., list[jax.Array]]) -> float:
        times = []
        for _ in range(1 + _TIMED_CALLS):
            start = time.perf_counter()
            jax.block_until_ready(function(*self.inputs))
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])


CUDA = _Cuda("cuda", platform="cuda")
native.register_targets(
    ["acl_cuda"],
    platform="CUDA",
    instantiate="acl_check_seal",
    initialize="acl_cuda_initialize",
    execute="acl_cuda_handler",
)
