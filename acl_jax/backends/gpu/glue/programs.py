"""Writes a formula as the macros of a program of `glue.cl`.

A program depends on which operations a formula has. Shapes, strides and numbers are in the plan.
"""

from __future__ import annotations

from collections.abc import Sequence

from acl_jax.backends.gpu.glue.spellings import DOUBLE, computed_as, spell
from acl_jax.backends.gpu.program import Program, divisor, element
from acl_jax.regions.formula import (
    Access,
    Formula,
    Number,
    Operation,
    Shape,
    Term,
    apply_elementwise,
    merge_axes,
)

RANKS = (4, 8)  # the numbers of axes that a program has room for, so that few are built
LANES = 4  # adjacent elements that one item computes
LARGE = 1 << 14  # elements; for fewer, a more specialized program is not worth building
_ARGUMENT_BYTES = 920  # of OpenCL's 1024, less what every plan has
_MAX_TERMS = 96  # of one kernel, which bounds the time that it takes to build
_TOGETHER = "together"


def together(formulas: Sequence[Formula]) -> Formula:
    """One formula that computes them all, and what they have in common only once."""
    first, *others = formulas
    return apply_elementwise(_TOGETHER, first.dtype, *formulas) if others else first


def roots_of(formula: Formula) -> Sequence[int]:
    """The terms that are the values of the formulas that were put together."""
    last = formula.terms[-1]
    is_joint = isinstance(last, Operation) and last.name == _TOGETHER
    return last.operands if is_joint else [len(formula.terms) - 1]  # type: ignore[union-attr]


def _rank(axes: int, is_specialized: bool = False) -> int:
    return 2 if is_specialized and axes <= 2 else next(rank for rank in RANKS if rank >= axes)


def fits(formula: Formula) -> bool:
    """Whether one kernel can compute it."""
    axes = sum(length > 1 for length in formula.shape)
    return axes <= RANKS[-1] and _has_room(formula, _rank(axes))


def fits_together(formulas: Sequence[Formula]) -> bool:
    joint = together(formulas)
    axes = merge_axes(joint.shape, [access.strides for access in joint.accesses])
    return _has_room(joint, _rank(len(axes), True))


def _has_room(formula: Formula, rank: int) -> bool:
    numbers = sum(isinstance(term, Number) for term in formula.terms)
    # Each axis has a divisor of three words. Each access, and the results together, have a stride
    # for each axis and an offset. Each buffer has a pointer.
    walkers, pointers = len(formula.accesses) + 1, len(formula.accesses) + len(roots_of(formula))
    words = 3 * rank + (rank + 1) * walkers + pointers + numbers
    return 8 * words <= _ARGUMENT_BYTES and len(formula.terms) <= _MAX_TERMS


def is_packed(access: Access, index: int, axes: Sequence[tuple[int, Shape]]) -> bool:
    """Whether each item's lanes are adjacent and aligned."""
    if not axes or access.buffer is None or access.index is not None or axes[-1][1][index] != 1:
        return False
    counts = [axes[-1][0], access.offset, *(steps[index] for _, steps in axes[:-1])]
    return all(count % LANES == 0 for count in counts)


def bits_of(number: Term) -> int:
    assert isinstance(number, Number)
    return int.from_bytes(number.bits or b"", "little", signed=True)


def generate(
    formula: Formula,
    accesses: Sequence[Access],
    axes: Sequence[tuple[int, Shape]],
    packed: Sequence[bool] | None,
    **macros: int | str,
) -> tuple[Program, dict[str, object]]:
    """The program, and the fields that all its plans have. `macros` choose the kernel."""
    sources, loads, statements, numbers, index = [], [], [], list[int](), 0
    for place, term in enumerate(formula.terms):
        name, kind = element(term.dtype), computed_as(term.dtype)
        if isinstance(term, Number):
            value = f"NUMBER({kind}, {len(numbers)})"
            numbers.append(bits_of(term))
        elif isinstance(term, Access):
            at = f"AT({index})" if term.index is None else f"AT({index}) + t{term.index}"
            value = f"WIDEN({name})(source{index}[{at}])" if term.buffer else at
            sources += [f"SOURCE({name}, {index})"] if term.buffer else []
            if packed and packed[index]:
                loads.append(f"LOAD({name}, {index})")
                value = f"WIDEN({name})(pack{index}.lanes[lane])"
            index += 1
        elif term.name == _TOGETHER:
            continue
        else:
            first, operands = formula.terms[term.operands[0]], [f"t{i}" for i in term.operands]
            text = spell(term.name, operands, first.dtype, term.dtype)
            value = f"WIDEN({name})(NARROW({name})({text}))"
        statements.append(f"const {kind} t{place} = {value};")

    roots, walkers = roots_of(formula), max(len(accesses), 1)
    rank = _rank(len(axes), bool(packed) or (len(roots) > 1 and "PLACE" not in macros))
    results = [f"F({i}, {element(formula.terms[x].dtype)}, t{x})" for i, x in enumerate(roots)]
    sizes = [a.buffer.nbytes // a.dtype.itemsize for a in accesses if a.buffer]
    source = Program.of(
        "glue",
        max([formula.size, *sizes]),
        DOUBLES=any(term.dtype == DOUBLE for term in formula.terms),
        RANK=rank,
        LANES=LANES if packed else 1,
        ACCESSES=walkers,
        NUMBERS=max(len(numbers), 1),
        SOURCES=" ".join(sources),
        LOADS=" ".join(loads),
        TERMS=" ".join(statements),
        **{"RESULTS(F)": " ".join(results), **macros},
    )
    return source, {"inputs": inputs_of(accesses, axes, rank, numbers)}


def inputs_of(
    accesses: Sequence[Access], axes: Sequence[tuple[int, Shape]], rank: int, numbers: list[int]
) -> dict[str, object]:
    """The struct `Inputs`."""
    axes = [(1, (0,) * len(accesses))] * (rank - len(axes)) + list(axes)
    walks = [
        {"offset": access.offset, "strides": [steps[i] for _, steps in axes]}
        for i, access in enumerate(accesses)
    ]
    return {
        "lengths": [divisor(length) for length, _ in axes],
        "accesses": walks or [{"offset": 0, "strides": [0] * rank}],
        "numbers": numbers or [0],
    }
