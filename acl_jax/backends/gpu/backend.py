"""The part of a GPU back end that does not depend on its API: from an operator to a `Job`."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeVar

import jax
import numpy as np

from acl_jax.backends.gpu import tuning_cache
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.target import Target
from acl_jax.core.backend import Implementation, Refusal
from acl_jax.core.call import Call
from acl_jax.core.job import Job, JobBackend
from acl_jax.errors import BackendError

_Planner = TypeVar("_Planner", bound=Callable[[Call, Target], Sequence[Launch]])

# The first is a multiple of every vendor's SIMD width. A kernel's own limit may lower it.
_GROUPS = (128, 256, 64, 512, 32, 16)
# A trial fills results with this first, since recycled memory would hide what is left unwritten.
UNWRITTEN = np.uint8(0xA5)
_IMPLEMENTATIONS: dict[str, Implementation] = {}


def implements(
    *operators: str,
    why_unsupported: Refusal = lambda call: None,
    views: Literal["any", "image", "none"] = "image",
    widen: bool = False,
    beats_xla: Callable[[Call], bool] = lambda call: False,
    float16_storage: bool = False,
) -> Callable[[_Planner], _Planner]:
    """Registers a planner with both back ends. The keywords are those of `Implementation`."""

    def register(plan: _Planner) -> _Planner:
        implementation = Implementation(
            plan,
            why_unsupported,
            views,
            widen,
            beats_xla=beats_xla,
            float16_storage=float16_storage,
        )
        _IMPLEMENTATIONS.update(dict.fromkeys(operators, implementation))
        return plan

    return register


class GpuBackend(JobBackend):
    def __init__(self, name: str, platform: str) -> None:
        super().__init__(name, platform)
        self.implementations = _IMPLEMENTATIONS

    @abc.abstractmethod
    def identity(self, device: str) -> str:
        """The device and its driver, as the tuner's file names them."""

    @abc.abstractmethod
    def target(self, device: str) -> Target: ...

    @abc.abstractmethod
    def largest_group(self, device: str, launch: Launch) -> int:
        """Builds the launch's kernel, and gives the most items that its work-group may have."""

    @abc.abstractmethod
    def trial(
        self, device: str, inputs: Sequence[np.ndarray], results: Sequence[jax.ShapeDtypeStruct]
    ) -> Trial:
        """Puts the inputs on the device, for jobs with these types of results to be timed on."""

    def job(self, call: Call) -> tuple[Job, list[jax.Array]]:
        """The operator's job with its tuned settings, and the arrays for its inputs."""
        tuning_cache.note(self, call)
        stored = tuning_cache.stored(self.identity(call.device), call)
        return Job.of(call, self.plan(call, stored)[0])

    def plan(self, call: Call, chosen: Mapping[str, str]) -> tuple[list[Launch], Target]:
        """The launches, each with a work-group size that its built kernel allows."""
        target = self.target(call.device).replace(settings=chosen)
        return plan_launches(call, target, functools.partial(self.largest_group, call.device))

    def assign_groups(
        self, device: str, launches: Sequence[Launch], target: Target
    ) -> list[Launch]:
        """Gives a work-group size to the launches that can take any."""
        return _assign_groups(launches, target, functools.partial(self.largest_group, device))


def plan_launches(
    call: Call, target: Target, largest_group: Callable[[Launch], int]
) -> tuple[list[Launch], Target]:
    """Plans with ever smaller work-groups until the built kernels allow them.

    Also returns the target that was planned for, which knows what choices were offered.
    """
    while target.largest_group:
        launches = _IMPLEMENTATIONS[call.name].plan(call, target)
        over = [each.group for each in launches if each.group and each.group > largest_group(each)]
        if not over:
            return _assign_groups(launches, target, largest_group), target
        target = target.replace(largest_group=min(*over, target.largest_group) // 2)
    raise BackendError(f"the device allows no work-group for the kernel of {call.name}")


def _assign_groups(
    launches: Sequence[Launch], target: Target, largest_group: Callable[[Launch], int]
) -> list[Launch]:
    if all(launch.group for launch in launches):
        return list(launches)
    size = target.choose("group", _GROUPS)
    return [each.replace(group=each.group or min(size, largest_group(each))) for each in launches]


class Trial(abc.ABC):
    """Scratch buffers on a device."""

    @abc.abstractmethod
    def outputs(self, job: Job) -> list[np.ndarray]: ...

    @abc.abstractmethod
    def seconds(self, job: Job, repeats: int) -> float:
        """The time that the device takes over the job, without transfers."""
