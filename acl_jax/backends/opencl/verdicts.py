"""Tries each device and driver on the known answers once, and refuses one that gets any wrong.

A verdict is a file in `verdicts/` under the cache directory:

    {"version": 1, "driver": device and driver, "wrong": [what each failed call got wrong]}

Its name is a digest of the version, the driver and this build of acl_jax, so that changing any of
them asks again. So does a file that cannot be read.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
from pathlib import Path

from acl_jax.backends.abi import native
from acl_jax.backends.abi.plan import digest
from acl_jax.backends.gpu.backend import plan_launches
from acl_jax.backends.gpu.known_answers import known_answers
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.opencl import devices
from acl_jax.backends.opencl.devices import Session
from acl_jax.backends.opencl.programs import compile_program, create_kernel
from acl_jax.backends.opencl.trial import OpenCLTrial
from acl_jax.core.call import buffer_types
from acl_jax.core.job import Job
from acl_jax.errors import BackendError
from acl_jax.storage import cache_directory, write_atomically

VERSION = 1
_log = logging.getLogger("acl_jax")
_verdicts: dict[str, list[str]] = {}  # what this process knows, by device and driver


def trusted_session(device: str) -> Session:
    """Opens the device. Raises `BackendError` if its driver computes wrong answers."""
    session = devices.session(device)
    with devices.lock:
        if known_verdict(session.identity) is None:
            check(session)
        require_trusted(session.identity)
    return session


def require_trusted(identity: str) -> None:
    """Raises `BackendError` if the driver is known to compute wrong answers."""
    if wrong := known_verdict(identity):
        raise BackendError(
            f"the OpenCL driver ({identity}) computes wrong answers, so it is not used: "
            f"{', and '.join(wrong)}. Update it (Mesa's rusticl fails in 25.0 and works in 26.1), "
            'or use another device or backend="cpu". `python -m acl_jax --check` tries it again'
        )


def known_verdict(identity: str) -> list[str] | None:
    """What the driver got wrong, or None if it has not been tried."""
    if identity not in _verdicts:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            match json.loads(_path(identity).read_bytes()):
                case {"version": version, "wrong": [*wrong]} if version == VERSION:
                    _verdicts[identity] = list(map(str, wrong))
    return _verdicts.get(identity)


def check(session: Session) -> None:
    """Tries the driver, and stores the verdict. An error, which may pass, is raised instead."""
    _log.info("checking %s against known answers", session.identity)
    wrong = _verdicts[session.identity] = _wrong_answers(session)
    path, verdict = _path(session.identity), {"version": VERSION, "driver": session.identity}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(verdict | {"wrong": wrong}, indent=1).encode())
    except OSError as error:
        _log.warning("each process checks the OpenCL driver (%s); set ACL_JAX_CACHE_DIR", error)


def _path(identity: str) -> Path:
    name = digest(VERSION, identity, native.fingerprint()) % 2**64
    return cache_directory() / "verdicts" / f"{name:016x}.json"


def _wrong_answers(session: Session) -> list[str]:
    """Runs outside XLA, because the first use of a device comes while JAX is compiling."""
    build = functools.cache(compile_program)

    def largest_group(launch: Launch) -> int:
        return create_kernel(session, build(session, launch.program), launch.kernel)[1]

    wrong = []
    for known in known_answers():
        # A CPU takes long over the kernels that only a GPU would choose.
        settings = {} if session.target.is_cpu and "cut" in known.settings else known.settings
        call, target = known.call(), session.target.replace(settings=settings)
        job, _ = Job.of(call, plan_launches(call, target, largest_group)[0])
        (got,) = OpenCLTrial(session, [], buffer_types(call.results), build).outputs(job)
        wrong.append(known.why_wrong(got))
    return list(filter(None, wrong))
