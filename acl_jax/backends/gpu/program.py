"""A kernel source file with its macros, and the numbers that `common.cl` has types for."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi import native
from acl_jax.core.call import Call

_INCLUDE = re.compile(r'^#include "(\w+)\.cl"$', re.MULTILINE)
WIDE_FROM = 2**29  # elements; padded positions and mirror periods reach twice a tensor's size


class Program(NamedTuple):
    """A file in `kernels/opencl` and its macros, whose values are never a user's text."""

    file: str
    macros: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, file: str, largest: int, **macros: int | str) -> Program:
        """`largest` is the number of elements in the largest buffer."""
        values = {"WIDE_INDEX": index_bytes(largest) == 8, "UNIT_BYTES": 1} | macros
        return cls(
            file, tuple(sorted((k, v if isinstance(v, str) else int(v)) for k, v in values.items()))
        )

    def source(self, language: str) -> str:
        defined = "".join(f"#define {name} {value}\n" for name, value in self.macros)
        return defined + "".join(map(_text, (f"prelude_{language}", "common", self.file)))

    def __str__(self) -> str:
        return f"{self.file}.cl " + " ".join(f"{name}={value}" for name, value in self.macros)


def index_bytes(largest: int) -> int:
    """The size of `index_t`."""
    return 8 if largest >= WIDE_FROM else 4


@functools.cache
def _text(file: str) -> str:
    (path,) = native.directory().glob(f"opencl/*/{file}.cl")  # names are unique among the families
    return _INCLUDE.sub(lambda match: _text(match[1]), path.read_text())


def largest_buffer(call: Call) -> int:
    operands = [operand for operand in (*call.operands, *call.results) if operand is not None]
    return int(max(x.whole.size for x in operands))


def program(call: Call, file: str, **macros: int | str) -> Program:
    return Program.of(file, largest_buffer(call), **macros)


def element(dtype: Any) -> str:
    """A macro's value that names a dtype to `STORED`, `WIDEN` and `NARROW`."""
    return np.dtype(dtype).name.upper()


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of a `Divisor`: a multiplication and a shift that divide numbers below 2**31."""
    shift = (int(value) - 1).bit_length()
    return value, (((1 << shift) - int(value)) << 32) // int(value) + 1, shift


def widest_unit(element_bytes: int, counts: Sequence[int]) -> int:
    """How many adjacent elements one item can move, given counts that it has to divide."""
    return int(np.gcd.reduce([16 // element_bytes, *counts]))
