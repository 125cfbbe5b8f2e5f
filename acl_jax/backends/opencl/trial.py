"""Runs jobs on scratch buffers, on a queue of its own that times them."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from acl_jax.backends.abi.plan import as_bytes
from acl_jax.backends.gpu.backend import UNWRITTEN, Trial
from acl_jax.backends.gpu.program import Program
from acl_jax.backends.opencl.devices import Session
from acl_jax.backends.opencl.programs import build_program, create_kernel
from acl_jax.core.job import Job
from acl_jax.errors import BackendError

if TYPE_CHECKING:
    import pyopencl

    # A kernel with its arguments set, its number of items, and that of a work-group.
    _Ready = tuple[pyopencl.Kernel, tuple[int], tuple[int | None]]


class OpenCLTrial(Trial):
    def __init__(
        self,
        session: Session,
        inputs: Sequence[np.ndarray],
        results: Sequence[jax.ShapeDtypeStruct],
        build: Callable[[Session, Program], pyopencl.Program] = build_program,
    ) -> None:
        self.session, self.cl, self.results = session, session.cl, results
        self._build = build
        profiling = self.cl.command_queue_properties.PROFILING_ENABLE
        with self._reporting():
            self.queue = self.cl.CommandQueue(session.context, properties=profiling)
            self.inputs = list(map(self._upload, inputs))

    def outputs(self, job: Job) -> list[np.ndarray]:
        arrays = [np.empty(result.shape, result.dtype) for result in self.results]
        with self._reporting():
            buffers = self._allocate_buffers(job)
            self._enqueue(self._set_arguments(job, buffers))
            for array, output in zip(arrays, job.outputs, strict=True):
                self.cl.enqueue_copy(self.queue, as_bytes(array), buffers[id(output)])
        return arrays

    def seconds(self, job: Job, repeats: int) -> float:
        with self._reporting():
            buffers = self._allocate_buffers(job)
            kernels = self._set_arguments(job, buffers)
            runs = [self._enqueue(kernels) for _ in range(repeats + 1)]
            self.queue.finish()
        spans = (events[-1].profile.end - events[0].profile.start for events in runs[1:])
        return float(statistics.median(spans)) * 1e-9

    def _allocate(self, nbytes: int) -> pyopencl.Buffer:
        return self.cl.Buffer(self.session.context, self.cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def _upload(self, array: np.ndarray) -> pyopencl.Buffer:
        self.cl.enqueue_copy(self.queue, buffer := self._allocate(array.nbytes), as_bytes(array))
        return buffer

    def _allocate_buffers(self, job: Job) -> dict[int, pyopencl.Buffer]:
        sizes, slots = job.arena()
        arena = list(map(self._allocate, sizes))
        given = dict(zip(job.inputs, self.inputs, strict=True))
        buffers = {id(buffer): arena[slot] for buffer, slot in slots.items()}
        buffers |= {id(table): self._upload(table) for table in job.tables}
        buffers |= {id(buffer): memory for buffer, memory in given.items()}
        for output in job.outputs:
            memory = buffers[id(output)] = self._allocate(output.nbytes)
            if output in given:
                self.cl.enqueue_copy(self.queue, memory, given[output])
            else:
                self.cl.enqueue_fill_buffer(self.queue, memory, UNWRITTEN, 0, output.nbytes)
        return buffers

    def _set_arguments(self, job: Job, buffers: dict[int, pyopencl.Buffer]) -> list[_Ready]:
        kernels = []
        for launch in job.launches:
            built = self._build(self.session, launch.program)
            kernel, _ = create_kernel(self.session, built, launch.kernel)
            arguments = [
                *(buffers[id(item)] for item in launch.buffers),
                launch.encode_plan().tobytes(),
            ]
            for index, argument in enumerate(arguments):
                kernel.set_arg(index, argument)
            kernels.append((kernel, (launch.groups * (launch.group or 1),), (launch.group,)))
        return kernels

    def _enqueue(self, kernels: Sequence[_Ready]) -> list[pyopencl.Event]:
        return [self.cl.enqueue_nd_range_kernel(self.queue, *kernel) for kernel in kernels]

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self.cl.Error as error:
            raise BackendError(f"{self.session.name} failed in a trial run: {error}") from None
