"""A kernel source file with its macros, and the numbers that `common.cl` has types for."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from acl_jax.backends.abi import native
from acl_jax.backends.abi.declarations import Declarations
from acl_jax.backends.abi.plan import fill_pattern
from acl_jax.core.call import Call

_INCLUDE = re.compile(r'^#include "(\w+)\.cl"$', re.MULTILINE)
_KERNEL = re.compile(r"^__kernel [^{]*?\b([a-z][a-z0-9_]*)\(([^{]*)\) \{", re.MULTILINE)
_PLAN = re.compile(r"const\s+(\w+)\s+plan$")
WIDEST_UNIT = 16  # bytes that one load moves: a `uint4`
WIDE_FROM = 2**29  # elements; padded positions and mirror periods reach twice a tensor's size


Macros = tuple[tuple[str, int | str], ...]


class Program(NamedTuple):
    """A file in `kernels/opencl` and its macros, whose values are never a user's text."""

    file: str
    macros: Macros

    @classmethod
    def of(cls, file: str, largest: int, **macros: int | str) -> Program:
        """`largest` is the number of elements in the largest buffer."""
        values = {"WIDE_INDEX": index_bytes(largest) == 8, "UNIT_BYTES": 1} | macros
        return cls(
            file, tuple(sorted((k, v if isinstance(v, str) else int(v)) for k, v in values.items()))
        )

    def source(self, language: str) -> str:
        files = f"prelude_{language}", "common", self.file
        return _definitions(self.macros) + "".join(map(_text, files))

    def declarations(self) -> Declarations:
        """The structs, enums and constants of the source."""
        return declarations(self.file, tuple(m for m in self.macros if isinstance(m[1], int)))

    def __str__(self) -> str:
        return f"{self.file}.cl " + " ".join(f"{name}={value}" for name, value in self.macros)


def index_bytes(largest: int) -> int:
    """The size of `index_t`."""
    return 8 if largest >= WIDE_FROM else 4


@functools.cache
def _text(file: str) -> str:
    (path,) = native.directory().glob(f"opencl/*/{file}.cl")  # names are unique among the families
    return _INCLUDE.sub(lambda match: _text(match[1]), path.read_text())


def _definitions(macros: Macros) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros)


@functools.cache
def declarations(file: str, macros: Macros = ()) -> Declarations:
    """What a file declares. Macros are needed only for the lengths of arrays."""
    return Declarations(_definitions(macros) + _text("common") + _text(file))


@functools.cache
def plan_structs(file: str) -> dict[str, str]:
    """For each kernel of a file, the struct that is its last parameter."""
    text, structs = _text(file).replace("\\\n", ""), {}
    for kernel, parameters in _KERNEL.findall(text):
        if parameters.isidentifier():  # a macro that several kernels share
            (parameters,) = re.findall(rf"^#define {parameters} (.*)", text, re.MULTILINE)
        (structs[kernel],) = _PLAN.findall(parameters)
    return structs


def largest_buffer(call: Call) -> int:
    """The number of elements in the largest array that the call reads or writes."""
    operands = [operand for operand in (*call.operands, *call.results) if operand is not None]
    return int(max(x.whole.size for x in operands))


def program(call: Call, file: str, **macros: int | str) -> Program:
    return Program.of(file, largest_buffer(call), **macros)


def element(dtype: DTypeLike) -> str:
    """A macro's value that names a dtype to `STORED`, `WIDEN` and `NARROW`."""
    return np.dtype(dtype).name.upper()


class Divisor(NamedTuple):
    """A multiplication and a shift that divide numbers below 2**31 by `value`."""

    value: int
    magic: int
    shift: int


def divisor(value: int) -> Divisor:
    shift = (int(value) - 1).bit_length()
    return Divisor(value, (((1 << shift) - int(value)) << 32) // int(value) + 1, shift)


def divisors(**values: int) -> dict[str, Divisor]:
    """Several fields of a plan that are each a `Divisor`."""
    return {name: divisor(value) for name, value in values.items()}


def fill_fields(fill: bytes) -> dict[str, int]:
    """The `Fill` for a `fill` option."""
    low, high = np.frombuffer(fill_pattern(fill), np.uint64).tolist()
    return {"low": low, "high": high}


def widest_unit(element_bytes: int, counts: Sequence[int]) -> int:
    """How many adjacent elements one item can move, given counts that it has to divide."""
    return int(np.gcd.reduce([WIDEST_UNIT // element_bytes, *counts]))
