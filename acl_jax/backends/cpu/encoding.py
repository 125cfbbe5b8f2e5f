"""Writes a job as the words that `kernels/cpu/base/job.h` describes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.cpu import isa
from acl_jax.backends.cpu.launch import Banded, BandLaunch, Launch, Place
from acl_jax.backends.cpu.sources import declared_in, encode_plan


class Location(NamedTuple):
    """The fields of a `Memory`. The owner is "argument", "result" or "held"."""

    owner: str
    number: int
    offset: int
    bytes: int


@functools.cache
def _kernel_numbers() -> dict[str, int]:
    return {name: number for number, name in enumerate(isa.kernel_names())}


def encode_job(
    device: str,
    launches: Sequence[Launch | Banded],
    locations: Mapping[int, Location],
    in_place: Collection[int] = (),
    tag: int = 0,
) -> np.ndarray:
    """`locations` is keyed by each buffer's `id`. `in_place` lists the aliased results."""
    writer = _Writer({key: number for number, key in enumerate(locations)})
    for launch in launches:
        writer.add_stage(launch)
    arrays: dict[str, tuple[str, Sequence[Fields]]] = {
        "memories": ("Memory", list(locations.values())),
        "stages": ("Stage", writer.stages),
        "lists": ("LaunchList", writer.lists),
        "launches": ("LaunchEntry", writer.launches),
        "places": ("Place", writer.places),
    }
    header = {
        "isa": isa.NAMES.index(device),
        "tag": tag,
        "in_place": sum(1 << number for number in in_place if number < 63),
        **{name: len(rows) for name, (_, rows) in arrays.items()},
    }
    declared = declared_in("base/job.h")
    tables = [declared.table(*each) for each in (("JobHeader", [header]), *arrays.values())]
    return np.frombuffer(b"".join([*map(np.ndarray.tobytes, tables), *writer.plans]), np.int64)


class _Writer:
    def __init__(self, numbers: Mapping[int, int]) -> None:
        self._numbers, self._plan_bytes = numbers, 0
        self.stages: list[Fields] = []
        self.lists: list[Fields] = []
        self.launches: list[Fields] = []
        self.places: list[Fields] = []
        self.plans: dict[bytes, int] = {}  # with their offsets; most bands have the same plans

    def add_stage(self, launch: Launch | Banded) -> None:
        if isinstance(launch, Launch):
            places = [Place(number) for number in range(len(launch.buffers))]
            launch = Banded(
                [[BandLaunch(launch.kernel, launch.plan, places)]], 0, 0, launch.buffers
            )
        memories = [None if each is None else self._numbers[id(each)] for each in launch.buffers]
        self.stages.append(
            {
                "first_list": len(self.lists),
                "lists": len(launch.lists),
                "images": launch.images,
                "band_bytes": launch.band_bytes,
            }
        )
        for members in launch.lists:
            self.lists.append({"first_launch": len(self.launches), "launches": len(members)})
            for member in members:
                self._add_launch(member, memories)

    def _add_launch(self, launch: BandLaunch, memories: Sequence[int | None]) -> None:
        plan = encode_plan(launch.kernel, launch.plan).tobytes()
        if plan not in self.plans:
            self.plans[plan] = self._plan_bytes
            self._plan_bytes += len(plan)
        self.launches.append(
            {
                "kernel": _kernel_numbers()[launch.kernel],
                "first_place": len(self.places),
                "places": len(launch.places),
                "plan_offset": self.plans[plan],
                "plan_bytes": len(plan),
            }
        )
        for within, offset, stride in launch.places:
            memory = memories[within] if isinstance(within, int) else None
            kind = "in_bands" if within == "bands" else "null" if memory is None else "in_memory"
            self.places.append(
                {"kind": kind, "memory": memory or 0, "offset": offset, "image_stride": stride}
            )
