"""How `glue.cl` spells each operation, with XLA's answers for the cases that C leaves open.

This table and the names of dtypes are all that a generated kernel is made of.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

FLOATS = tuple(map(np.dtype, (np.float32, np.float16, jnp.bfloat16)))  # computed in float32
DOUBLE = np.dtype(np.float64)  # which not every device has
DTYPES = (
    *FLOATS,
    DOUBLE,
    np.dtype(bool),
    *(np.dtype(f"{kind}{n}") for n in (1, 2, 4, 8) for kind in "iu"),
)

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "add_any": "+", "sub": "-", "mul": "*"}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_SAME_NAME = (
    *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "floor", "ceil"),
    *("asinh", "acosh", "atanh"),
)

_ANY = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _COMPARISONS.items()},
    "select": "{0} ? {2} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
}
_FLOAT = _ANY | {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _ARITHMETIC.items()},
    **{name: f"{name}({{0}})" for name in _SAME_NAME},
    "max": "{0} > {1} || isnan({0}) ? {0} : {1}",
    "min": "{0} < {1} || isnan({0}) ? {0} : {1}",
    "div": "{0} / {1}",
    "rem": "fmod({0}, {1})",
    "pow": "pow({0}, ({F}){1})",
    "atan2": "atan2({0}, {1})",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sign": "{0} > 0 ? 1.0f : {0} < 0 ? -1.0f : {0}",
    "square": "{0} * {0}",
    "one_minus_square": "(1.0f - {0}) * (1.0f + {0})",
    "logistic": "1.0f / (1.0f + exp(-{0}))",
    "is_finite": "isfinite({0}) != 0",
    "round": "round({0})",
    "round_to_even": "rint({0})",
    "fma": "fma({0}, {1}, {2})",
    "bits": "as_uint({0})",
}
# Signed overflow is undefined in C, so integers wrap as unsigned ones. {S} and {U} are the signed
# and the unsigned type that hold the dtype, with {spare} more than its {bits} bits.
_INTEGER = _ANY | {
    **_BITWISE,
    **{name: f"({{U}}){{0}} {symbol} ({{U}}){{1}}" for name, symbol in _ARITHMETIC.items()},
    "not": "~{0}",
    "neg": "0u - ({U}){0}",
    "square": "({U}){0} * ({U}){0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "shift_left": "({U}){1} < {bits}u ? ({U}){0} << {1} : 0u",
    "shift_right_logical": "({U}){1} < {bits}u ? (({U}){0} & {mask}) >> {1} : 0u",
    "shift_right_arithmetic": (
        "({S})(({U}){0} << {spare}) >> ({spare} + (({U}){1} < {bits}u ? ({U}){1} : {bits}u - 1))"
    ),
    "population_count": "popcount(({U})(({U}){0} & {mask}))",
    "clz": "clz((ulong)(({U}){0} & {mask})) - (64 - {bits})",
}
_BY_KIND = {
    "b": _ANY | _BITWISE | {"not": "!{0}"},
    "i": _INTEGER
    | {
        "abs": "{0} < 0 ? 0u - ({U}){0} : ({U}){0}",
        "div": "{1} == 0 ? -1 : {1} == -1 ? ({S})(0u - ({U}){0}) : {0} / {1}",
        "rem": "{1} == 0 ? {0} : {1} == -1 ? 0 : {0} % {1}",
    },
    "u": _INTEGER
    | {
        "div": "{1} == 0 ? ~({U})0 : ({U}){0} / ({U}){1}",
        "rem": "{1} == 0 ? {0} : {0} % {1}",
        "from_bits": "as_float({0})",
        "threefry": "threefry({0}, {1}, {2}, {3})",
    },
}
_INTERNAL = {"select", "round_to_even", "bits", "from_bits", "threefry"}  # no primitive's name
NAMES = frozenset(_FLOAT).union(*_BY_KIND.values()) - _INTERNAL


def has_spelling(name: str, dtype: np.dtype) -> bool:
    return name in _BY_KIND.get(dtype.kind, _FLOAT)


def count_operands(name: str, dtype: np.dtype) -> int:
    return sum(f"{{{i}}}" in _BY_KIND.get(dtype.kind, _FLOAT)[name] for i in range(4))


def spell(name: str, operands: Sequence[str], source: np.dtype, result: np.dtype) -> str:
    """The OpenCL C expression for an operation. `source` is the dtype of the first operand."""
    if name == "convert":
        return _conversion(source, result).format(*operands)
    bits, is_long = 8 * source.itemsize, source.itemsize == 8
    return _BY_KIND.get(source.kind, _FLOAT)[name].format(
        *operands,
        F="double" if is_long else "float",
        S="long" if is_long else "int",
        U="ulong" if is_long else "uint",
        bits=bits,
        spare=max(32 - bits, 0),
        mask=f"{2**bits - 1}{'ul' if is_long else 'u'}",
    )


def _conversion(source: np.dtype, result: np.dtype) -> str:
    if result.kind == "b":
        return "{0} != 0"
    if source.kind in "biu" or result.kind not in "iu":
        return "{0}"
    if source == DOUBLE:
        kind, limits = computed_as(result), np.iinfo(result)
        low, high = f"({kind})({limits.min + 1}l - 1)", f"({kind}){limits.max}ul"
        inside = f"isnan({{0}}) ? 0 : ({kind}){{0}}"
        return f"{{0}} <= {low} ? {low} : {{0}} >= {high} ? {high} : {inside}"
    if computed_as(result) != "int":
        return f"saturated_{computed_as(result)}({{0}})"
    return f"saturated({{0}}, {np.iinfo(result).min + 1} - 1, {np.iinfo(result).max})"


def computed_as(dtype: np.dtype) -> str:
    if dtype in FLOATS:
        return "float"
    return {"float64": "double", "uint32": "uint", "int64": "long", "uint64": "ulong"}.get(
        dtype.name, "int"
    )
