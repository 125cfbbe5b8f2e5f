"""Writes a formula as the macros of a program of `glue.cl`.

A program depends on which operations a formula has. Shapes, strides and numbers are in the plan.
"""

from __future__ import annotations

from collections.abc import Sequence

from acl_jax.backends.gpu.glue.spellings import computed_as, spell
from acl_jax.backends.gpu.program import Program, divisor, element
from acl_jax.regions.formula import Access, Formula, Number, Shape, Term

RANKS = (4, 8)  # the numbers of axes that a program has room for, so that few are built
LANES = 4  # adjacent elements that one item computes


def rank_for(axes: int) -> int:
    return next(rank for rank in RANKS if rank >= axes)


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
        elif term.name == "pair":  # of a scatter
            value, macros["PLACE"] = (f"t{i}" for i in term.operands)
        else:
            first, operands = formula.terms[term.operands[0]], [f"t{i}" for i in term.operands]
            text = spell(term.name, operands, first.dtype, term.dtype)
            value = f"WIDEN({name})(NARROW({name})({text}))"
        statements.append(f"const {kind} t{place} = {value};")

    rank, walkers = rank_for(len(axes)), max(len(accesses), 1)
    if packed and len(axes) <= 2:
        rank = 2
    sizes = [a.buffer.nbytes // a.dtype.itemsize for a in accesses if a.buffer]
    source = Program.of(
        "glue",
        max([formula.size, *sizes]),
        RANK=rank,
        LANES=LANES if packed else 1,
        ACCESSES=walkers,
        NUMBERS=max(len(numbers), 1),
        SOURCES=" ".join(sources),
        LOADS=" ".join(loads),
        TERMS=" ".join(statements),
        VALUE=f"t{len(statements) - 1}",
        **{"RESULT": element(formula.dtype), **macros},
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
