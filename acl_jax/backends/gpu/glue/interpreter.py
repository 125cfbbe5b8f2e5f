"""Runs short formulas on small arrays in the one kernel of `interpreter.cl`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from acl_jax.backends.gpu.glue import spellings
from acl_jax.backends.gpu.glue.programs import bits_of, inputs_of
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import WIDE_FROM, Program
from acl_jax.backends.gpu.target import Target
from acl_jax.core.job import Buffer
from acl_jax.regions.formula import Access, Formula, Number, Shape

_RANK, _SOURCES, _NUMBERS, _TERMS = 4, 6, 16, 40  # which fill a kernel's arguments
# Elements times terms, up to which interpreting takes about as long as a launch.
_WORK_ON_CPU, _WORK_ON_GPU = 1 << 15, 1 << 22
_BOOL, _FLOAT, _UINT32, _UINT64 = map(np.dtype, ("bool", "float32", "uint32", "uint64"))
_DTYPES = (_BOOL, _FLOAT, _UINT32, _UINT64, np.dtype("int32"))
_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "is_finite")
_Signature = tuple[str, np.dtype, tuple[np.dtype, ...]]  # the name, the result and the operands


@functools.cache
def _operations() -> dict[_Signature, int]:
    found: list[_Signature] = [("convert", a, (b,)) for a, b in itertools.permutations(_DTYPES, 2)]
    found += [("select", dtype, (_BOOL, dtype, dtype)) for dtype in _DTYPES]
    found += [("bits", _UINT32, (_FLOAT,)), ("from_bits", _FLOAT, (_UINT32,))]
    found += [("threefry", _UINT64, (_UINT32,) * 4), ("round_to_even", _FLOAT, (_FLOAT,))]
    for name, dtype in itertools.product(sorted(spellings.NAMES), _DTYPES):
        if spellings.has_spelling(name, dtype):
            operands = (dtype,) * spellings.count_operands(name, dtype)
            found.append((name, _BOOL if name in _PREDICATES else dtype, operands))
    return {signature: number for number, signature in enumerate(found)}


@functools.cache
def program() -> Program:
    cases = []
    for (name, result, dtypes), number in _operations().items():
        operands = [f"OPERAND({spellings.computed_as(x)}, {i})" for i, x in enumerate(dtypes)]
        text = spellings.spell(name, operands, dtypes[0], result)
        cases.append(f"CASE({number}, {spellings.computed_as(result)}, ({text}))")
    sizes = {"RANK": _RANK, "ACCESSES": _SOURCES + 1, "NUMBERS": _NUMBERS, "TERMS": _TERMS}
    return Program.of("interpreter", 1, OPERATIONS=" ".join(cases), **sizes)


def interpret(
    formula: Formula, accesses: Sequence[Access], axes: Sequence[tuple[int, Shape]], target: Target
) -> Launch | None:
    """The launch that stores the formula through the last access, if the kernel suits it."""
    terms, numbers = formula.terms, [t for t in formula.terms if isinstance(t, Number)]
    buffers = [access.buffer or _last_buffer(accesses) for access in accesses]
    if (
        formula.size * len(terms) > (_WORK_ON_CPU if target.is_cpu else _WORK_ON_GPU)
        or len(axes) > _RANK
        or len(accesses) > _SOURCES + 1
        or len(numbers) > _NUMBERS
        or len(terms) > _TERMS
        or any(term.dtype not in _DTYPES for term in terms)
        or any(buffer.nbytes >= WIDE_FROM for buffer in buffers)
        or None in (words := _encode(formula))
    ):
        return None
    order = [*range(len(accesses) - 1), *[-1] * (_SOURCES + 2 - len(accesses))]
    walks = [(length, tuple(steps[i] for i in order)) for length, steps in axes]
    bits = _padded(list(map(bits_of, numbers)), _NUMBERS)
    plan = {
        "items": formula.size,
        "inputs": inputs_of([accesses[i] for i in order], walks, _RANK, bits),
        "count": len(terms),
        "terms": _padded([word or 0 for word in words], _TERMS),
        "result_bytes": formula.dtype.itemsize,
    }
    return Launch(program(), "interpret", formula.size, [buffers[i] for i in order], plan)


def _last_buffer(accesses: Sequence[Access]) -> Buffer:
    assert accesses[-1].buffer is not None
    return accesses[-1].buffer


def _padded(words: list[int], length: int) -> list[int]:
    return words + [0] * (length - len(words))


def _encode(formula: Formula) -> list[int | None]:
    """A word for each term, or None where the kernel lacks its operation."""
    code, words = program().declarations().constant, list[int | None]()
    numbers, accesses = itertools.count(), itertools.count()
    for term in formula.terms:
        if isinstance(term, Number):
            fields = [code("NUMBER"), next(numbers)]
        elif isinstance(term, Access):
            kind = code(f"LOAD_{term.dtype.itemsize}" if term.buffer else "COUNT")
            fields = [kind, next(accesses), 0 if term.index is None else term.index + 1]
        else:
            operands = tuple(formula.terms[i].dtype for i in term.operands)
            number = _operations().get((term.name, term.dtype, operands))
            fields = [] if number is None else [code("FIRST_CASE") + number, *term.operands]
        words.append(int.from_bytes(bytes(fields), "little") if fields else None)
    return words
