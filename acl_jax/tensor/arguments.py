"""Parsers that turn each accepted spelling of an argument into one form, or raise.

Each is named after what it returns. Messages name the argument, and `entry_point` puts the
operator's name in front.
"""

from __future__ import annotations

import functools
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from acl_jax.errors import ValidationError

Pair = tuple[int, int]
Sides = tuple[Pair, Pair]  # ((top, bottom), (left, right))
AXIS_NAMES = ("depth", "height", "width")
_ENDS = ("(front, back)", "(top, bottom)", "(left, right)")

_P = ParamSpec("_P")
_R = TypeVar("_R")


def entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes every `ValidationError` from `function` start with the name the user called."""

    @functools.wraps(function)
    def name_errors(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except ValidationError as error:
            cause = getattr(error, "unnamed", str(error))
            error.args = (f"{function.__name__}: {cause}",)
            vars(error)["unnamed"] = cause  # an outer operator replaces the name
            raise

    return name_errors


def is_traced(value: object) -> bool:
    """Whether any leaf of `value` is unknown while tracing."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def require_static(name: str, value: object) -> None:
    if is_traced(value):
        raise ValidationError(
            f"{name} is a traced value, but must be known while tracing; "
            "pass a Python value, or list it in jit's static_argnums"
        )


def is_sequence(value: object) -> bool:
    return isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) > 0


def _to_host(name: str, value: Any) -> Any:
    """Converts a JAX array to NumPy: under `jit`, indexing even a concrete one gives tracers."""
    require_static(name, value)
    return np.asarray(value) if isinstance(value, jax.Array) else value


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    require_static(name, value)
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise ValidationError(f"{name} must be an integer, got {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValidationError(f"{name} must be at least {minimum}, got {number}")
    return number


def flag(name: str, value: object) -> bool:
    require_static(name, value)
    if is_sequence(value) or value not in (False, True):
        raise ValidationError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def environment_flag(name: str, default: bool) -> bool:
    setting = os.environ.get(name, "").strip()
    if setting not in ("", "0", "1"):
        raise ValidationError(f"{name} must be 0 or 1, got {setting!r}")
    return setting == "1" if setting else default


def real(name: str, value: Any, *, positive: bool = False, finite: bool = True) -> float:
    require_static(name, value)
    try:
        if isinstance(value, (str, bytes)) or is_sequence(value):
            raise TypeError
        number = float(value)
    except (TypeError, OverflowError):
        raise ValidationError(f"{name} must be a number, got {value!r}") from None
    if math.isnan(number) or (finite and math.isinf(number)):
        raise ValidationError(f"{name} must be a finite number, got {number}")
    if positive and number <= 0:
        raise ValidationError(f"{name} must be positive, got {number}")
    return number


def integers(name: str, values: Any, minimum: int | None = None) -> tuple[int, ...]:
    values = _to_host(name, values)
    if not is_sequence(values):
        raise ValidationError(f"{name} must be a sequence of integers, got {values!r}")
    return tuple(integer(name, value, minimum) for value in values)


def dimensions(name: str, shape: Any) -> tuple[Any, ...]:
    """A shape, as a tuple of sizes. The symbolic sizes of `jax.export` pass through."""
    if not is_sequence(shape):
        raise ValidationError(f"{name} must be a sequence of sizes, got {shape!r}")
    return tuple(n if jax.export.is_symbolic_dim(n) else integer(name, n, 0) for n in shape)


def per_axis(name: str, value: Any, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """An integer for each of the last `rank` of `AXIS_NAMES`, from those or from one integer."""
    values = _to_host(name, value) if is_sequence(value) else (value,) * rank
    if len(values) != rank:
        names = ", ".join(AXIS_NAMES[-rank:])
        raise ValidationError(f"{name} must be an integer or ({names}), got {value!r}")
    return tuple(integer(name, each, minimum) for each in values)


def pair(name: str, value: Any, minimum: int = 1) -> Pair:
    """`(height, width)`, from that or from one integer."""
    height, width = per_axis(name, value, 2, minimum)
    return height, width


def margins(name: str, value: Any, rank: int) -> tuple[Pair, ...]:
    """What lies before and after each axis, from that, an integer for each, or one integer."""
    axes = _to_host(name, value) if is_sequence(value) else (value,) * rank
    if len(axes) != rank or any(is_sequence(axis) and len(axis) != 2 for axis in axes):
        names, ends = (", ".join(words[-rank:]) for words in (AXIS_NAMES, _ENDS))
        raise ValidationError(f"{name} must be an integer, ({names}) or ({ends}), got {value!r}")
    return tuple(pair(name, axis, 0) for axis in axes)


def sides(name: str, value: Any) -> Sides:
    """`((top, bottom), (left, right))`, from that, `(height, width)` or one integer."""
    rows, columns = margins(name, value, 2)
    return rows, columns


def one_of(
    name: str, value: object, choices: Sequence[str], aliases: Mapping[str, str] | None = None
) -> str:
    """The entry of `choices` that `value` names, in any letter case."""
    known = {choice.lower(): choice for choice in choices} | dict(aliases or {})
    if not isinstance(value, str) or value.lower() not in known:
        raise ValidationError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return known[value.lower()]


def data_type(name: str, value: Any) -> np.dtype:
    try:
        dtype = None if value is None else np.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or not (dtype.kind == "b" or jax.dtypes.issubdtype(dtype, np.number)):
        raise ValidationError(f"{name} must be a numeric or boolean dtype, got {value!r}")
    return dtype
