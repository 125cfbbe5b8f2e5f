"""Follows what each axis means through transposes, reshapes, broadcasts and products.

A *factor* is an index with a size, such as the head. Each axis of an array is a *run* of factors,
the first of which varies slowest. A reshape deals the same factors out to other axes, and may split
one into parts, which then holds for every array that has it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import lax

from acl_jax.graph.axes import rearrangement
from acl_jax.graph.builder import Builder
from acl_jax.graph.nodes import Equation, Node, Shape, Value

Producers = Mapping[Value, Node]


@dataclasses.dataclass(eq=False)
class Factor:
    size: int
    parts: tuple[Factor, ...] = ()

    def split(self, outer: int) -> None:
        self.parts = type(self)(outer), type(self)(self.size // outer)


class Open(Factor):
    """A factor that a broadcast has made, until it meets the one that it stands for."""


Run = tuple[Factor, ...]


def new_run(size: int) -> Run:
    return () if size == 1 else (Factor(size),)


def finest(*runs: Iterable[Factor]) -> Run:
    """The factors of all these runs in order, with each that was split replaced by its parts."""
    factors = itertools.chain(*runs)
    return tuple(part for f in factors for part in (finest(f.parts) if f.parts else (f,)))


def size_of(run: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in run)


def among(run: Iterable[Factor], others: Collection[Factor]) -> Run:
    return tuple(factor for factor in finest(run) if factor in others)


def without(run: Iterable[Factor], others: Collection[Factor]) -> Run:
    return tuple(factor for factor in finest(run) if factor not in others)


def identify(first: Run, second: Run) -> bool:
    """Makes two runs of one size the same, if splitting factors and settling `Open` ones can."""
    while (first := finest(first)) and (second := finest(second)):
        small, large = sorted((first[0], second[0]), key=lambda factor: factor.size)
        if small is large:
            first, second = first[1:], second[1:]
        elif small.size < large.size and large.size % small.size == 0:
            large.split(small.size)
        elif small.size == large.size and isinstance(small, Open):
            small.parts = (large,)
        elif small.size == large.size and isinstance(large, Open):
            large.parts = (small,)
        else:
            return False
    return True


class Labeled(NamedTuple):
    """A value, with a run for each axis. It does not vary along an axis whose run is empty."""

    value: Value
    runs: tuple[Run, ...]

    @classmethod
    def anew(cls, value: Value) -> Labeled:
        return cls(value, tuple(map(new_run, value.shape)))

    @property
    def order(self) -> Run:
        """Its factors, as they lie in memory."""
        return finest(*self.runs)

    def along(self, axes: Iterable[int]) -> Run:
        return finest(*(self.runs[axis] for axis in axes))

    def is_same(self, other: Labeled) -> bool:
        return self.value is other.value and self.order == other.order

    def operand(self, x: Value) -> Labeled:
        """An operand of the elementwise operation that gives this value."""
        runs = (run if size != 1 else () for run, size in zip(self.runs, x.shape, strict=False))
        return Labeled(x, tuple(runs))


def is_view(node: Node) -> bool:
    """Whether it only moves or repeats its operand's elements."""
    return node.kind in ("reshape", "copy") or rearrangement(node) is not None


def before_view(result: Labeled, node: Node) -> Labeled | None:
    """The operand of a view. None if a reshape cuts across the factors."""
    x = node.operands[0]
    if node.kind == "copy":
        return Labeled(x, result.runs)
    if (axes := rearrangement(node)) is not None:
        found = dict(zip(axes, result.runs, strict=True))
        return Labeled(x, tuple(found.get(axis, ()) for axis in range(x.ndim)))
    read = node.params.get("dimensions") or range(x.ndim)
    runs = _regroup(result.order, [x.shape[axis] for axis in read])
    return None if runs is None else Labeled(x, tuple(runs[read.index(a)] for a in range(x.ndim)))


def after_view(x: Labeled, node: Node) -> Labeled | None:
    """The result of a view. None if a reshape cuts across the factors."""
    if node.kind == "copy":
        return Labeled(node.output, x.runs)
    if (axes := rearrangement(node)) is not None:
        return Labeled(node.output, tuple(() if axis is None else x.runs[axis] for axis in axes))
    runs = _regroup(x.along(node.params.get("dimensions") or range(len(x.runs))), node.output.shape)
    return None if runs is None else Labeled(node.output, runs)


