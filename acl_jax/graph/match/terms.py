"""A normal form for smooth functions of one variable: sums of products, with exact coefficients.

Each term is a power of `x` times factors such as `logistic(p(x))`, where `p` is a polynomial.
`tanh`, `erf`, `erfc` and `1 / (1 + exp(p))` are all written with these, so different spellings of
a function have one form. Coefficients are fractions: a tiny constant is never rounded away.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

_MOST_TERMS = 16  # no activation has more than four; squaring a sum again and again would explode
_HIGHEST_POWER = 8
_AT_ZERO = {"exp": Fraction(1), "logistic": Fraction(1, 2), "step": Fraction(1, 2)}


class NoNormalForm(Exception):
    """The function is not one that these forms can express."""


class Factor(NamedTuple):
    """`function(p(x))`: "exp", "logistic", "step" for (1 + erf) / 2, or a free symbol's name."""

    function: str
    argument: tuple[tuple[int, Fraction], ...] = ()  # the powers of `p`, and their coefficients

    def negate_argument(self, function: str) -> Factor:
        return Factor(function, tuple((power, -c) for power, c in self.argument))


class Product(NamedTuple):
    power: int = 0  # of x
    factors: tuple[Factor, ...] = ()


@dataclasses.dataclass(frozen=True)
class Sum:
    """Products with their coefficients, in order. None of those is zero."""

    terms: tuple[tuple[Product, Fraction], ...] = ()

    @classmethod
    def of(cls, terms: Iterable[tuple[Product, Fraction]]) -> Sum:
        totals: dict[Product, Fraction] = {}
        for product, coefficient in terms:
            for simpler, sign in _cancel_exponentials(product):
                totals[simpler] = totals.get(simpler, Fraction()) + sign * coefficient
        if len(totals) > _MOST_TERMS or any(
            product.power + len(product.factors) > _HIGHEST_POWER for product in totals
        ):
            raise NoNormalForm
        return cls(tuple(sorted(term for term in totals.items() if term[1])))

    def __add__(self, other: Sum) -> Sum:
        return Sum.of(self.terms + other.terms)

    def __neg__(self) -> Sum:
        return self * constant(-1)

    def __sub__(self, other: Sum) -> Sum:
        return self + -other

    def __mul__(self, other: Sum) -> Sum:
        return Sum.of(
            (Product(p.power + q.power, tuple(sorted(p.factors + q.factors))), a * b)
            for p, a in self.terms
            for q, b in other.terms
        )

    def __truediv__(self, other: Sum) -> Sum:
        """Divides by a number, or by a multiple of `1 + exp(p)`."""
        match other.terms:
            case [(Product(0, ()), scale)]:
                return self * constant(1 / scale)
            case [(Product(0, ()), scale), (Product(0, [Factor("exp", p)]), same)] if same == scale:
                exponent = Sum.of((Product(power), c) for power, c in p)
                return self * constant(1 / scale) * sigmoidal("logistic", -exponent)
        raise NoNormalForm

    def __pow__(self, exponent: int) -> Sum:
        if abs(exponent) > _HIGHEST_POWER:
            raise NoNormalForm
        if exponent < 0:
            return ONE / self**-exponent
        return self * self ** (exponent - 1) if exponent else ONE

    @property
    def is_polynomial(self) -> bool:
        return not any(product.factors for product, _ in self.terms)

    def polynomial(self) -> dict[int, Fraction]:
        """The coefficient of each power of `x`, in rising order."""
        if not self.is_polynomial:
            raise NoNormalForm
        return {product.power: coefficient for product, coefficient in self.terms}

    def at(self, x: Fraction) -> Fraction:
        """The value at `x`, which is known only where the argument of every factor is zero."""
        total = Fraction()
        for (power, factors), coefficient in self.terms:
            for function, argument in factors:
                inside = sum((c * x**k for k, c in argument), Fraction())
                if function not in _AT_ZERO or inside:
                    raise NoNormalForm
                coefficient *= _AT_ZERO[function]
            total += coefficient * x**power
        return total


def constant(number: float | Fraction) -> Sum:
    return Sum.of([(Product(), Fraction(number))])


def symbol(name: str) -> Sum:
    """A variable other than `x`."""
    return Sum.of([(Product(0, (Factor(name),)), Fraction(1))])


def applied(function: str, argument: Sum) -> Sum:
    factor = Factor(function, tuple(argument.polynomial().items()))
    return Sum.of([(Product(0, (factor,)), Fraction(1))])


def sigmoidal(function: str, argument: Sum) -> Sum:
    """A function for which `f(-p) = 1 - f(p)`, written with the `p` that rises in the end."""
    if argument.terms and argument.terms[-1][1] < 0:
        return ONE - applied(function, -argument)
    return applied(function, argument)


def _cancel_exponentials(product: Product) -> list[tuple[Product, int]]:
    """Uses `exp(p) s(p) = exp(p) - s(p)` and `exp(-p) s(p) = 1 - s(p)`, for the logistic `s`."""
    match product.factors:
        case [Factor("exp") as exp, Factor("logistic") as logistic]:
            rest = Product(product.power, (logistic,)), -1
            if exp.argument == logistic.argument:
                return [(Product(product.power, (exp,)), 1), rest]
            if exp.negate_argument("logistic") == logistic:
                return [(Product(product.power), 1), rest]
    return [(product, 1)]


ZERO, ONE = Sum(), constant(1)
X = Sum.of([(Product(1), Fraction(1))])
