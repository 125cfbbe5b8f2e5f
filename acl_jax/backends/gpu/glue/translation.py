"""What each JAX primitive that counts as glue does to formulas."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax
from jax.typing import DTypeLike

from acl_jax.backends.gpu.glue import spellings
from acl_jax.backends.gpu.glue.kernels import RANKS, Kernels, fits
from acl_jax.ir.primitives import IDENTITIES, PLACEMENTS
from acl_jax.regions.formula import INDEX, Formula, Shape, apply_elementwise
from acl_jax.regions.steps import Step, Variable

_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{name}": name for name in ("max", "min", "and", "or")},
}
_MAX_PRODUCTS = 1 << 29  # of a `dot_general`; more need a tiled kernel
# An operand is stored, not computed again, if a result this large repeats it this often.
_MANY_ELEMENTS, _MANY_REPEATS = 1 << 18, 16
_MAX_CASES = 4  # of a `select_n`

Rule = Callable[..., Formula | list[Formula]]  # of the kernels, the step and its operands
_RULES: dict[str, Rule] = {}


def why_not_glue(step: Step) -> str | None:
    """Why `glue.cl` cannot run a step, if it cannot."""
    if step.name not in _RULES:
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
    if step.name.startswith("dynamic_") and any(x.value is None for x in _indices(step)):
        return "the position is traced"
    if step.name == "select_n" and len(step.inputs) > _MAX_CASES + 1:
        return f"it selects among more than {_MAX_CASES} cases"
    if step.name == "tile" and sum(n > 1 for n in _tile_shape(step)) > RANKS[-1]:
        return "it repeats too many axes"
    return _why_not_product(step) if step.name == "dot_general" else None


class Translator(Kernels):
    """Translates each step by its rule in this module."""

    def translate(self, step: Step, operands: Sequence[Formula]) -> list[Formula]:
        results = _RULES[step.name](self, step, *operands)
        return results if isinstance(results, list) else [results]


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _apply(kernels: Kernels, name: str, dtype: DTypeLike, *operands: Formula) -> Formula:
    """Stores the longest operands until the operation fits in one kernel."""
    current = list(operands)
    while not fits(result := apply_elementwise(name, dtype, *current)):
        longest = max(current, key=lambda operand: len(operand.terms))
        stored = kernels.store(longest)
        current = [stored if operand is longest else operand for operand in current]
    return result


def _convert_to(kernels: Kernels, x: Formula, dtype: DTypeLike) -> Formula:
    return result if fits(result := x.convert(dtype)) else kernels.store(x).convert(dtype)


def _move(kernels: Kernels, x: Formula, move: Callable[[Formula], Formula | None]) -> Formula:
    result = move(x)
    if result is None or not fits(result):
        result = move(kernels.store(x))
    assert result is not None
    return result


@_rule(*IDENTITIES, *PLACEMENTS)
def _identity(kernels: Kernels, step: Step, *operands: Formula) -> list[Formula]:
    return list(operands)


@_rule(*spellings.NAMES)
def _elementwise(kernels: Kernels, step: Step, *operands: Formula) -> Formula:
    name, (result,) = step.name, step.outputs
    if name == "round" and step.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        name = "round_to_even"
    if name == "mul":  # which may have a wider result
        operands = tuple(_convert_to(kernels, x, result.dtype) for x in operands)
    return _apply(kernels, name, result.dtype, *(_spread(kernels, x, result) for x in operands))


def _spread(kernels: Kernels, x: Formula, result: Variable) -> Formula:
    """Stores what would otherwise be computed again for very many elements."""
    is_repeated = result.size >= max(_MANY_ELEMENTS, _MANY_REPEATS * x.size)
    is_worth_storing = is_repeated and len(x.terms) > 2 and bool(x.accesses)
    return kernels.store(x) if is_worth_storing else x


@_rule("convert_element_type")
def _convert(kernels: Kernels, step: Step, x: Formula) -> Formula:
    return _convert_to(kernels, x, step.outputs[0].dtype)


@_rule("clamp")
def _clamp(kernels: Kernels, step: Step, low: Formula, x: Formula, high: Formula) -> Formula:
    return _apply(kernels, "min", x.dtype, _apply(kernels, "max", x.dtype, x, low), high)


@_rule("select_n")
def _select(kernels: Kernels, step: Step, which: Formula, *cases: Formula) -> Formula:
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        reached = which
        if which.dtype != bool:
            reached = _apply(kernels, "ge", bool, which, Formula.number(index, which.dtype))
        result = _apply(kernels, "select", case.dtype, reached, result, case)
    return result


@_rule("integer_pow")
def _power(kernels: Kernels, step: Step, x: Formula) -> Formula:
    one, exponent = Formula.number(1, x.dtype, x.shape), step.params["y"]
    result = x if exponent else one
    for bit in f"{abs(exponent):b}"[1:]:
        result = _apply(kernels, "square", x.dtype, result)
        result = _apply(kernels, "mul", x.dtype, result, x) if bit == "1" else result
    return _apply(kernels, "div", x.dtype, one, result) if exponent < 0 else result


@_rule("iota")
def _iota(kernels: Kernels, step: Step) -> Formula:
    (result,) = step.outputs
    return Formula.iota(result.shape, step.params["dimension"]).convert(result.dtype)


@_rule("empty")
def _empty(kernels: Kernels, step: Step) -> Formula:
    return Formula.number(None, step.outputs[0].dtype, step.outputs[0].shape)


@_rule("broadcast_in_dim")
def _broadcast(kernels: Kernels, step: Step, x: Formula) -> Formula:
    (result,), places = step.outputs, list(step.params["broadcast_dimensions"])
    axes = [places.index(axis) if axis in places else None for axis in range(len(result.shape))]
    return _move(kernels, _spread(kernels, x, result), lambda x: x.arrange(axes, result.shape))


@_rule("transpose")
def _transpose(kernels: Kernels, step: Step, x: Formula) -> Formula:
    return x.arrange(step.params["permutation"])


@_rule("reshape", "squeeze")
def _reshape(kernels: Kernels, step: Step, x: Formula) -> Formula:
    if step.name == "reshape" and step.params["dimensions"] is not None:
        x = x.arrange(step.params["dimensions"])
    return _reshape_to(kernels, x, step.outputs[0].shape)


def _reshape_to(kernels: Kernels, x: Formula, shape: Shape) -> Formula:
    return _move(kernels, x, lambda x: x.reshape(shape))


def _tile_shape(step: Step) -> list[int]:
    return [n for pair in zip(step.params["reps"], step.inputs[0].shape, strict=True) for n in pair]


@_rule("tile")
def _tile(kernels: Kernels, step: Step, x: Formula) -> Formula:
    axes = [each for axis in range(len(x.shape)) for each in (None, axis)]
    repeated = _move(kernels, x, lambda x: x.arrange(axes, _tile_shape(step)))
    return _reshape_to(kernels, repeated, step.outputs[0].shape)


@_rule("slice")
def _slice(kernels: Kernels, step: Step, x: Formula) -> Formula:
    return x.slice(step.params["start_indices"], step.outputs[0].shape, step.params["strides"])


@_rule("rev")
def _reverse(kernels: Kernels, step: Step, x: Formula) -> Formula:
    steps = [-1 if axis in step.params["dimensions"] else 1 for axis in range(len(x.shape))]
    start = [length - 1 if way < 0 else 0 for length, way in zip(x.shape, steps, strict=True)]
    return x.slice(start, x.shape, steps)


def _indices(step: Step) -> Sequence[Variable]:
    return step.inputs[1 if step.name == "dynamic_slice" else 2 :]


def _corner(step: Step, shape: Shape) -> list[int]:
    spans = zip(_indices(step), step.inputs[0].shape, shape, strict=True)
    return [min(max(int(np.asarray(index.value)), 0), whole - part) for index, whole, part in spans]


@_rule("dynamic_slice")
def _dynamic_slice(kernels: Kernels, step: Step, x: Formula, *_: Formula) -> Formula:
    shape = step.outputs[0].shape
    return x.slice(_corner(step, shape), shape)


@_rule("dynamic_update_slice")
def _update(kernels: Kernels, step: Step, x: Formula, update: Formula, *_: Formula) -> Formula:
    result = kernels.copy(x)
    kernels.write(update, result.slice(_corner(step, update.shape), update.shape))
    return result


@_rule("pad")
def _pad(kernels: Kernels, step: Step, x: Formula, fill: Formula) -> Formula:
    shape, spans = step.outputs[0].shape, []
    for length, padded, (low, _, gap) in zip(
        x.shape, shape, step.params["padding_config"], strict=True
    ):
        pitch = gap + 1
        first = max(0, -(low // pitch))  # a negative margin cuts elements off
        count = min(length, -((low - padded) // pitch)) - first
        spans.append((first, count, low + first * pitch, pitch))
    if not spans:
        return x
    firsts, counts, starts, pitches = zip(*spans, strict=True)
    result = kernels.copy(_move(kernels, fill, lambda fill: fill.broadcast(shape)))
    if min(counts) > 0:
        kernels.write(x.slice(firsts, counts), result.slice(starts, counts, pitches))
    return result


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


@_rule("split")
def _split(kernels: Kernels, step: Step, x: Formula) -> list[Formula]:
    return _parts(x, step.params["axis"], step.params["sizes"])


@_rule("unstack")
def _unstack(kernels: Kernels, step: Step, x: Formula) -> list[Formula]:
    return _rows(x, step.params["axis"])


@_rule("concatenate", "stack")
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


def _reduce_along(kernels: Kernels, name: str, x: Formula, axes: Sequence[int]) -> Formula:
    if x.dtype in spellings.FLOATS:
        lowest, highest, ones = -math.inf, math.inf, 1
    elif x.dtype == bool:
        lowest, highest, ones = 0, 1, 1
    else:
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        ones = -1 if lowest else int(highest)
    identity = {"add": 0, "mul": 1, "max": lowest, "min": highest, "and": ones, "or": 0}[name]
    result = kernels.reduce(x, axes, name, identity)
    return result if fits(result) else kernels.store(result)


@_rule(*_REDUCTIONS)
def _reduce(kernels: Kernels, step: Step, x: Formula) -> Formula:
    return _reduce_along(kernels, _REDUCTIONS[step.name], x, step.params["axes"])


@_rule("argmax", "argmin")
def _position(kernels: Kernels, step: Step, x: Formula) -> Formula:
    """The first position that holds the best value, or a NaN."""
    (axis,), apply = step.params["axes"], functools.partial(_apply, kernels)
    best = _reduce_along(kernels, step.name.removeprefix("arg"), x, [axis])
    best = best.arrange([*range(axis), None, *range(axis, len(best.shape))])
    is_best = apply("or", bool, apply("eq", bool, x, best), apply("ne", bool, x, x))
    beyond = Formula.number(x.shape[axis], INDEX)
    positions = apply("select", INDEX, is_best, beyond, Formula.iota(x.shape, axis))
    return _reduce_along(kernels, "min", positions, [axis]).convert(step.outputs[0].dtype)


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


@_rule("dot_general")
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
    total = _reduce_along(kernels, "add", _apply(kernels, "mul", wide, *factors), axes)
    return _convert_to(kernels, total, dtype)
