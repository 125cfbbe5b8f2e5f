"""`python -m acl_jax --check`: tries every device on known answers, for a bug report."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable

import jax
import numpy as np

import acl_jax as acl
from acl_jax.backends.gpu.known_answers import RING, known_answers
from acl_jax.backends.opencl import devices, verdicts
from acl_jax.core.backend import backends
from acl_jax.storage import cache_directory

_PACKAGES = ("jaxlib", "numpy", "pyopencl")
_VARIABLES = (
    "ACL_JAX_",
    "OCL_ICD_",
    "RUSTICL_",
    "POCL_",
    "PYOPENCL_",
    "JAX_PLATFORMS",
    "XLA_FLAGS",
)

# How a program asks for each known answer.
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "max_pool": lambda x, backend: acl.pool2d(x, "max", 3, stride=2, backend=backend),
    "avg_pool": lambda x, backend: acl.pool2d(x, "avg", backend=backend),
    "conv2d": lambda x, w, *_, backend: acl.conv2d(x, w, backend=backend),
    "space_to_depth": lambda x, backend: acl.space_to_depth(x, 2, backend=backend),
    "pad": lambda x, backend: acl.pad(x, RING, "reflect", backend=backend),
}


def check_devices() -> bool:
    """Prints the report. Returns whether every device that was found passed."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES))
    print(f"Cache directory: {cache_directory()}")
    for name in sorted(name for name in os.environ if name.startswith(_VARIABLES)):
        print(f"{name}={os.environ[name]}")
    passed = []
    for name, backend in backends().items():
        try:
            if name == "opencl":
                passed += [_check_opencl(index) for index in range(len(devices.driver().devices))]
            else:
                passed += [
                    _report(each.backend, each.name, _try_operators) for each in backend.devices()
                ]
        except acl.BackendError as error:
            print(f"  {name:<14}not available: {error}")
    return all(passed)


def _report(backend: str, description: str, attempt: Callable[[str], None]) -> bool:
    print(f"  {backend:<14}{description}", flush=True)  # before the driver has a chance to crash
    try:
        attempt(backend)
    except RuntimeError as error:  # ours, or XLA's
        print(f"  {'':<14}FAILED: {error}")
        return False
    print(f"  {'':<14}passed")
    return True


def _check_opencl(index: int) -> bool:
    """Also replaces the stored verdict."""
    device = devices.driver().devices[index]

    def attempt(backend: str) -> None:
        session = devices.session(str(devices.find(str(index))))
        print(f"  {'':<14}{session.target}; built with {session.build_options}", flush=True)
        verdicts.check(session)
        _try_operators(backend)

    return _report(f"opencl:{index}", f"{devices.identify(device)}, {device.vendor}", attempt)


def _try_operators(name: str) -> None:
    """Calls those that the back end has as a program would, through XLA."""
    backend = backends()[name.partition(":")[0]]
    wrong = []
    for known in known_answers():
        if known.operator in backend.implementations:
            operands = jax.device_put(
                known.operands, jax.local_devices(backend=backend.platform)[0]
            )
            function = functools.partial(_FUNCTIONS[known.operator], backend=name)
            wrong.append(known.why_wrong(np.asarray(jax.jit(function)(*operands))))
    if any(wrong):
        raise acl.BackendError(", and ".join(filter(None, wrong)))
