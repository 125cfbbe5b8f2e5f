"""Patterns, which describe a formula from its result back to its operands.

    x, epsilon = Capture(), Number()
    total = Apply("reduce_sum", x * x)
    rms_norm = x * Rearranged(Apply("rsqrt", total / Number() + epsilon))

A pattern that occurs twice, as `x` does here, must stand for the same thing both times. A match
is indexed by patterns: `match.value(x)`, `match.number(epsilon)`, `match.node(total).params`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from acl_jax.graph.nodes import Node, Value


class Pattern:
    """Arithmetic on patterns and numbers makes the pattern of that arithmetic."""

    def __add__(self, other: Pattern | float) -> Apply:
        return Apply(("add", "add_any"), self, other)

    def __sub__(self, other: Pattern | float) -> Apply:
        return Apply("sub", self, other)

    def __mul__(self, other: Pattern | float) -> Apply:
        return Apply("mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Apply:
        return Apply("div", self, other)

    def __or__(self, other: Pattern) -> Either:
        return Either(self, other)


@dataclasses.dataclass(frozen=True, eq=False)
class Capture(Pattern):
    """Any value for which `where` holds."""

    where: Callable[[Value], bool] = lambda value: True


@dataclasses.dataclass(frozen=True, eq=False)
class Number(Pattern):
    """A constant whose elements are all one number: exactly `equals`, in its dtype, if given."""

    equals: float | None = None


class Apply(Pattern):
    """The result of a node of one of these kinds, for which `where` holds.

    Operands that commute match in either order. Where the pattern occurs twice, the model may have
    computed it twice, with equal parameters.
    """

    def __init__(
        self,
        kinds: str | tuple[str, ...],
        *operands: Pattern | float,
        where: Callable[[Node], bool] = lambda node: True,
    ) -> None:
        self.kinds, self.where = (kinds,) if isinstance(kinds, str) else kinds, where
        self.operands = tuple(x if isinstance(x, Pattern) else Number(x) for x in operands)


class Either(Pattern):
    """The first of the options with which the whole pattern matches."""

    def __init__(self, *options: Pattern) -> None:
        self.options = options


@dataclasses.dataclass(frozen=True, eq=False)
class Rearranged(Pattern):
    """`inner` after any number of transposes, broadcasts and changes of unit axes, even none.

    The caller must check `match.axes(pattern)`, which says where each axis came from.
    """

    inner: Pattern


def optional(kind: str, operand: Pattern) -> Either:
    """`operand`, with or without a node of this kind after it."""
    return Apply(kind, operand) | operand
