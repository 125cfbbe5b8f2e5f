"""The StableHLO operations whose body combines elements: reductions, windows and scatters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from acl_jax.device.module import attribute, type_of
from acl_jax.device.operations import BROADCASTING, Function, with_indices_last

Arrays = Sequence[Any]
Body = Callable[..., Arrays]  # of scalars

_REDUCTIONS: dict[str, Function] = {
    **{"add": lax.reduce_sum, "multiply": lax.reduce_prod, "and": lax.reduce_and},
    **{"maximum": lax.reduce_max, "minimum": lax.reduce_min, "or": lax.reduce_or},
}
_WINDOWS = {
    "add": primitives.reduce_window_sum_p,
    "maximum": primitives.reduce_window_max_p,
    "minimum": primitives.reduce_window_min_p,
}
_SCATTERS: dict[str, Function] = {
    **{"second": lax.scatter, "add": lax.scatter_add, "subtract": lax.scatter_sub},
    **{"multiply": lax.scatter_mul, "maximum": lax.scatter_max, "minimum": lax.scatter_min},
    **{"or": lax.scatter_max, "and": lax.scatter_min},  # JAX writes these for booleans only
}


def _combiner(op: ir.Operation) -> str:
    """The one operation that the body applies to its two arguments, if that is all it does."""
    block = op.regions[0].blocks[0]
    arguments, (*work, end) = list(block.arguments), block.operations
    if not work and list(end.operands) == arguments[1:]:
        return "second"
    if len(work) != 1 or list(work[0].operands) != arguments:
        return ""
    name = work[0].operation.name.partition(".")[2]
    if type_of(arguments[0]).dtype == bool:
        name = {"add": "or", "multiply": "and"}.get(name, name)
    return name if list(end.operands) == list(work[0].results) else ""


def _changes_nothing(name: str, start: Any) -> bool:
    """Whether `start` is known to be the number that the operation ignores."""
    if not isinstance(start, (np.ndarray, np.generic)):
        return False
    lowest, highest = (False, True) if start.dtype == bool else (-math.inf, math.inf)
    if jnp.issubdtype(start.dtype, jnp.integer):
        lowest, highest = jnp.iinfo(start.dtype).min, jnp.iinfo(start.dtype).max
    ignored = {"add": 0, "or": 0, "multiply": 1, "maximum": lowest, "minimum": highest}
    return bool(
        start.item() == ignored[name] if name in ignored else name == "and" and not np.invert(start)
    )


def _combine(body: Body, first: Arrays, second: Arrays) -> list[jax.Array]:
    """Applies the body to each element."""
    flat = jax.vmap(body)(*(jnp.ravel(x) for x in (*first, *second)))
    return [lax.reshape(x, first[0].shape) for x in flat]


def reduce(op: ir.Operation, body: Body, *operands: Any) -> Arrays:
    count, name, axes = len(op.results), _combiner(op), attribute(op, "dimensions")
    arrays, starts, shape = operands[:count], operands[count:], type_of(op.results[0]).shape
    if arrays[0].size and name in _REDUCTIONS:
        total = _REDUCTIONS[name](arrays[0], sorted(axes))
        return [total if _changes_nothing(name, *starts) else BROADCASTING[name](total, *starts)]
    starts = tuple(lax.broadcast(x, shape) for x in starts)
    if not arrays[0].size:
        return starts
    rows = [jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *shape) for x in arrays]
    while (length := len(rows[0])) > 1:  # neighbours are combined, so that the order is kept
        sides = ([lax.slice_in_dim(x, i, length - 1 + i, 2) for x in rows] for i in (0, 1))
        halved = zip(_combine(body, *sides), rows, strict=True)
        rows = [lax.concatenate([new, x[-1:]], 0) if length % 2 else new for new, x in halved]
    return _combine(body, starts, [lax.reshape(x, shape) for x in rows])


def reduce_window(op: ir.Operation, body: Body, *operands: Any) -> Arrays:
    count, name, shape = len(op.results), _combiner(op), type_of(op.results[0]).shape
    arrays, starts, ones = operands[:count], operands[count:], (1,) * len(shape)
    window, steps = attribute(op, "window_dimensions"), attribute(op, "window_strides", ones)
    pitches, apart = attribute(op, "base_dilations", ones), attribute(op, "window_dilations", ones)
    padding = attribute(op, "padding", ((0, 0),) * len(shape))
    totals = [lax.broadcast(x, shape) for x in starts]
    if not arrays[0].size:
        return totals
    if name in _WINDOWS and _changes_nothing(name, *starts):
        geometry = {"window_dimensions": window, "window_strides": steps, "padding": padding}
        return [
            _WINDOWS[name].bind(*arrays, **geometry, base_dilation=pitches, window_dilation=apart)
        ]
    margins = [(*sides, pitch - 1) for sides, pitch in zip(padding, pitches, strict=True)]
    padded = [lax.pad(x, start, margins) for x, start in zip(arrays, starts, strict=True)]
    for tap in itertools.product(*map(range, window)):
        first = np.multiply(tap, apart)
        box = (
            first.tolist(),
            (first + np.multiply(steps, np.subtract(shape, 1)) + 1).tolist(),
            steps,
        )
        totals = _combine(body, totals, [lax.slice(x, *box) for x in padded])
    return totals


def scatter(op: ir.Operation, body: Body, x: Any, indices: Any, new: Any) -> Arrays:
    if not new.size:
        return [x]
    given = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    windows = given.update_window_dims, given.inserted_window_dims
    batches = given.input_batching_dims, given.scatter_indices_batching_dims
    axes = (*windows, given.scattered_dims_to_operand_dims, *batches)
    numbers = lax.ScatterDimensionNumbers(*map(tuple, axes))
    indices = with_indices_last(indices, given.index_vector_dim)
    hints = {"unique_indices": attribute(op, "unique_indices", False), "mode": "drop"}
    if (name := _combiner(op)) in _SCATTERS:
        return [_SCATTERS[name](x, indices, new, numbers, **hints)]
    # JAX's only other scatter applies a function to what is there, and has no updates.
    function = functools.partial(lambda zero, old: body(old, zero)[0], np.zeros((), x.dtype))
    return [lax.scatter_apply(x, indices, function, numbers, update_shape=new.shape, **hints)]


WITH_BODY: dict[str, Function] = {
    "reduce": reduce,
    "reduce_window": reduce_window,
    "scatter": scatter,
}
