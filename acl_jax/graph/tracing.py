"""Traces a call in which arrays are traced and everything else is static."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from acl_jax.compat import open_jaxpr
from acl_jax.graph.constants import recipe_of_array
from acl_jax.graph.nodes import Graph
from acl_jax.graph.reading import read
from acl_jax.ir.jaxprs import with_weak_type_of
from acl_jax.ops.conv.weights import NOT_AN_ARRAY, Prepared


class Arrays:
    """A pytree's arrays, apart from the rest of it."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._is_array = [is_array(leaf) for leaf in leaves]
        self._static = [None if is_array(leaf) else leaf for leaf in leaves]
        self.arrays = [leaf for leaf in leaves if is_array(leaf)]

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        leaves = zip(self._is_array, self._static, strict=True)
        return jax.tree.unflatten(
            self._structure, [next(given) if a else leaf for a, leaf in leaves]
        )


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct))


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced call and its array arguments. `finish` rebuilds its result from the jaxpr's."""

    jaxpr: ClosedJaxpr
    arrays: list[Any]
    finish: Callable[[Sequence[Any]], Any]

    def has_fixed_shapes(self) -> bool:
        jaxpr = open_jaxpr(self.jaxpr)[0]
        variables = [*jaxpr.invars, *jaxpr.constvars, *(v for e in jaxpr.eqns for v in e.outvars)]
        sizes = (size for var in variables for size in getattr(var.aval, "shape", ()))
        return not any(map(jax.export.is_symbolic_dim, sizes))

    def graph(self) -> Graph:
        """Reads the graph. If any argument is a tracer, the concrete ones count as constants."""
        if not any(isinstance(array, jax.core.Tracer) for array in self.arrays):
            return read(self.jaxpr)
        return read(self.jaxpr, list(map(recipe_of_array, self.arrays, self.jaxpr.in_avals)))


def trace(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
    given, returned = Arrays((args, kwargs)), list[Arrays]()

    def flat(*arrays: Any) -> list[Any]:
        own_args, own_kwargs = given.rebuild(arrays)
        returned.append(Arrays(fn(*own_args, **own_kwargs)))
        outputs, returned[0].arrays = returned[0].arrays, []
        return outputs

    def finish(outputs: Sequence[Any]) -> Any:
        arrays = [x if isinstance(x, jax.Array) else jax.numpy.asarray(x) for x in outputs]
        return returned[0].rebuild(list(map(with_weak_type_of, arrays, jaxpr.out_avals)))

    flat.__name__ = flat.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    try:
        jaxpr = jax.make_jaxpr(flat)(*given.arrays)
    except Exception as error:  # a library may stumble over their shapes before it reads them
        leaves = jax.tree.leaves((args, kwargs), lambda node: isinstance(node, Prepared))
        if any(isinstance(leaf, Prepared) for leaf in leaves):
            error.add_note(f"Note that {NOT_AN_ARRAY}")
        raise
    return Traced(jaxpr, given.arrays, finish)
