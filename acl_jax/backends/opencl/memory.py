"""Device memory that lasts as long as an executable: its tables, and its claim on the arena."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np

from acl_jax.backends.abi import native
from acl_jax.backends.abi.held import Reference, embeds_weights
from acl_jax.backends.abi.plan import as_bytes, digest
from acl_jax.backends.opencl.devices import Session
from acl_jax.core.job import Job, Keep
from acl_jax.errors import BackendError


def can_stay(keep: Keep) -> TypeGuard[Callable[[object], None]]:
    """Whether tables may stay on the device, outside the executable."""
    return keep is not None and not embeds_weights()


def require_room(session: Session, job: Job) -> None:
    """Refuses early what the driver would only refuse at the first launch."""
    sizes = [*job.arena()[0], *(item.nbytes for item in {*job.inputs, *job.outputs})]
    sizes += [table.nbytes for table in job.tables]
    device = session.device
    for needed, limit, what in (
        (max(sizes), device.max_mem_alloc_size, "in one buffer"),
        (sum(sizes), device.global_mem_size, "in all"),
    ):
        if needed > limit:
            raise BackendError(
                f"{session.name} is out of memory: this needs {needed:,} bytes {what}, and the "
                f"device allows {limit:,}. Use a smaller batch"
            )


def hold(
    session: Session, tables: Sequence[np.ndarray], plan: np.ndarray, keep: Callable[[object], None]
) -> list[int]:
    """Uploads the tables. Returns their digests, and last that of the claim on the arena."""
    library, device = native.handlers(), session.key
    digests = []
    for contents in map(as_bytes, tables):
        digests.append(digest(session.key, hashlib.sha256(contents.data).digest()))
        reference = library.acl_opencl_hold(
            device, digests[-1], contents.ctypes.data, contents.nbytes
        )
        if not reference:
            raise BackendError(
                f"{session.name} is out of memory for {contents.nbytes:,} bytes of weights"
            )
        keep(Reference(reference))
    digests.append(digest(plan.tobytes()))
    keep(Reference(library.acl_opencl_claim_arena(device, digests[-1])))
    return digests
