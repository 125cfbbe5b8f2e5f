"""How `glue.cl` spells each operation, with XLA's answers for the cases that C leaves open.

This table and the names of dtypes are all that a generated kernel is made of.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

FLOATS = tuple(map(np.dtype, (np.float32, np.float16, jnp.bfloat16)))
DTYPES = (*FLOATS, *map(np.dtype, ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")))

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "add_any": "+", "sub": "-", "mul": "*"}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_SAME_NAME = (
    *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "floor", "ceil"),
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
    "pow": "pow({0}, (float){1})",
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
}
# Signed overflow is undefined in C, so integers wrap as unsigned ones.
_INTEGER = _ANY | {
    **_BITWISE,
    **{name: f"(uint){{0}} {symbol} (uint){{1}}" for name, symbol in _ARITHMETIC.items()},
    "not": "~{0}",
    "neg": "0u - (uint){0}",
    "square": "(uint){0} * (uint){0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "shift_left": "(uint){1} < {bits}u ? (uint){0} << {1} : 0u",
    "shift_right_logical": "(uint){1} < {bits}u ? ((uint){0} & {mask}u) >> {1} : 0u",
    "shift_right_arithmetic": "shifted_with_sign({0}, {1}, {bits})",
}
_BY_KIND = {
    "b": _ANY | _BITWISE | {"not": "!{0}"},
    "i": _INTEGER
    | {
        "abs": "abs({0})",
        "div": "{1} == 0 ? -1 : {1} == -1 ? (int)(0u - (uint){0}) : {0} / {1}",
        "rem": "{1} == 0 ? {0} : {1} == -1 ? 0 : {0} % {1}",
    },
    "u": _INTEGER
    | {"div": "{1} == 0 ? ~0u : (uint){0} / (uint){1}", "rem": "{1} == 0 ? {0} : {0} % {1}"},
}
NAMES = frozenset(_FLOAT).union(*_BY_KIND.values()) - {"select", "round_to_even"}


def has_spelling(name: str, dtype: np.dtype) -> bool:
    return name in _BY_KIND.get(dtype.kind, _FLOAT)


def spell(name: str, operands: Sequence[str], source: np.dtype, result: np.dtype) -> str:
    """The OpenCL C expression for an operation. `source` is the dtype of the first operand."""
    if name == "convert":
        return _conversion(source, result).format(*operands)
    bits = 8 * source.itemsize
    return _BY_KIND.get(source.kind, _FLOAT)[name].format(*operands, bits=bits, mask=2**bits - 1)


def _conversion(source: np.dtype, result: np.dtype) -> str:
    if result.kind == "b":
        return "{0} != 0"
    if source not in FLOATS or result in FLOATS:
        return "{0}"
    if result == np.uint32:
        return "saturated_unsigned({0})"
    return f"saturated({{0}}, {np.iinfo(result).min + 1} - 1, {np.iinfo(result).max})"


def computed_as(dtype: np.dtype) -> str:
    return "float" if dtype in FLOATS else "uint" if dtype == np.uint32 else "int"
