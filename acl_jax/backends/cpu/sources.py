"""Finds what the C++ source of a kernel declares: its plan, its tables' rows and its constants."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

import numpy as np

from acl_jax.backends.abi import native
from acl_jax.backends.abi.declarations import Declarations, Fields

_INCLUDE = re.compile(r'^#include "kernels/cpu/(.+)"$', re.MULTILINE)
_KERNEL = re.compile(r"^void (\w+)\(const (\w+)& plan, Context& context\)", re.MULTILINE)


@functools.cache
def _read(file: str) -> str:
    return (native.directory() / "cpu" / file).read_text(encoding="utf-8")


@functools.cache
def _entry_points() -> dict[str, tuple[str, str]]:
    """For each kernel: the file that defines it, and the name of its plan's struct."""
    files = [f"{path.parent.name}/{path.name}" for path in native.directory().glob("cpu/*/*.cc")]
    return {
        kernel: (file, struct)
        for file in files
        for kernel, struct in _KERNEL.findall(_read(file))
        if f"ACL_KERNEL({kernel})" in _read(file)
    }


@functools.cache
def declared_in(file: str) -> Declarations:
    """What a file under `kernels/cpu` declares, with the headers that it includes."""
    files = [file]
    for each in files:
        files += [name for name in _INCLUDE.findall(_read(each)) if name not in files]
    return Declarations("".join(map(_read, reversed(files))))


def declared_for(kernel: str) -> Declarations:
    return declared_in(_entry_points()[kernel][0])


def encode_plan(kernel: str, fields: Fields) -> np.ndarray:
    """The kernel's plan, as int64 words."""
    return declared_for(kernel).encode(_entry_points()[kernel][1], fields)


def encode_table(kernel: str, struct: str, rows: Iterable[Fields]) -> np.ndarray:
    """A buffer from which the kernel reads an array of `struct`."""
    return declared_for(kernel).table(struct, rows)
