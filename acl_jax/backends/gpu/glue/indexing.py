"""Rules for steps that read or write at computed positions. None of them leaves its buffer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from acl_jax.backends.gpu.glue.kernels import Kernels
from acl_jax.backends.gpu.glue.programs import fits, together
from acl_jax.backends.gpu.glue.rules import apply, convert_to, move, rule
from acl_jax.backends.gpu.glue.spellings import FLOATS, has_spelling
from acl_jax.regions.formula import INDEX, Formula, Shape
from acl_jax.regions.glue import SCATTERS
from acl_jax.regions.steps import Step, Variable

_Mode = lax.GatherScatterMode


class _Start(NamedTuple):
    """Where a slice starts along one axis."""

    asked: Formula  # the index
    last: int  # the largest index at which the slice fits
    stride: int


def why_too_large(step: Step) -> str | None:
    return "it indexes 2**31 elements or more" if step.inputs[0].size >= 2**31 else None


def look_up(kernels: Kernels, view: Formula, offsets: Formula) -> Formula:
    return move(kernels, offsets, view.look_up)


def take_along(kernels: Kernels, x: Formula, positions: Formula, axis: int) -> Formula:
    """The elements of a stored `x` at these positions along `axis`, which are all inside it."""
    stride = Formula.number(x.accesses[0].strides[axis], INDEX)
    axes = [None if each == axis else each for each in range(len(x.shape))]
    offsets = apply(kernels, "mul", INDEX, positions, stride)
    return look_up(kernels, x.arrange(axes, positions.shape), offsets)


def _locate(kernels: Kernels, starts: Sequence[_Start], tests: bool) -> tuple[Formula, Formula]:
    """The offset of the nearest slice that fits; and, with `tests`, whether it was asked for."""
    compute = functools.partial(apply, kernels)
    offsets, inside = [], []
    for index, last, stride in starts:
        dtype = index.dtype
        clamped = compute(
            "min", dtype, index, Formula.number(min(last, np.iinfo(dtype).max), dtype)
        )
        clamped = compute("max", dtype, clamped, Formula.number(0, dtype))
        inside += [compute("eq", bool, index, clamped)] if tests else []
        position = convert_to(kernels, clamped, INDEX)
        offsets.append(compute("mul", INDEX, position, Formula.number(stride, INDEX)))
    add, both = functools.partial(compute, "add", INDEX), functools.partial(compute, "and", bool)
    return (
        functools.reduce(add, offsets or [Formula.number(0, INDEX)]),
        functools.reduce(both, inside or [Formula.number(True, bool)]),
    )


def _corner(
    kernels: Kernels,
    x: Formula,
    shape: Shape,
    known: Sequence[Variable],
    indices: Sequence[Formula],
) -> tuple[list[int], Formula | None]:
    """Where a slice of `x` starts: along axes with a known index, and an offset for the rest."""
    fixed, starts = [], []
    for axis, (variable, index) in enumerate(zip(known, indices, strict=True)):
        last = x.shape[axis] - shape[axis]
        is_known = variable.value is not None
        fixed.append(min(max(int(np.asarray(variable.value)), 0), last) if is_known else 0)
        if last and not is_known:
            starts.append(_Start(index, last, x.accesses[0].strides[axis]))
    return fixed, _locate(kernels, starts, False)[0] if starts else None


@rule("dynamic_slice", why_not=why_too_large)
def _slice(kernels: Kernels, step: Step, x: Formula, *indices: Formula) -> Formula:
    shape, known = step.outputs[0].shape, step.inputs[1:]
    x = kernels.store(x) if any(index.value is None for index in known) else x
    corner, offset = _corner(kernels, x, shape, known, indices)
    part = x.slice(corner, shape)
    return look_up(kernels, part, offset) if offset else part


@rule("dynamic_update_slice", why_not=why_too_large)
def _update(kernels: Kernels, step: Step, x: Formula, new: Formula, *indices: Formula) -> Formula:
    corner, offset = _corner(kernels, x, new.shape, step.inputs[2:], indices)
    if offset:
        _put(kernels, new, x.slice(corner, new.shape), offset, "", range(len(x.shape)))
    else:
        kernels.write(new, x.slice(corner, new.shape))
    return x


def _put(
    kernels: Kernels, new: Formula, view: Formula, offsets: Formula, name: str, apart: Sequence[int]
) -> None:
    if not fits(together([new, offsets])):
        new, offsets = kernels.store(new), kernels.store(offsets)
    kernels.scatter(new, view, offsets, name, apart)


@dataclasses.dataclass(frozen=True)
class _Slices:
    """The axes of a gather or a scatter, in the order of JAX's dimension numbers."""

    within: Sequence[int]  # those of the slices' array that go along a slice
    dropped: Sequence[int]  # the operand's along which a slice has one element and no axis
    indexed: Sequence[int]  # the operand's to which the indices apply
    batch: Sequence[int]  # the operand's that go with `index_batch`
    index_batch: Sequence[int]

    def operand_axes(self, rank: int, count: int) -> list[int | None]:
        """The operand's axis that goes with each of the `count` axes of the slices' array."""
        along = [axis for axis in range(rank) if axis not in (*self.dropped, *self.batch)]
        across = [axis for axis in range(count) if axis not in self.within]
        axes = dict(zip(self.within, along, strict=True))
        axes |= {across[i]: axis for i, axis in zip(self.index_batch, self.batch, strict=True)}
        return [axes.get(axis) for axis in range(count)]

    def locate(
        self, kernels: Kernels, x: Formula, indices: Formula, shape: Shape, tests: bool
    ) -> tuple[Formula, Formula, Formula]:
        """A view of a stored `x` in which every slice is at the start, and `_locate`'s results."""
        axes, across = self.operand_axes(len(x.shape), len(shape)), iter(range(len(shape)))
        places = [None if axis in self.within else next(across) for axis in range(len(shape))]
        rows, starts = indices.shape[:-1], []
        for column, axis in enumerate(self.indexed):
            index = indices.slice([*[0] * len(rows), column], [*rows, 1]).arrange(places)
            size = shape[axes.index(axis)] if axis in axes else 1
            starts.append(_Start(index, x.shape[axis] - size, x.accesses[0].strides[axis]))
        return x.arrange(axes, shape), *_locate(kernels, starts, tests)


