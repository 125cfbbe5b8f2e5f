"""Which JAX primitives count as glue, and the rules for arithmetic, movement and reductions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from acl_jax.backends.gpu.glue import bits, indexing, spellings, windows  # noqa: F401  (rules)
from acl_jax.backends.gpu.glue.kernels import Kernels
from acl_jax.backends.gpu.glue.programs import RANKS
from acl_jax.backends.gpu.glue.rules import (
    REFUSALS,
    RULES,
    apply,
    convert_to,
    move,
    pad,
    reduce_along,
    reshape_to,
    rule,
)
from acl_jax.ir.primitives import IDENTITIES, PLACEMENTS
from acl_jax.regions.formula import INDEX, Formula, Shape
from acl_jax.regions.steps import Step, Variable

_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{name}": name for name in ("max", "min", "and", "or")},
}
_MAX_PRODUCTS = 1 << 29  # of a `dot_general`; more need a tiled kernel
# An operand is stored, not computed again, if a result this large repeats it this often.
_MANY_ELEMENTS, _MANY_REPEATS = 1 << 18, 16
_MAX_CASES = 16  # of a `select_n`


def why_not_glue(step: Step) -> str | None:
    """Why `glue.cl` cannot run a step, if it cannot."""
    if step.name not in RULES:
        return f"it has no kernel for {step.name}"
    for x in (*step.inputs, *step.outputs):
        if not isinstance(x.dtype, np.dtype) or x.dtype not in spellings.DTYPES:
            return f"it has no kernels for {x.dtype}"
        if 0 in x.shape:
            return "an array is empty"
        if len(x.shape) > RANKS[-1]:
            return f"an array has more than {RANKS[-1]} axes"
    operation = _REDUCTIONS.get(step.name, step.name)
    if operation in spellings.NAMES and not spellings.has_spelling(operation, step.inputs[0].dtype):
        return f"it has no kernel for {step.name} of {step.inputs[0].dtype}"
    return REFUSALS[step.name](step)


class Translator(Kernels):
    """Translates each step by its rule."""

    def translate(self, step: Step, operands: Sequence[Formula]) -> list[Formula]:
        results = RULES[step.name](self, step, *operands)
        return results if isinstance(results, list) else [results]


@rule(*IDENTITIES, *PLACEMENTS)
def _identity(kernels: Kernels, step: Step, *operands: Formula) -> list[Formula]:
    return list(operands)


@rule(*spellings.NAMES)
def _elementwise(kernels: Kernels, step: Step, *operands: Formula) -> Formula:
    name, (result,) = step.name, step.outputs
    if name == "round" and step.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        name = "round_to_even"
    if name == "mul":  # which may have a wider result
        operands = tuple(convert_to(kernels, x, result.dtype) for x in operands)
    return apply(kernels, name, result.dtype, *(_spread(kernels, x, result) for x in operands))


def _spread(kernels: Kernels, x: Formula, result: Variable) -> Formula:
    """Stores what would otherwise be computed again for very many elements."""
    is_repeated = result.size >= max(_MANY_ELEMENTS, _MANY_REPEATS * x.size)
    is_worth_storing = is_repeated and len(x.terms) > 2 and bool(x.accesses)
    return kernels.store(x) if is_worth_storing else x


@rule("convert_element_type")
def _convert(kernels: Kernels, step: Step, x: Formula) -> Formula:
    return convert_to(kernels, x, step.outputs[0].dtype)


@rule("clamp")
def _clamp(kernels: Kernels, step: Step, low: Formula, x: Formula, high: Formula) -> Formula:
    return apply(kernels, "min", x.dtype, apply(kernels, "max", x.dtype, x, low), high)


def _why_not_select(step: Step) -> str | None:
    return (
        f"it selects among more than {_MAX_CASES} cases"
        if len(step.inputs) > _MAX_CASES + 1
        else None
    )


@rule("select_n", why_not=_why_not_select)
def _select(kernels: Kernels, step: Step, which: Formula, *cases: Formula) -> Formula:
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        reached = which
        if which.dtype != bool:
            reached = apply(kernels, "ge", bool, which, Formula.number(index, which.dtype))
        result = apply(kernels, "select", case.dtype, reached, result, case)
    return result


@rule("integer_pow")
def _power(kernels: Kernels, step: Step, x: Formula) -> Formula:
    one, exponent = Formula.number(1, x.dtype, x.shape), step.params["y"]
    result = x if exponent else one
    for bit in f"{abs(exponent):b}"[1:]:
        result = apply(kernels, "square", x.dtype, result)
        result = apply(kernels, "mul", x.dtype, result, x) if bit == "1" else result
    return apply(kernels, "div", x.dtype, one, result) if exponent < 0 else result


@rule("iota")
def _iota(kernels: Kernels, step: Step) -> Formula:
    (result,) = step.outputs
    return Formula.iota(result.shape, step.params["dimension"]).convert(result.dtype)


@rule("empty")
def _empty(kernels: Kernels, step: Step) -> Formula:
    return Formula.number(None, step.outputs[0].dtype, step.outputs[0].shape)


@rule("broadcast_in_dim")
def _broadcast(kernels: Kernels, step: Step, x: Formula) -> Formula:
    (result,), places = step.outputs, list(step.params["broadcast_dimensions"])
    axes = [places.index(axis) if axis in places else None for axis in range(len(result.shape))]
    return move(kernels, _spread(kernels, x, result), lambda x: x.arrange(axes, result.shape))


@rule("transpose")
def _transpose(kernels: Kernels, step: Step, x: Formula) -> Formula:
    return x.arrange(step.params["permutation"])


@rule("reshape", "squeeze")
def _reshape(kernels: Kernels, step: Step, x: Formula) -> Formula:
    if step.name == "reshape" and step.params["dimensions"] is not None:
        x = x.arrange(step.params["dimensions"])
    return reshape_to(kernels, x, step.outputs[0].shape)


def _tile_shape(step: Step) -> list[int]:
    return [n for pair in zip(step.params["reps"], step.inputs[0].shape, strict=True) for n in pair]


def _why_not_tile(step: Step) -> str | None:
    return "it repeats too many axes" if sum(n > 1 for n in _tile_shape(step)) > RANKS[-1] else None


@rule("tile", why_not=_why_not_tile)
def _tile(kernels: Kernels, step: Step, x: Formula) -> Formula:
    axes = [each for axis in range(len(x.shape)) for each in (None, axis)]
    repeated = move(kernels, x, lambda x: x.arrange(axes, _tile_shape(step)))
    return reshape_to(kernels, repeated, step.outputs[0].shape)


@rule("slice")
def _slice(kernels: Kernels, step: Step, x: Formula) -> Formula:
    return x.slice(step.params["start_indices"], step.outputs[0].shape, step.params["strides"])


@rule("rev")
def _reverse(kernels: Kernels, step: Step, x: Formula) -> Formula:
    steps = [-1 if axis in step.params["dimensions"] else 1 for axis in range(len(x.shape))]
    start = [length - 1 if way < 0 else 0 for length, way in zip(x.shape, steps, strict=True)]
    return x.slice(start, x.shape, steps)


@rule("pad")
def _pad(kernels: Kernels, step: Step, x: Formula, fill: Formula) -> Formula:
    return pad(kernels, x, fill, step.params["padding_config"])


def _parts(whole: Formula, axis: int, lengths: Sequence[int]) -> list[Formula]:
    def along(value: int, others: Sequence[int]) -> list[int]:
        return [*others[:axis], value, *others[axis + 1 :]]

    starts = itertools.accumulate(lengths, initial=0)
    return [
        whole.slice(along(start, [0] * len(whole.shape)), along(length, whole.shape))
        for start, length in zip(starts, lengths, strict=False)
    ]


def _rows(whole: Formula, axis: int) -> list[Formula]:
    others = [each for each in range(len(whole.shape)) if each != axis]
    return [part.arrange(others) for part in _parts(whole, axis, [1] * whole.shape[axis])]


@rule("split")
def _split(kernels: Kernels, step: Step, x: Formula) -> list[Formula]:
    return _parts(x, step.params["axis"], step.params["sizes"])


@rule("unstack")
def _unstack(kernels: Kernels, step: Step, x: Formula) -> list[Formula]:
    return _rows(x, step.params["axis"])


@rule("concatenate", "stack")
def _join(kernels: Kernels, step: Step, *parts: Formula) -> Formula:
    result = Formula.fresh(step.outputs[0].shape, step.outputs[0].dtype)
    if step.name == "stack":
        views = _rows(result, step.params["axis"])
    else:
        axis = step.params["dimension"]
        views = _parts(result, axis, [part.shape[axis] for part in parts])
    for part, view in zip(parts, views, strict=True):
        kernels.write(part, view)
    return result


@rule(*_REDUCTIONS)
def _reduce(kernels: Kernels, step: Step, x: Formula) -> Formula:
    return reduce_along(kernels, _REDUCTIONS[step.name], x, step.params["axes"])


@rule("argmax", "argmin")
def _position(kernels: Kernels, step: Step, x: Formula) -> Formula:
    """The first position that holds the best value, or a NaN."""
    (axis,), compute = step.params["axes"], functools.partial(apply, kernels)
    best = reduce_along(kernels, step.name.removeprefix("arg"), x, [axis])
    best = best.arrange([*range(axis), None, *range(axis, len(best.shape))])
    is_best = compute("or", bool, compute("eq", bool, x, best), compute("ne", bool, x, x))
    beyond = Formula.number(x.shape[axis], INDEX)
    positions = compute("select", INDEX, is_best, beyond, Formula.iota(x.shape, axis))
    return reduce_along(kernels, "min", positions, [axis]).convert(step.outputs[0].dtype)


def _product_shape(step: Step) -> Shape:
    """The result's axes, then those that are summed over."""
    summed = step.params["dimension_numbers"][0][0]
    return (*step.outputs[0].shape, *(step.inputs[0].shape[axis] for axis in summed))


