"""The first derivative of a nonlinear operator, in several of its operands at once.

Their gradients share most of their work, so one kernel gives them all. A back end implements
`<name>_adjoint`, whose operands are the operator's own, then what its forward pass saved, then the
result's cotangent. Its results are the gradients of the operands in the option `wanted`, each with
all of the batch axes if its operand has any. It may also implement `<name>_tangent`, for
forward mode, which takes those operands' tangents in place of the cotangent.

Higher derivatives differentiate the definition, which reads nothing that was saved.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.derivatives import jvp_where_given
from acl_jax.core.invocation import Struct, as_list, materialize, overlay
from acl_jax.core.operator import Operator

Slots = tuple[int, ...]


class JointDerivative:
    """The tangent and the adjoint of an operator with this shape rule, definition and `batch`.

    These three describe its one result. `saved` has the label of each array that the forward
    pass keeps for the kernels, such as the result itself or the statistics of its rows.
    """

    def __init__(
        self,
        name: str,
        shape_rule: Callable[..., Struct],
        definition: Callable[..., jax.Array],
        batch: Batch,
        saved: Sequence[str] = (),
    ) -> None:
        self._shape_rule, self._definition, self._batch = shape_rule, definition, batch
        self._count, self._known = len(batch.operands), [*batch.operands, *saved]
        self._tangent = Operator(
            f"{name}_tangent",
            self._result_type,
            self._tangent_definition,
            lambda options: batch.with_labels(self._known + self._labels(options), batch.results),
            jvp=functools.partial(_jvp_of_definition, self._tangent_definition),
            pull_back=self._transpose_tangent,
        )
        self._adjoint = Operator(
            f"{name}_adjoint",
            self._gradient_types,
            self._adjoint_definition,
            lambda options: batch.with_labels(self._known + batch.results, self._labels(options)),
            jvp=functools.partial(_jvp_of_definition, self._adjoint_definition),
            pull_back=self._transpose_adjoint,
        )

    def tangent(
        self,
        operands: Sequence[Any],
        saved: Sequence[jax.Array | None],
        tangents: Sequence[jax.Array | None],
        backend: Choice,
        **options: Any,
    ) -> jax.Array | None:
        """How the result changes with the operands. None stands for a zero tangent."""
        given = {slot: each for slot, each in enumerate(tangents) if each is not None}
        if not given:
            return None
        change: jax.Array = self._tangent.bind(
            *operands,
            *saved,
            *given.values(),
            backend=backend.lenient(),
            wanted=tuple(given),
            **options,
        )
        return change

    def gradients(
        self, operands: Sequence[Any], wanted: Slots, backend: Choice, **options: Any
    ) -> list[jax.Array]:
        """Those of the `wanted` operands. `operands` end in what was saved and the cotangent."""
        return as_list(self._adjoint.bind(*operands, backend=backend, wanted=wanted, **options))

    def _labels(self, options: Mapping[str, Any]) -> list[str]:
        return [self._batch.operands[slot] for slot in options["wanted"]]

    def _result_type(self, *operands: Any, wanted: Slots, **options: Any) -> Struct:
        """Under `vmap`, tangents may be mapped along an axis where the operands are not."""
        result = self._shape_rule(*operands[: self._count], **options)
        if not self._batch.broadcasts:
            return result
        axes = len(result.shape) - self._batch.rank(options)
        changes = operands[len(self._known) :]
        batches = [each.shape[:axes] for each in changes if len(each.shape) == len(result.shape)]
        batch = jnp.broadcast_shapes(result.shape[:axes], *batches)
        return Struct((*batch, *result.shape[axes:]), result.dtype)

    def _gradient_types(self, *operands: Any, wanted: Slots, **options: Any) -> list[Struct]:
        result, types = self._result_type(*operands, wanted=wanted, **options), []
        batch = result.shape[: max(0, len(result.shape) - self._batch.rank(options))]
        for slot in wanted:
            shape = operands[slot].shape
            if self._batch.operands[slot] == "*":
                shape = (*batch, *shape[len(batch) :])
            types.append(Struct(shape, operands[slot].dtype))
        return types

    def _vary(
        self, operands: Sequence[Any], wanted: Slots, options: Mapping[str, Any]
    ) -> tuple[Callable[..., jax.Array], list[jax.Array]]:
        """The definition as a function of the wanted operands, and their broadcast values."""
        fixed = operands[: self._count]
        types = self._gradient_types(*operands, wanted=wanted, **options)
        point = [jnp.broadcast_to(fixed[i], t.shape) for i, t in zip(wanted, types, strict=True)]
        return lambda *free: self._definition(*overlay(fixed, wanted, free), **options), point

    def _tangent_definition(self, *operands: Any, wanted: Slots, **options: Any) -> jax.Array:
        function, point = self._vary(operands, wanted, options)
        pairs = zip(operands[len(self._known) :], point, strict=True)
        change: jax.Array = jax.jvp(
            function, point, [jnp.broadcast_to(c, x.shape) for c, x in pairs]
        )[1]
        return change

    def _adjoint_definition(self, *operands: Any, wanted: Slots, **options: Any) -> Any:
        function, point = self._vary(operands, wanted, options)
        result, pull_back = jax.vjp(function, *point)
        return pull_back(jnp.broadcast_to(operands[-1], result.shape))

    def _transpose_tangent(
        self, operands: Sequence[Any], cotangents: Sequence[Any], backend: Choice, **options: Any
    ) -> dict[int, jax.Array]:
        known = operands[: len(self._known)]
        gradients = self._adjoint.bind(*known, *cotangents, backend=backend, **options)
        return dict(enumerate(as_list(gradients), len(known)))

    def _transpose_adjoint(
        self, operands: Sequence[Any], cotangents: Sequence[Any], backend: Choice, **options: Any
    ) -> dict[int, jax.Array]:
        known = operands[: len(self._known)]
        return {len(known): self._tangent.bind(*known, *cotangents, backend=backend, **options)}


def _jvp_of_definition(
    definition: Callable[..., Any],
    operands: Sequence[Any],
    tangents: Sequence[jax.Array | None],
    backend: Choice,
    **options: Any,
) -> Any:
    function = functools.partial(definition, **options)
    return jvp_where_given(function, list(map(materialize, operands)), tangents)
