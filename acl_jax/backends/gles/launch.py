"""The `gles` back end itself. A planner returns `Launch`es of one shader: one custom call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from acl_jax.backends.abi import native
from acl_jax.backends.abi.declarations import Declarations
from acl_jax.backends.abi.plan import ceil_div, counted_words, encode
from acl_jax.backends.abi.seal import sealed
from acl_jax.backends.gles import driver
from acl_jax.core.backend import Backend, Device, Implementation
from acl_jax.core.call import Call, buffer_types
from acl_jax.errors import BackendError

WORD_BYTES = 4  # a shader stores nothing narrower
_LARGEST_PIECE = 32 << 20  # bounds the device memory of a call, and keeps bit offsets in 32 bits


class Bytes(NamedTuple):
    start: int
    size: int


class Launch(NamedTuple):
    """One run of a shader, from a piece of the first operand to a piece of the result.

    Each invocation writes one 32-bit word. A piece of the result that has gaps, which must not
    change, is uploaded first.
    """

    source: Bytes
    target: Bytes
    has_gaps: bool
    parameters: bytes  # the contents of the shader's third buffer


def largest_piece(call: Call, shader: str) -> int:
    """The most bytes that one launch can read, or write."""
    device = driver.devices()[int(call.device)]
    largest_buffer = device.largest_buffer // WORD_BYTES * WORD_BYTES
    return min(_LARGEST_PIECE, largest_buffer, device.most_groups * _group_bytes(shader))


@functools.cache
def _source(shader: str) -> str:
    return (native.directory() / "gles" / f"{shader}.comp").read_text()


@functools.cache
def declarations(shader: str) -> Declarations:
    return Declarations(_source(shader))


def _group_bytes(shader: str) -> int:
    """How much of the result one work-group writes."""
    return WORD_BYTES * declarations(shader).constant("GROUP_SIZE")


def _encode_launch(shader: str, launch: Launch) -> list[object]:
    """The words that `launch` in `lowering/gles/handler.cc` reads."""
    groups = ceil_div(launch.target.size, _group_bytes(shader))
    return [launch.source, launch.target, launch.has_gaps, groups, counted_words(launch.parameters)]


class _GLES(Backend):
    def devices(self) -> list[Device]:
        return [
            Device(f"gles:{index}", name, "cpu" if is_software else "gpu")
            for index, (name, is_software) in enumerate(driver.listed())
        ]

    def resolve(self, request: str) -> str:
        names = [device.name.decode() for device in driver.devices()]
        for index, name in enumerate(names):
            is_named = not request.isdigit() and request.lower() in name.lower()
            if is_named or request == str(index):
                return str(index)
        known = "; ".join(f"gles:{index} is {name}" for index, name in enumerate(names))
        raise BackendError(f"no OpenGL ES device matches {request!r} ({known}); pick one of those")

    def run(self, implementation: Implementation, call: Call) -> Sequence[jax.Array]:
        shader, launches = implementation.plan(call)
        device, source, parent = int(call.device), call.operands[0].array, call.result.array
        driver.build(device, _source(shader))
        inputs = [source] if parent is None or parent is source else [source, parent]
        plan = encode([device, len(launches), [_encode_launch(shader, each) for each in launches]])
        return jax.ffi.ffi_call(
            "acl_gles",
            buffer_types(call.results),
            input_output_aliases={} if parent is None else {len(inputs) - 1: 0},
        )(*inputs, **sealed(plan, shader=_source(shader)))


GLES = _GLES("gles", platform="cpu")
native.register_targets(["acl_gles"], instantiate="acl_check_seal", execute="acl_gles_handler")