@rule("gather", why_not=why_too_large)
def _gather(kernels: Kernels, step: Step, x: Formula, indices: Formula) -> Formula:
    slices, shape = _Slices(*step.params["dimension_numbers"]), step.outputs[0].shape
    fills = step.params["mode"] == _Mode.FILL_OR_DROP
    view, offsets, inside = slices.locate(kernels, kernels.store(x), indices, shape, fills)
    found = look_up(kernels, view, offsets)
    if not fills:
        return found
    fill = Formula.number(step.params["fill_value"], x.dtype)
    return apply(kernels, "select", x.dtype, inside, fill, found)


def _combiner(step: Step) -> str:
    name = step.name.partition("-")[2]
    return {"add": "or", "mul": "and"}.get(name, name) if step.inputs[0].dtype == bool else name


def _why_not_scatter(step: Step) -> str | None:
    name, dtype = _combiner(step), step.inputs[0].dtype
    if not name and "update_jaxpr" not in step.params:  # which only None can be
        return "it applies a function at each index"
    if name and not has_spelling(name, dtype):
        return f"it has no kernel for {step.name} of {dtype}"
    return why_too_large(step)


@rule(*SCATTERS, why_not=_why_not_scatter)
def _scatter(kernels: Kernels, step: Step, x: Formula, indices: Formula, new: Formula) -> Formula:
    name, is_unique = _combiner(step), step.params["unique_indices"]
    if x.dtype in FLOATS[1:] and name == "add" and not is_unique:  # sums, like all, in float32
        wide = kernels.copy(convert_to(kernels, x, np.float32))
        _scatter(kernels, step, wide, indices, convert_to(kernels, new, np.float32))
        return wide.convert(x.dtype)
    slices, drops = _Slices(*step.params["dimension_numbers"]), step.params["mode"] != _Mode.CLIP
    view, offsets, inside = slices.locate(kernels, x, indices, new.shape, drops)
    if drops:
        offsets = apply(kernels, "select", INDEX, inside, Formula.number(-1, INDEX), offsets)
    axes = slices.operand_axes(len(x.shape), len(new.shape))
    apart = [
        place
        for place, axis in enumerate(axes)
        if (is_unique and drops) or axis not in (None, *slices.indexed)
    ]
    _put(kernels, new, view, offsets, name, apart)
    return x
