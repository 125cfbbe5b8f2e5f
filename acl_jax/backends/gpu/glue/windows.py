"""Rules for steps that combine neighbours: windows of any kind, and cumulative operations."""

from __future__ import annotations

import functools

import numpy as np

from acl_jax.backends.gpu.glue.indexing import look_up, why_too_large
from acl_jax.backends.gpu.glue.kernels import Kernels
from acl_jax.backends.gpu.glue.programs import RANKS
from acl_jax.backends.gpu.glue.rules import (
    apply,
    convert_to,
    identity_of,
    move,
    pad,
    reduce_along,
    rule,
)
from acl_jax.backends.gpu.glue.spellings import FLOATS, has_spelling
from acl_jax.regions.formula import INDEX, Formula
from acl_jax.regions.steps import Step

_OPERATIONS = {
    **{"reduce_window_sum": "add", "reduce_window_max": "max", "reduce_window_min": "min"},
    **{"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"},
}
_TAPS = 4  # earlier totals that each pass of a cumulative operation combines


def _why_not(step: Step) -> str | None:
    dtype, window = step.inputs[0].dtype, step.params.get("window_dimensions", ())
    if not has_spelling(_OPERATIONS[step.name], dtype):
        return f"it has no kernel for {step.name} of {dtype}"
    if sum(length > 1 for length in (*step.outputs[0].shape, *window)) > RANKS[-1]:
        return "its windows have too many axes"
    return why_too_large(step)


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min", why_not=_why_not)
def _window(kernels: Kernels, step: Step, x: Formula) -> Formula:
    name, given, rank = _OPERATIONS[step.name], step.params, len(x.shape)
    sides = zip(given["padding"], given["base_dilation"], strict=True)
    fill = Formula.number(identity_of(name, x.dtype), x.dtype)
    padded = pad(kernels, x, fill, [(low, high, pitch - 1) for (low, high), pitch in sides])
    geometry = [given[f"window_{part}"] for part in ("strides", "dimensions", "dilation")]
    windows = move(kernels, padded, lambda x: x.windows(step.outputs[0].shape, *geometry))
    return reduce_along(kernels, name, windows, range(rank, 2 * rank))


@rule("cumsum", "cumprod", "cummax", "cummin", why_not=_why_not)
def _accumulate(kernels: Kernels, step: Step, x: Formula) -> Formula:
    """After each pass, an element has the total of `_TAPS` times as many as before."""
    name, axis, compute = (
        _OPERATIONS[step.name],
        step.params["axis"],
        functools.partial(apply, kernels),
    )
    length, way, reach = x.shape[axis], 1 if step.params["reverse"] else -1, 1
    total = convert_to(kernels, x, np.float32) if x.dtype in FLOATS else x
    identity, position = identity_of(name, total.dtype), Formula.iota(x.shape, axis)
    while reach < length:
        total = stored = kernels.store(total)
        for distance in range(reach, min(_TAPS * reach, length), reach):
            edge = Formula.number(distance if way < 0 else length - distance, INDEX)
            inside = compute("ge" if way < 0 else "lt", bool, position, edge)
            shift = Formula.number(way * distance * stored.accesses[0].strides[axis], INDEX)
            offset = compute("select", INDEX, inside, Formula.number(0, INDEX), shift)
            terms = Formula.number(identity, total.dtype), look_up(kernels, stored, offset)
            total = compute(
                name, total.dtype, total, compute("select", total.dtype, inside, *terms)
            )
        reach *= _TAPS
    return convert_to(kernels, total, x.dtype)
