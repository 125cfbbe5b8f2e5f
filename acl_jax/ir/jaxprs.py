"""Reads jaxprs and binds their equations again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from acl_jax.compat import AnyJaxpr, open_jaxpr

_V = TypeVar("_V")


def inline(
    closed: AnyJaxpr,
    inputs: Sequence[_V],
    constant: Callable[[jax.core.AbstractValue, Any], _V],
    equation: Callable[[JaxprEqn, list[_V]], Sequence[_V]],
) -> list[_V]:
    """Replays a jaxpr on the caller's own kind of value, and returns its results.

    `constant(aval, array)` makes the value of a literal or a constant. `equation(eqn, operands)`
    makes an equation's results, and may call `inline` again to open a call.
    """
    jaxpr, consts = open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        values[var] = constant(var.aval, const)

    def read(atom: Any) -> _V:
        return constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, equation(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def dependent_results(jaxpr: AnyJaxpr, free: Sequence[int]) -> list[int]:
    """The results that depend on the operands in `free`."""
    inner = open_jaxpr(jaxpr)[0]
    reached = {id(inner.invars[index]) for index in free}
    for eqn in inner.eqns:
        if not reached.isdisjoint(map(id, eqn.invars)):
            reached.update(map(id, eqn.outvars))
    return [index for index, atom in enumerate(inner.outvars) if id(atom) in reached]


def all_equations(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Every equation, with those in the bodies of others."""
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from all_equations(inner)


def rebind(eqn: JaxprEqn, arrays: Sequence[Any], params: Mapping[str, Any]) -> list[jax.Array]:
    """Applies the equation's primitive to other arrays, with these parameters."""
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(dict(params)))
    return list(results) if eqn.primitive.multiple_results else [results]


def with_weak_type_of(array: jax.Array, aval: jax.core.AbstractValue) -> jax.Array:
    """The array, weakly typed if `aval` is, so that it promotes as the model's own result would."""
    is_weak = getattr(aval, "weak_type", False)
    if getattr(jax.typeof(array), "weak_type", False) == is_weak:
        return array
    converted: jax.Array = jax.lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=is_weak, sharding=None
    )
    return converted


def without_sharding(params: Mapping[str, Any]) -> dict[str, Any]:
    """An equation's parameters, changed so that it can run outside its mesh."""
    return {name: None if name.endswith("sharding") else x for name, x in params.items()}


def no_mesh() -> contextlib.AbstractContextManager[Any]:
    """A context in which types carry no sharding."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
