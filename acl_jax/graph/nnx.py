"""Carries Flax NNX modules through `accelerate`, as NNX's own transformations do.

Flattened as pytrees, they would lose what their layers share, and what the function changes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from acl_jax.core.invocation import overlay

Runner = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]


def with_modules(
    run: Runner, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`run(fn, args, kwargs)`, where `run` is given a pure function and no modules."""
    nnx: Any = sys.modules.get("flax.nnx")
    kinds = (nnx.Pytree, nnx.Variable) if nnx else ()
    leaves, structure = jax.tree.flatten((args, kwargs), lambda node: isinstance(node, kinds))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)]
    if not places:
        return run(fn, args, kwargs)
    tag = object()

    def contents(modules: Any) -> tuple[Any, list[Any]]:
        layout, state = nnx.split(modules)
        return layout, jax.tree.leaves(state)

    def pure(state: Any, others: Sequence[Any]) -> tuple[Any, Any]:
        with nnx.merge_context(tag, True) as context:
            modules = context.merge(definition, state)
        own_args, own_kwargs = jax.tree.unflatten(structure, overlay(others, places, modules))
        layout, values = contents(modules)
        result = fn(*own_args, **own_kwargs)
        new_layout, new_values = contents(modules)
        # A module from outside the caller's `jit` may be read there, but not written.
        if new_layout == layout and list(map(id, new_values)) == list(map(id, values)):
            return result, None
        with nnx.split_context(tag) as context:
            return result, context.split(modules)

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            definition, state = context.split([leaves[index] for index in places])
        result, changed = run(pure, (state, overlay(leaves, places, [None] * len(places))), {})
        if changed:
            with nnx.merge_context(tag, False) as context:
                context.merge(*changed)
    return result