def _regroup(order: Run, shape: Sequence[int]) -> tuple[Run, ...] | None:
    if size_of(order) != math.prod(shape):
        return None
    pending, runs = list(order), []
    for size in shape:
        run: list[Factor] = []
        while (missing := size // size_of(run)) > 1:
            factor = pending.pop(0)
            if missing % factor.size:
                if factor.size % missing:
                    return None
                factor.split(missing)
                factor, pending = factor.parts[0], [factor.parts[1], *pending]
            run.append(factor)
        runs.append(tuple(run))
    return tuple(runs)


def skip_views(x: Labeled, producers: Producers, *, broadcasts: bool = True) -> Labeled:
    """The earliest value of which `x` is a view."""
    while (node := producers.get(x.value)) and is_view(node):
        is_allowed = broadcasts or node.operands[0].size == x.value.size
        if not is_allowed or (earlier := before_view(x, node)) is None:
            break
        x = earlier
    return x


class ProductAxes(NamedTuple):
    """The axes of one operand of a `dot_general`."""

    batch: Sequence[int]
    summed: Sequence[int]
    free: Sequence[int]

    @classmethod
    def of(cls, product: Node, side: int) -> ProductAxes:
        summed, batch = (pair[side] for pair in product.params["dimension_numbers"])
        axes = range(product.operands[side].ndim)
        return cls(batch, summed, [axis for axis in axes if axis not in (*batch, *summed)])

    def label(self, value: Value, *runs: Iterable[Run]) -> Labeled:
        """Gives the value the runs for its batch axes, its summed ones and its free ones."""
        found = dict(zip(itertools.chain(*self), itertools.chain(*runs), strict=True))
        return Labeled(value, tuple(found[axis] for axis in range(value.ndim)))


def label_partner(product: Node, side: int, x: Labeled, free: Iterable[Run]) -> Labeled:
    """The operand that `x`, on this side, is multiplied by. `free` are the runs of its own axes."""
    axes = ProductAxes.of(product, side)
    shared = ([x.runs[axis] for axis in each] for each in (axes.batch, axes.summed))
    return ProductAxes.of(product, 1 - side).label(product.operands[1 - side], *shared, free)


def label_result(product: Node, side: int, x: Labeled, partner: Labeled) -> Labeled:
    left, right = (partner, x) if side else (x, partner)
    first, second = ProductAxes.of(product, 0), ProductAxes.of(product, 1)
    runs = [left.runs[axis] for axis in (*first.batch, *first.free)]
    return Labeled(product.output, (*runs, *(right.runs[axis] for axis in second.free)))


def label_operands(product: Node, result: Labeled) -> tuple[Labeled, Labeled]:
    """Both operands of the product that gives `result`. What it sums over gets new factors."""
    x, axes = product.operands[0], ProductAxes.of(product, 0)
    batch, end = len(axes.batch), len(axes.batch) + len(axes.free)
    summed = [new_run(x.shape[axis]) for axis in axes.summed]
    left = axes.label(x, result.runs[:batch], summed, result.runs[batch:end])
    return left, label_partner(product, 0, left, result.runs[end:])


def sharded_factors(x: Labeled) -> set[Factor | None]:
    """The slowest factor of each axis that is explicitly sharded. None if it has none."""
    return {next(iter(x.along([axis])), None) for axis in x.value.sharded}


def arrange(builder: Builder, x: Labeled, runs: Sequence[Run]) -> Value:
    """`x` with these runs for its axes. It is repeated along the factors that it lacks."""
    runs, sharded = [finest(run) for run in runs], sharded_factors(x)

    def reshape_to(value: Value, runs: Sequence[Run]) -> Value:
        shape = tuple(map(size_of, runs))
        if not sharded or shape == value.shape:
            return builder.reshape(value, shape)
        axes = [axis for axis, run in enumerate(runs) if sharded & set(run)]
        op = Equation(reshape, {"new_sizes": shape, "axis": axes[0]})
        return builder.add(op, [value], shape, sharded=axes)

    value, wanted = x.value, among(finest(*runs), x.order)
    if wanted != x.order:
        pieces = _common_pieces(x.runs, runs)
        moved = sorted(range(len(pieces)), key=lambda axis: wanted.index(pieces[axis][0]))
        value = builder.arrange(reshape_to(value, pieces), tuple(moved))
    if wanted != finest(*runs):
        value = reshape_to(value, [among([factor], wanted) for factor in finest(*runs)])
        value = builder.broadcast(value, tuple(factor.size for factor in finest(*runs)))
    return reshape_to(value, runs)


def _common_pieces(source: Sequence[Run], target: Sequence[Run]) -> list[Run]:
    """The longest runs that lie within an axis of both, in the order of the first."""
    neighbours = {pair for run in target for pair in itertools.pairwise(run)}
    pieces: list[Run] = []
    for run in map(finest, source):
        for place, factor in enumerate(run):
            continues = place > 0 and (run[place - 1], factor) in neighbours
            pieces.append((*pieces.pop(), factor) if continues else (factor,))
    return pieces


def reshape(x: jax.Array, *, new_sizes: Shape, axis: int) -> jax.Array:
    """Reshapes an array with one explicitly sharded axis, whose place `axis` takes."""
    sharding = jax.typeof(x).sharding
    (entry,) = filter(None, sharding.spec)
    spec = jax.P(*(entry if each == axis else None for each in range(len(new_sizes))))
    return lax.reshape(x, new_sizes, out_sharding=sharding.update(spec=spec))
