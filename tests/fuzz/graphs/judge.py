"""Runs a function's jaxpr on `Bounds`. It uses nothing of acl_jax's."""

import jax
import numpy as np
from jax.extend.core import Literal

from tests.fuzz.graphs.bounds import ARGUMENT, CONSTANT, Bounds
from tests.fuzz.graphs.rules import RULES, is_gaussian

_BODIES = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def bound_results(function, cases):
    """For each tuple of arguments in `cases`, the `Bounds` of the arrays that it gives.

    What depends on no argument, such as a resize's weights, is taken as XLA computes it.
    """
    closed, arrays = jax.make_jaxpr(function)(*cases[0]), jax.tree.leaves(cases[0])

    @jax.jit
    def compute_constants():
        found = []

        def note(eqn, operands):
            found.extend(x for x in operands if x is not _Varying)
            return [_Varying] * len(eqn.outvars)

        def fold(eqn, operands):
            results = eqn.primitive.bind(*operands, **eqn.params)
            return results if eqn.primitive.multiple_results else [results]

        results = _replay(closed, [_Varying] * len(arrays), lambda x: x is _Varying, note, fold)
        return found + [x for x in results if x is not _Varying]

    constants = [Bounds.exactly(array, CONSTANT) for array in compute_constants()]
    return (_bound_case(closed, iter(constants), jax.tree.leaves(args)) for args in cases)


def _bound_case(closed, constants, arrays):
    def as_bounds(x):
        return x if isinstance(x, Bounds) else next(constants)

    def bound(eqn, operands):
        results = RULES[eqn.primitive.name](eqn, *map(as_bounds, operands))
        return results if eqn.primitive.multiple_results else [results]

    def skip(eqn, operands):
        return [None] * len(eqn.outvars)

    with np.errstate(all="ignore"):
        given = [Bounds.exactly(array, ARGUMENT) for array in arrays]
        results = _replay(closed, given, lambda x: isinstance(x, Bounds), bound, skip)
        return list(map(as_bounds, results))


class _Varying:
    """Stands for a value that depends on an argument."""


def _replay(closed, inputs, is_varying, on_varying, on_constants):
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom):
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        body = _BODIES.get(eqn.primitive.name)
        if body and not (is_gaussian(eqn) and any(map(is_varying, operands))):
            results = _replay(eqn.params[body], operands, is_varying, on_varying, on_constants)
        else:
            results = (on_varying if any(map(is_varying, operands)) else on_constants)(
                eqn, operands
            )
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
