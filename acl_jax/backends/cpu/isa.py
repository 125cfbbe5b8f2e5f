"""The instruction sets: which ones this CPU runs, and the kernel library compiled for each."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import os
import platform

from acl_jax.backends.abi import native
from acl_jax.errors import BackendError, ValidationError

NAMES = ("portable", "neon", "avx2", "avx512")  # in rising order; a plan holds the index
_SIGNATURES: native.Signatures = {
    "acl_kernels": (ctypes.c_void_p,),
    "acl_vector_bytes": (ctypes.c_int,),
    "acl_vector_registers": (ctypes.c_int,),
}


@dataclasses.dataclass(frozen=True)
class Isa:
    name: str
    vector_bytes: int
    registers: int

    @property
    def lanes(self) -> int:
        """Float32 values in a vector."""
        return self.vector_bytes // 4

    def has(self, extension: str) -> bool:
        """Whether the kernels may use an optional part of this instruction set, such as VNNI."""
        return cpu_has(f"{self.name}_{extension}")


def cpu_has(feature: str) -> bool:
    return bool(native.handlers().acl_cpu_has(feature.encode()))


@functools.cache
def built() -> tuple[str, ...]:
    """The instruction sets of this processor's architecture."""
    return tuple(name for name in NAMES if (native.directory() / f"acl_cpu_{name}.so").exists())


@functools.cache
def supported() -> tuple[str, ...]:
    return tuple(name for name in built() if name == "portable" or cpu_has(name))


def allowed() -> tuple[str, ...]:
    """The supported instruction sets up to `ACL_JAX_ISA`."""
    cap = os.environ.get("ACL_JAX_ISA", "").strip().lower() or built()[-1]
    if cap not in built():
        raise ValidationError(
            f"ACL_JAX_ISA must be one of {', '.join(built())} on {platform.machine()}; got {cap!r}"
        )
    return tuple(name for name in supported() if NAMES.index(name) <= NAMES.index(cap))


def resolve(request: str) -> str:
    names = allowed()
    if request and request.lower() not in names:
        raise BackendError(
            f"the cpu back end has no instruction set {request!r} here; with this CPU and "
            f"ACL_JAX_ISA it has {', '.join(names)}"
        )
    return request.lower() or names[-1]


@functools.cache
def load(name: str) -> Isa:
    """Hands the library's kernels to the handler. Each library keeps its symbols to itself."""
    library = native.load_library(native.directory() / f"acl_cpu_{name}.so", _SIGNATURES)
    native.handlers().acl_cpu_install(NAMES.index(name), library.acl_kernels())
    return Isa(name, library.acl_vector_bytes(), library.acl_vector_registers())


def kernel_names() -> list[str]:
    """In the order by which a job numbers them."""
    load("portable")
    names: list[str] = []
    while name := native.handlers().acl_cpu_kernel_name(len(names)):
        names.append(name.decode())
    return names
