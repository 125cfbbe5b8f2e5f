"""Runs a job once for each member of a `vmap` axis, on each member's operands where they lie."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from acl_jax.backends.abi.plan import round_up
from acl_jax.backends.cpu.launch import Banded, BandLaunch, Place
from acl_jax.core.job import Buffer, Job

_MOST_BAND_BYTES = 1 << 20  # bands are scratch memory, which is bounded
_ALIGNMENT = 64  # bytes: a cache line
_EVEN_SHARE = 4  # members for each thread, with which one more or fewer matters little


def repeat_job(job: Job, mapped: Collection[Buffer], members: int, threads: int) -> Job:
    """The job for all members. `job` is for one, but its `mapped` inputs hold every member's."""
    outputs = {each: Buffer(members * each.nbytes) for each in job.outputs}
    strides = {id(each): each.nbytes // members for each in mapped}
    strides |= {id(each): each.nbytes for each in outputs}
    used = {id(item): item for launch in job.launches for item in launch.buffers}
    outer = {*job.inputs, *job.outputs}
    temporaries = [each for each in used.values() if isinstance(each, Buffer) and each not in outer]
    sizes = (round_up(each.nbytes, _ALIGNMENT) for each in temporaries)
    *starts, band_bytes = 0, *itertools.accumulate(sizes)

    # Either each thread takes whole members, or the threads share each member in turn.
    is_even = members % threads == 0 or members >= _EVEN_SHARE * threads
    is_banded = is_even and band_bytes <= _MOST_BAND_BYTES
    in_bands = dict(zip(map(id, temporaries), starts, strict=True)) if is_banded else {}
    numbers = {key: n for n, key in enumerate(key for key in used if key not in in_bands)}

    def place(key: int, member: int) -> Place:
        if key in in_bands:
            return Place("bands", in_bands[key])
        stride = strides.get(key, 0)
        return Place(numbers[key], member * stride, stride * is_banded)

    launches = [
        BandLaunch(each.kernel, each.plan, [place(id(item), member) for item in each.buffers])
        for member in range(1 if is_banded else members)
        for each in job.launches
    ]
    items = (used[key] for key in numbers)
    buffers = [outputs.get(item, item) if isinstance(item, Buffer) else item for item in items]
    images, band_bytes = (members, band_bytes) if is_banded else (0, 0)
    last = job.launches[-1]
    stage = Banded([launches], images, band_bytes, buffers, last.kernel, last.label)
    return Job([stage], job.inputs, list(outputs.values()))