def _why_not_product(step: Step) -> str | None:
    shape = _product_shape(step)
    if step.outputs[0].dtype == bool or len(shape) > RANKS[-1]:
        return "it has no kernel for this product"
    if math.prod(shape) >= _MAX_PRODUCTS:
        return "the product is large, and is not with one matrix"
    return None


@rule("dot_general", why_not=_why_not_product)
def _product(kernels: Kernels, step: Step, left: Formula, right: Formula) -> Formula:
    (summed, batched), dtype = step.params["dimension_numbers"], step.outputs[0].dtype
    wide = np.float32 if dtype in spellings.FLOATS else dtype
    free = [
        [axis for axis in range(len(x.shape)) if axis not in (*summed[side], *batched[side])]
        for side, x in enumerate((left, right))
    ]
    orders: list[list[int | None]] = [
        [*batched[0], *free[0], *[None] * len(free[1]), *summed[0]],
        [*batched[1], *[None] * len(free[0]), *free[1], *summed[1]],
    ]
    factors = [
        (kernels.store(x) if len(x.terms) > 2 else x).convert(wide).arrange(order)
        for x, order in zip((left, right), orders, strict=True)
    ]
    axes = range(len(step.outputs[0].shape), len(orders[0]))
    total = reduce_along(kernels, "add", apply(kernels, "mul", wide, *factors), axes)
    return convert_to(kernels, total, dtype)
