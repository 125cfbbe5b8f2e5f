"""Forward and reverse derivatives for every operator.

An operator either names the operands that it is linear in, or writes its tangent in terms of
operators that do. Transposing a linear operator gives its adjoint, whose own transposes are the
operator and its other adjoints, so derivatives of every order run on kernels.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from acl_jax.core.invocation import Invocation, as_list, overlay
from acl_jax.core.lowering import emit_operator, trace_bare
from acl_jax.core.sharding import cast_like


def _apply(invocation: Invocation, args: Sequence[Any]) -> list[jax.Array]:
    return invocation.operator.apply(invocation, args)


def _linear_part(invocation: Invocation) -> dict[str, Any]:
    """The options without the constant that padding and empty bins add."""
    return {name: b"" if name == "fill" else value for name, value in invocation.options.items()}


def jvp_rule(
    primals: Sequence[Any], tangents: Sequence[Any], *, invocation: Invocation
) -> tuple[list[Any], list[Any]]:
    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    results, changes = _jvp(invocation, list(primals), given)
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if change is None else change
        for result, change in zip(results, changes, strict=True)
    ]


def _jvp(
    invocation: Invocation, primals: list[Any], tangents: list[Any]
) -> tuple[list[Any], list[Any]]:
    op = invocation.operator
    if not jnp.issubdtype(invocation.result_types(primals)[0].dtype, jnp.inexact):
        results = _apply(invocation, primals)
        return results, [None] * len(results)
    if invocation.vmap_axes:
        axes = invocation.in_axes()
        return jax.vmap(functools.partial(_jvp, invocation.inner()), (axes, axes))(
            primals, tangents
        )
    if invocation.has_cutouts:
        return jvp_where_given(
            lambda *args: invocation.without_cutouts(_apply, args), primals, tangents
        )

    operands = invocation.operands(primals)
    changes = [tangents[slot] if isinstance(slot, int) else None for slot in invocation.slots]
    if op.jvp is not None:
        result, change = op.jvp(operands, changes, invocation.backend, **invocation.keywords)
        return as_list(result), as_list(change)
    terms = [
        op.bind(
            *operands[:slot],
            changes[slot],
            *operands[slot + 1 :],
            backend=invocation.backend.lenient(),
            result_shape=invocation.result_shape,
            **_linear_part(invocation),
        )
        for slot in op.linear
        if changes[slot] is not None
    ]
    return _apply(invocation, primals), [functools.reduce(operator.add, terms) if terms else None]


def jvp_where_given(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> Any:
    """`jax.jvp`, in the arguments whose tangent is not None."""
    free = [index for index, tangent in enumerate(tangents) if tangent is not None]
    return jax.jvp(
        lambda *values: function(*overlay(primals, free, values)),
        [primals[index] for index in free],
        [tangents[index] for index in free],
    )


def jvp_of_definition(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operator's `jvp` that runs in XLA."""

    def jvp(operands: Sequence[Any], tangents: Sequence[Any], _: object, **options: Any) -> Any:
        return jvp_where_given(functools.partial(definition, **options), operands, tangents)

    return jvp


def transpose_rule(cotangents: Sequence[Any], *args: Any, invocation: Invocation) -> list[Any]:
    wanted = {i: arg.aval for i, arg in enumerate(args) if ad.is_undefined_primal(arg)}
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [ad.Zero(wanted[i]) if i in wanted else None for i in range(len(args))]
    known = [None if i in wanted else arg for i, arg in enumerate(args)]
    shapes = {i: aval.shape for i, aval in wanted.items()}
    found = _transpose(invocation, shapes, list(map(ad.instantiate_zeros, cotangents)), known)
    return [cast_like(found[i], wanted[i]) if i in wanted else None for i in range(len(args))]


def _transpose(
    invocation: Invocation,
    shapes: dict[int, tuple[int, ...]],
    cotangents: list[jax.Array],
    known: list[Any],
) -> dict[int, Any]:
    """The cotangent of each argument whose shape is in `shapes`."""
    if invocation.vmap_axes:
        has_axis = invocation.vmap_axes[0]
        inner = {i: shape[has_axis[i] :] for i, shape in shapes.items()}
        each = functools.partial(_transpose, invocation.inner(), inner)
        found = jax.vmap(each, (0, invocation.in_axes()))(cotangents, known)
        return {i: value if has_axis[i] else value.sum(0) for i, value in found.items()}
    cotangent = cotangents[0]
    if invocation.has_cutouts:
        types = [jax.typeof(cotangent).update(shape=shape) for shape in shapes.values()]
        transposed = jax.linear_transpose(
            lambda *free: invocation.without_cutouts(_apply, overlay(known, list(shapes), free)),
            *types,
        )
        return dict(zip(shapes, transposed([cotangent]), strict=True))

    op = invocation.operator
    if op.pull_back is not None and op.is_linear(invocation):
        return _pull_back(invocation, shapes, cotangents, known)
    (index, shape), *others = shapes.items()
    slot = invocation.slots.index(index)
    if others or slot not in op.linear or not op.is_linear(invocation):
        return _transpose_by_derivative(invocation, shapes, cotangent, known)
    transposed_op, operands = op.transpose(slot, invocation.operands(known), cotangent)
    value = transposed_op.bind(
        *operands,
        backend=invocation.backend.lenient(),
        result_shape=shape if transposed_op.takes_result_shape else None,
        **_linear_part(invocation),
    )
    return {index: value}


def _pull_back(
    invocation: Invocation,
    shapes: dict[int, tuple[int, ...]],
    cotangents: list[jax.Array],
    known: list[Any],
) -> dict[int, Any]:
    op, backend = invocation.operator, invocation.backend.lenient()
    assert op.pull_back is not None
    by_slot = op.pull_back(invocation.operands(known), cotangents, backend, **invocation.keywords)
    found = {}
    for index, shape in shapes.items():
        value = by_slot[invocation.slots.index(index)]
        broadcast = [axis for axis, size in enumerate(shape) if size != value.shape[axis]]
        found[index] = value.sum(broadcast, keepdims=True) if broadcast else value
    return found


def _transpose_by_derivative(
    invocation: Invocation, shapes: dict[int, tuple[int, ...]], cotangent: Any, known: list[Any]
) -> dict[int, Any]:
    """For an operator with no adjoint in these operands, such as a convolution with a residual.

    If JAX can transpose its definition then it is linear, and its derivative anywhere will do.
    """
    free = list(shapes)
    zeros = [jnp.zeros(shape, cotangent.dtype) for shape in shapes.values()]

    def transpose_definition(change: jax.Array, *args: jax.Array) -> Any:
        return jax.linear_transpose(
            lambda *values: emit_operator(None, invocation, overlay(args, free, values)),
            *[args[index] for index in free],
        )([change])

    try:
        trace_bare(transpose_definition, [cotangent, *overlay(known, free, zeros)])
    except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
        name = invocation.operator.name
        raise TypeError(f"{name} is not linear in these operands, so has no transpose") from error
    _, pull_back = jax.vjp(lambda *values: _apply(invocation, overlay(known, free, values)), *zeros)
    return dict(zip(free, pull_back([cotangent]), strict=True))
