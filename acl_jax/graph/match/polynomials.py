"""Polynomials in arrays, and in the sums along their rows, in a normal form."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping

Monomial = frozenset[tuple[Hashable, int]]  # symbols and their powers


@dataclasses.dataclass(frozen=True)
class Indicator:
    """A symbol that is zero or one, and so is its own square."""

    number: int


@dataclasses.dataclass(frozen=True)
class _RowSum:
    """The symbol for a sum along a row, which is the same all along it."""

    of: Monomial


@dataclasses.dataclass(frozen=True)
class Polynomial:
    terms: Mapping[Monomial, float]

    @classmethod
    def symbol(cls, name: Hashable) -> Polynomial:
        return cls({frozenset([(name, 1)]): 1.0})

    @classmethod
    def number(cls, number: float) -> Polynomial:
        return _collect([(frozenset(), number)])

    def __add__(self, other: Polynomial) -> Polynomial:
        return _collect([*self.terms.items(), *other.terms.items()])

    def plus(self, other: Polynomial, tolerance: float) -> Polynomial:
        """The sum, without the terms that cancel to within `tolerance`."""
        total = (self + other).terms.items()
        return Polynomial(
            {m: f for m, f in total if abs(f) > tolerance * abs(self.terms.get(m, 0))}
        )

    def __neg__(self) -> Polynomial:
        return self * Polynomial.number(-1)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        return _collect(
            (_multiply([*one, *another]), a * b)
            for one, a in self.terms.items()
            for another, b in other.terms.items()
        )

    def power(self, exponent: int) -> Polynomial | None:
        """None unless it is one term of row sums, which are never zero."""
        if len(self.terms) != 1:
            return None
        ((monomial, factor),) = self.terms.items()
        if not all(isinstance(name, _RowSum) for name, _ in monomial):
            return None
        raised = _multiply((name, power * exponent) for name, power in monomial)
        return Polynomial({raised: factor**exponent})

    def sum_rows(self) -> Polynomial:
        def add_up(monomial: Monomial) -> Monomial:
            fixed = {each for each in monomial if isinstance(each[0], _RowSum)}
            return _multiply([*fixed, (_RowSum(monomial - fixed), 1)])

        return _collect((add_up(monomial), factor) for monomial, factor in self.terms.items())

    def ratio_to(self, other: Polynomial, tolerance: float = 1e-9) -> float | None:
        """The number by which `other` must be multiplied to give this one, if there is one."""
        if self.terms.keys() != other.terms.keys() or not self.terms:
            return None
        first, *rest = (factor / other.terms[each] for each, factor in self.terms.items())
        return (
            first if all(math.isclose(first, ratio, rel_tol=tolerance) for ratio in rest) else None
        )


def _multiply(symbols: Iterable[tuple[Hashable, int]]) -> Monomial:
    powers = collections.Counter[Hashable]()
    for name, power in symbols:
        powers[name] = 1 if isinstance(name, Indicator) else powers[name] + power
    return frozenset(each for each in powers.items() if each[1])


def _collect(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    total = collections.defaultdict[Monomial, float](float)
    for monomial, factor in terms:
        total[monomial] += factor
    return Polynomial({monomial: factor for monomial, factor in total.items() if factor})
