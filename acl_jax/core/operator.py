"""Makes a JAX primitive, with every transformation, out of a shape rule and a definition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from acl_jax import compat
from acl_jax.core.axes import BatchRule, resolve_batch
from acl_jax.core.backend import choose, select, warn_if_elsewhere
from acl_jax.core.batching import batching_rule
from acl_jax.core.choice import Choice
from acl_jax.core.derivatives import jvp_rule, transpose_rule
from acl_jax.core.inspection import checkify_rule, jet_rule, register_jet_rule
from acl_jax.core.invocation import (
    Constant,
    Invocation,
    Options,
    Struct,
    into_slots,
    materialize,
)
from acl_jax.core.lowering import abstract_call, lowering_rule
from acl_jax.core.sharding import align_types, result_avals
from acl_jax.tensor.limits import require_addressable
from acl_jax.tensor.view import Parts

compat.cache_weakly(Invocation)

PRIMITIVES: list[Primitive] = []  # of every operator


class Operator:
    """One primitive.

    `shape_rule` and `definition` take the operands, then the options as keywords. The first checks
    shapes and dtypes and gives the result's; the second computes the result in `lax`.

    Derivatives come from `jvp(operands, tangents, backend, **options)` if it is given, with None
    for a zero tangent. Otherwise the operator is linear in each operand in `linear`, and piecewise
    constant in the rest. `linear` names each operand's adjoint, which back ends implement like any
    operator: its operands are these, with the cotangent in that operand's place. An option named
    `fill` holds the bytes of a constant that the operator adds, and is empty in derivatives. With
    an option `in_place`, the kernel rewrites its first operand.

    An operator that is linear in several operands together has `pull_back(operands, cotangents,
    backend, **options)` instead, which gives each of their cotangents by slot; see `joint.py`.

    `image_index` is the operand whose first column counts along the axis labelled `n`.
    """

    def __init__(
        self,
        name: str,
        shape_rule: Callable[..., Any],
        definition: Callable[..., Any],
        batch: BatchRule,
        *,
        linear: Mapping[int, str] | None = None,
        jvp: Callable[..., Any] | None = None,
        pull_back: Callable[..., dict[int, jax.Array]] | None = None,
        is_linear: Callable[[Invocation], bool] = lambda invocation: True,
        image_index: int | None = None,
        takes_result_shape: bool = False,
    ) -> None:
        self.name, self.shape_rule, self.definition = name, shape_rule, definition
        self.batch, self.image_index = batch, image_index
        self.linear, self.jvp, self.is_linear = dict(linear or {}), jvp, is_linear
        self.pull_back, self.takes_result_shape = pull_back, takes_result_shape
        self.primitive = _register(f"acl_{name}")
        self.adjoints = self._make_adjoints()

    def _make_adjoints(self) -> dict[int, Operator]:
        return {slot: _Adjoint(self, slot) for slot in self.linear}

    def bind(
        self,
        *operands: Any,
        backend: str | Choice | None,
        out: Parts | None = None,
        result_shape: tuple[int, ...] | None = None,
        **options: Any,
    ) -> Any:
        """Applies the operator to arrays, `Constant`s and Nones. The first may be a view's `Parts`.

        With `out`, the result is written into that view, and its parent is returned.
        """
        first = operands[0] if isinstance(operands[0], Parts) else None
        slots, args = into_slots([first.array, *operands[1:]] if first else operands)
        invocation = Invocation(
            self,
            Options(options),
            choose(backend),
            slots,
            view=first.cutout if first else None,
            result_shape=result_shape,
        )
        results = invocation.dense_result_types(args)
        for result in results:
            require_addressable(result.shape, result.dtype)
        if invocation.backend.strict:
            select(invocation.backend, abstract_call(invocation, args))
        if out is not None:
            invocation, args = _direct_into(out, results[0], invocation, args)
        values = self.apply(invocation, args)
        return values[0] if len(values) == 1 else tuple(values)

    def apply(self, invocation: Invocation, args: Sequence[Any]) -> list[jax.Array]:
        return list(self.primitive.bind(*align_types(invocation, args), invocation=invocation))

    def transpose(
        self, slot: int, operands: Sequence[Any], cotangent: Any
    ) -> tuple[Operator, list[Any]]:
        """The operator and operands that give the cotangent of operand `slot`."""
        return self.adjoints[slot], [*operands[:slot], cotangent, *operands[slot + 1 :]]

    def __repr__(self) -> str:
        return self.name


class _Adjoint(Operator):
    """The transpose of `forward` in one operand."""

    def __init__(self, forward: Operator, slot: int) -> None:
        self.forward, self.slot = forward, slot
        super().__init__(
            forward.linear[slot],
            lambda *operands, result_shape, **_: Struct(result_shape, operands[slot].dtype),
            self._transposed_definition,
            lambda options: resolve_batch(forward.batch, options).swap(slot),
            linear=forward.linear,
            image_index=forward.image_index,
            takes_result_shape=True,
        )

    def _make_adjoints(self) -> dict[int, Operator]:
        return {}

    def _transposed_definition(
        self, *operands: Any, result_shape: tuple[int, ...], **options: Any
    ) -> Any:
        before, cotangent, after = (
            operands[: self.slot],
            operands[self.slot],
            operands[self.slot + 1 :],
        )
        if self.forward.takes_result_shape:
            options["result_shape"] = cotangent.shape
        _, transposed = jax.vjp(
            lambda operand: self.forward.definition(*before, operand, *after, **options),
            jax.numpy.zeros(result_shape, cotangent.dtype),
        )
        return transposed(cotangent)[0]

    def transpose(
        self, slot: int, operands: Sequence[Any], cotangent: Any
    ) -> tuple[Operator, list[Any]]:
        restored = [*operands[: self.slot], cotangent, *operands[self.slot + 1 :]]
        if slot == self.slot:
            return self.forward, restored
        return self.forward.transpose(slot, restored, operands[self.slot])


def _direct_into(
    out: Parts, result: Struct, invocation: Invocation, args: list[Any]
) -> tuple[Invocation, list[Any]]:
    out.require_room_for(result)
    if out.cutout is None:
        return invocation, args
    view = invocation.view
    if out.array is args[0] and view is not None:
        if not view.overlaps(out.cutout) or invocation.options.get("in_place"):
            return invocation.replace(out=out.cutout, parent=0), args  # twice would force a copy
        invocation, args = invocation.replace(view=None), [view.read(args[0]), *args[1:]]
    return invocation.replace(out=out.cutout, parent=len(args)), [*args, out.array]


def _register(name: str) -> Primitive:
    PRIMITIVES.append(primitive := Primitive(name))
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_abstract_eval(lambda *avals, invocation: result_avals(invocation, avals))
    mlir.register_lowering(primitive, lowering_rule, cacheable=False)  # it reads the name stack
    batching.primitive_batchers[primitive] = batching_rule
    ad.primitive_jvps[primitive] = jvp_rule
    ad.primitive_transposes[primitive] = transpose_rule
    register_jet_rule(primitive, jet_rule)
    compat.register_checkify_rule(primitive, checkify_rule)
    compat.require_devices_while_lowering(primitive)
    return primitive


def _run_eagerly(*args: Any, invocation: Invocation) -> Any:
    if invocation.backend.is_named and not invocation.backend.strict:
        # Lowering warns too, but a cache hit skips it.
        warn_if_elsewhere(invocation.backend, abstract_call(invocation, args))
    # Constants become arguments again; otherwise every new set of weights would be compiled.
    arguments, slots = list(args), list(invocation.slots)
    has_own_parent = invocation.parent is not None and invocation.parent not in slots
    parent = [arguments.pop()] if has_own_parent else []  # it has to stay last
    for index, slot in enumerate(slots):
        if isinstance(slot, Constant):
            slots[index] = len(arguments)
            arguments.append(materialize(slot))
    arguments += parent
    if added := len(arguments) - len(args):
        split = len(args) - len(parent)
        vmap_axes = tuple(
            has_axis[:split] + (False,) * added + has_axis[split:]
            for has_axis in invocation.vmap_axes
        )
        invocation = invocation.replace(slots=tuple(slots), vmap_axes=vmap_axes)
        invocation = invocation.replace(parent=len(arguments) - 1) if parent else invocation
    with jax.disable_jit(False):
        return _compile(invocation)(*arguments)


@functools.lru_cache(maxsize=1024)
def _compile(invocation: Invocation) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        return invocation.operator.apply(invocation, args)

    run.__name__ = invocation.operator.primitive.name
    return jax.jit(run)
