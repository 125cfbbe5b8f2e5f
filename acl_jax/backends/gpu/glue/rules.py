"""The table of rules, which say what a primitive does to formulas, and what the rules share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.typing import DTypeLike

from acl_jax.backends.gpu.glue.kernels import Kernels
from acl_jax.backends.gpu.glue.programs import fits
from acl_jax.regions.formula import Formula, Shape, apply_elementwise
from acl_jax.regions.steps import Step

Rule = Callable[..., Formula | list[Formula]]  # of the kernels, the step and its operands
Refusal = Callable[[Step], str | None]
RULES: dict[str, Rule] = {}
REFUSALS: dict[str, Refusal] = {}


def rule(*names: str, why_not: Refusal = lambda step: None) -> Callable[[Rule], Rule]:
    def register(translate: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, translate))
        REFUSALS.update(dict.fromkeys(names, why_not))
        return translate

    return register


def apply(kernels: Kernels, name: str, dtype: DTypeLike, *operands: Formula) -> Formula:
    """Stores the longest operands until the operation fits in one kernel."""
    current = list(operands)
    while not fits(result := apply_elementwise(name, dtype, *current)):
        longest = max(current, key=lambda operand: len(operand.terms))
        stored = kernels.store(longest)
        current = [stored if operand is longest else operand for operand in current]
    return result


def convert_to(kernels: Kernels, x: Formula, dtype: DTypeLike) -> Formula:
    return result if fits(result := x.convert(dtype)) else kernels.store(x).convert(dtype)


def move(kernels: Kernels, x: Formula, moved: Callable[[Formula], Formula | None]) -> Formula:
    """`moved(x)`, of a stored `x` if that fails or does not fit."""
    result = moved(x)
    if result is None or not fits(result):
        result = moved(kernels.store(x))
    assert result is not None
    return result


def reshape_to(kernels: Kernels, x: Formula, shape: Shape) -> Formula:
    return move(kernels, x, lambda x: x.reshape(shape))


def identity_of(name: str, dtype: np.dtype) -> float:
    """The number that the operation `name` ignores."""
    if dtype.kind not in "biu":
        lowest, highest, ones = -math.inf, math.inf, 1
    elif dtype.kind == "b":
        lowest, highest, ones = 0, 1, 1
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        ones = -1 if lowest else int(highest)
    return {"add": 0, "mul": 1, "max": lowest, "min": highest, "and": ones, "or": 0}[name]


def reduce_along(kernels: Kernels, name: str, x: Formula, axes: Sequence[int]) -> Formula:
    result = kernels.reduce(x, axes, name, identity_of(name, x.dtype))
    return result if fits(result) else kernels.store(result)


def pad(kernels: Kernels, x: Formula, fill: Formula, margins: Sequence[Sequence[int]]) -> Formula:
    """As `lax.pad`."""
    sides = zip(x.shape, margins, strict=True)
    shape = tuple(low + high + n + (n - 1) * gap for n, (low, high, gap) in sides)
    spans = []
    for length, padded, (low, _, gap) in zip(x.shape, shape, margins, strict=True):
        pitch = gap + 1
        first = max(0, -(low // pitch))  # a negative margin cuts elements off
        count = min(length, -((low - padded) // pitch)) - first
        spans.append((first, count, low + first * pitch, pitch))
    if not any(map(any, margins)):
        return x
    firsts, counts, starts, pitches = zip(*spans, strict=True)
    result = kernels.copy(move(kernels, fill, lambda fill: fill.broadcast(shape)))
    if min(counts) > 0:
        kernels.write(x.slice(firsts, counts), result.slice(starts, counts, pitches))
    return result
