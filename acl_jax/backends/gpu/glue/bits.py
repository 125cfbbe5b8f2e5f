"""Rules for steps that work on the bits of numbers: bit casts, random bits and sorting."""

from __future__ import annotations

import functools

import numpy as np
from jax.typing import DTypeLike

from acl_jax.backends.gpu.glue.indexing import take_along, why_too_large
from acl_jax.backends.gpu.glue.kernels import Kernels
from acl_jax.backends.gpu.glue.programs import RANKS
from acl_jax.backends.gpu.glue.rules import apply, convert_to, rule
from acl_jax.backends.gpu.glue.spellings import DOUBLE
from acl_jax.regions.formula import Formula, Shape
from acl_jax.regions.steps import Step


@rule("bitcast_convert_type")
def _reinterpret(kernels: Kernels, step: Step, x: Formula) -> Formula:
    (result,) = step.outputs
    is_plain = all(dtype == np.float32 or dtype.kind in "iu" for dtype in (x.dtype, result.dtype))
    if not is_plain or x.dtype.itemsize != result.dtype.itemsize:
        return _read_again(kernels, x, result.shape, result.dtype)
    if x.dtype == np.float32:
        x = apply(kernels, "bits", np.uint32, x)
    if result.dtype == np.float32:
        return apply(kernels, "from_bits", np.float32, convert_to(kernels, x, np.uint32))
    return convert_to(kernels, x, result.dtype)


def _read_again(kernels: Kernels, x: Formula, shape: Shape, dtype: DTypeLike) -> Formula:
    buffer = kernels.store(x).buffer
    assert buffer is not None
    return Formula.dense(buffer, shape, dtype)


@rule("threefry2x32")
def _threefry(kernels: Kernels, step: Step, *operands: Formula) -> list[Formula]:
    both = apply(kernels, "threefry", np.uint64, *operands)
    high = apply(kernels, "shift_right_logical", np.uint64, both, Formula.number(32, np.uint64))
    return [convert_to(kernels, half, np.uint32) for half in (both, high)]


def _key(kernels: Kernels, x: Formula) -> Formula:
    """Unsigned numbers in the order of `x`. Floats go from -NaN by way of -0 and 0 to NaN."""
    compute = functools.partial(apply, kernels)
    if x.dtype.kind not in "biu":
        if x.dtype == DOUBLE:
            bits = _read_again(kernels, x, x.shape, np.uint64)
        else:
            bits = compute("bits", np.uint32, convert_to(kernels, x, np.float32))
        dtype, top = bits.dtype, 8 * bits.dtype.itemsize - 1
        sign = compute("shift_right_arithmetic", dtype, bits, Formula.number(top, dtype))
        x = compute("xor", dtype, bits, compute("or", dtype, sign, Formula.number(2**top, dtype)))
    wide = convert_to(kernels, x, np.uint64)
    is_signed = x.dtype.kind == "i"
    return compute("xor", np.uint64, wide, Formula.number(2**63, np.uint64)) if is_signed else wide


def _with_one_zero_and_nan(kernels: Kernels, x: Formula) -> Formula:
    if x.dtype.kind in "biu":
        return x
    compute = functools.partial(apply, kernels)
    zero, nan = Formula.number(0, x.dtype), Formula.number(np.nan, x.dtype)
    x = compute("select", x.dtype, compute("eq", bool, x, zero), x, zero)
    return compute("select", x.dtype, compute("ne", bool, x, x), x, nan)


def _order(kernels: Kernels, keys: list[Formula], axis: int) -> Formula:
    """The positions along `axis` that put the keys in order."""
    others = [each for each in range(len(keys[0].shape)) if each != axis]
    moved = [key.arrange([None, *others, axis]) for key in keys]
    table = Formula.fresh((len(keys), *moved[0].shape[1:]), np.uint64)
    for index, key in enumerate(moved):
        kernels.write(key, table.slice([index, *[0] * len(keys[0].shape)], key.shape))
    return kernels.sort(table).arrange(np.argsort([*others, axis]).tolist())


def _why_not_sort(step: Step) -> str | None:
    return (
        "it sorts too many axes" if len(step.inputs[0].shape) >= RANKS[-1] else why_too_large(step)
    )


@rule("sort", why_not=_why_not_sort)
def _sort(kernels: Kernels, step: Step, *operands: Formula) -> list[Formula]:
    axis, stored = step.params["dimension"], list(map(kernels.store, operands))
    plain = [_with_one_zero_and_nan(kernels, x) for x in stored[: step.params["num_keys"]]]
    order = _order(kernels, [_key(kernels, x) for x in plain], axis)
    return [take_along(kernels, x, order, axis) for x in stored]


@rule("top_k", why_not=_why_not_sort)
def _largest(kernels: Kernels, step: Step, x: Formula) -> list[Formula]:
    x, axis = kernels.store(x), step.params.get("axis", -1) % len(x.shape)
    order = _order(kernels, [apply(kernels, "not", np.uint64, _key(kernels, x))], axis)
    first = order.slice([0] * len(x.shape), step.outputs[0].shape)
    return [take_along(kernels, x, first, axis), convert_to(kernels, first, step.outputs[1].dtype)]
