"""Tables of JAX's primitives by name: which are calls, identities, elementwise or foldable."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def _ignoring_params(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **params: function(*operands)


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _reshape(x: np.ndarray, *, new_sizes: Any, dimensions: Any = None, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any = None) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


LOOPS_AND_BRANCHES = ("scan", "while", "cond", "shard_map")
FUSED_CALL = "fused_call"  # ours
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", FUSED_CALL)
# The results are those of the jaxpr in this parameter.
CALLS = {"jit": "jaxpr", "remat2": "jaxpr", **dict.fromkeys(CUSTOM_DERIVATIVES, "call_jaxpr")}

# The result is the operand.
IDENTITIES = ("copy", "stop_gradient", "pvary", "name")
RESHAPES = ("reshape", "squeeze")

_SAME_NAME = ("add", "abs", "sign", "square", "sqrt", "tanh", "exp", "expm1", "log", "log1p", "pow")
_ARITHMETIC = {"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative}
_ORDER = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}

# Elementwise primitives in NumPy. The caller casts to the result's dtype.
NUMPY_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    name: _ignoring_params(function)
    for name, function in {
        **dict.fromkeys((*IDENTITIES, "convert_element_type"), np.asarray),
        **{name: getattr(np, name) for name in _SAME_NAME},
        **_ARITHMETIC,
        **_ORDER,
        "and": np.logical_and,  # of booleans; integers are never given to NumPy
        "or": np.logical_or,
        "not": np.logical_not,
        "eq": np.equal,
        "ne": np.not_equal,
        "max": np.maximum,
        "min": np.minimum,
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "logistic": lambda x: 1 / (1 + np.exp(-x)),
        "erf": np.vectorize(math.erf, [float]),
        "erfc": np.vectorize(math.erfc, [float]),
        "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
        "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    }.items()
} | {"integer_pow": lambda x, *, y: x**y}

NUMPY_MOVEMENT: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
}

NUMPY_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": lambda x, *, axes, **_: x.sum(tuple(axes), np.float64),
    "reduce_max": lambda x, *, axes, **_: x.max(tuple(axes), initial=-np.inf),
    "reduce_min": lambda x, *, axes, **_: x.min(tuple(axes), initial=np.inf),
}

COMMUTATIVE = frozenset(("add", "add_any", "mul", "max", "min", "and", "or", "xor", "eq", "ne"))
ELEMENTWISE = frozenset(NUMPY_ELEMENTWISE) | {
    *("add_any", "rem", "floor", "ceil", "round", "xor", "is_finite"),
    *("sin", "cos", "tan", "sinh", "cosh", "atan", "atan2", "exp2", "cbrt", "reduce_precision"),
    *("sinpi", "cospi", "log2", "erf_inv", "one_minus_square", "fma", "fmuladd"),
}
# These take operands with axes of length one. The others need scalars or the result's shape.
BROADCASTING = frozenset(
    ("add", "sub", "mul", "div", "max", "min", "pow", "eq", "ne", "lt", "le", "gt", "ge")
)
REDUCTIONS = frozenset(
    ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or")
) | {"argmax", "argmin"}

# The result depends on the operands alone, and is cheap enough to compute while tracing.
FOLDABLE = (
    ELEMENTWISE
    | REDUCTIONS
    | frozenset(NUMPY_MOVEMENT)
    | {"iota", "pad", "gather", "dynamic_slice", "stack", "tile", "dot_general"}
    | {"reduce_window_sum", "cumsum", "split", "unstack"}
)
# Each result is the operand in the same position, perhaps somewhere else.
PLACEMENTS = ("device_put", "stage", "sharding_constraint", "reshard", "optimization_barrier")
# What a region folds. Others may be slow, or may have to run on each call, as a callback does.
FOLDABLE_WHILE_LOWERING = FOLDABLE | {
    *PLACEMENTS,
    *("empty", "dynamic_update_slice", "sort", "asin", "acos"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
}
