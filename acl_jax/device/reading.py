"""Traces a StableHLO module back into `lax`, spelled as JAX's own jaxpr of it would be."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr
from jaxlib.mlir import ir

from acl_jax.core.choice import Choice
from acl_jax.device import kept
from acl_jax.device.host import call_back
from acl_jax.device.module import Type, attribute, constant, parse, type_of
from acl_jax.device.operations import OPERATIONS, broadcasting
from acl_jax.device.reductions import WITH_BODY
from acl_jax.errors import BackendError

_Values = dict[ir.Value, Any]
# Custom calls that say how to place, shard or keep their operand.
_ANNOTATIONS = ("Sharding", "annotate_device_placement", "LayoutConstraint", "dce_sink")


@dataclasses.dataclass(frozen=True)
class _Repeated:
    """A scalar, or an array with unit axes, that stands for its broadcast to `shape`.

    StableHLO writes out the broadcasts that `lax` leaves implicit, and the passes expect none.
    """

    array: Any
    shape: tuple[int, ...]


def _repeated(array: Any, shape: tuple[int, ...]) -> Any:
    return array if array.shape == shape else _Repeated(array, shape)


def _compact(value: Any) -> Any:
    return value.array if isinstance(value, _Repeated) else value


def _whole(value: Any) -> Any:
    if not isinstance(value, _Repeated):
        return value
    return lax.broadcast_in_dim(value.array, value.shape, range(value.array.ndim))


class Reader:
    """A module's function `main`. Our operators in it are bound for the back end `choice`."""

    def __init__(self, code: bytes, choice: Choice) -> None:
        module = parse(code)
        functions = (op for op in module.body if op.operation.name == "func.func")
        self._functions = {attribute(op.operation, "sym_name"): op.operation for op in functions}
        self._module, self._choice = module, choice
        self._main = self._functions["main"].regions[0].blocks[0]
        # Passes through each callback, so that they all run, and in order.
        self._turn: list[Any] = [np.int32(0)] if kept.CALLBACK_TARGET.encode() in code else []

    def results(self) -> list[Type]:
        return [type_of(value) for value in list(self._main.operations)[-1].operands]

    def donated(self) -> list[bool]:
        """Whether the caller gives up each argument."""
        main = self._functions["main"].attributes
        notes: Any = main["arg_attrs"] if "arg_attrs" in main else [()] * len(self._main.arguments)
        return ["tf.aliasing_output" in each or "jax.buffer_donor" in each for each in notes]

    def trace(self) -> ClosedJaxpr:
        """It may have one more result than the module, which is only there to be computed."""
        types = map(type_of, self._main.arguments)
        return jax.make_jaxpr(
            lambda *arrays: [*self._arrays(self._main, {}, *arrays), *self._turn]
        )(*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types))

    def _arrays(self, block: ir.Block, outer: _Values, *arguments: Any) -> list[Any]:
        return list(map(_whole, self._run(block, outer, arguments)))

    def _run(self, block: ir.Block, outer: _Values, arguments: Sequence[Any]) -> list[Any]:
        outer.update(zip(block.arguments, arguments, strict=True))
        *work, end = (view.operation for view in block.operations)
        for op in work:
            results = self._apply(op, outer, [outer[value] for value in op.operands])
            results = results if isinstance(results, (list, tuple)) else [results]
            outer.update(zip(op.results, results, strict=True))
        return [outer[value] for value in end.operands]

    def _apply(self, op: ir.Operation, values: _Values, operands: list[Any]) -> Any:
        name, types = op.name.partition(".")[2], list(map(type_of, op.results))
        blocks = [region.blocks[0] for region in op.regions]
        if name in ("call", "composite"):
            callee = self._functions[attribute(op, "callee") or attribute(op, "decomposition")]
            return self._run(callee.regions[0].blocks[0], {}, operands)
        if name == "manual_computation":
            return self._run(blocks[0], values, operands)
        if name == "while":
            return self._loop(blocks[0], blocks[1], values, operands)
        if name in ("case", "if"):
            return self._branch(blocks[::-1] if name == "if" else blocks, values, *operands)
        if name == "custom_call":
            return self._custom_call(op, types, list(map(_whole, operands)))
        if all(0 in each.shape for each in types):
            return [np.zeros(each.shape, each.dtype) for each in types]
        if name == "constant":
            return _repeated(constant(op), types[0].shape)
        if name == "broadcast_in_dim":
            return _broadcast(operands[0], attribute(op, "broadcast_dimensions"), types[0].shape)
        if function := broadcasting(name, op):
            return _repeated(function(*map(_compact, operands)), types[0].shape)
        if name in OPERATIONS:
            return OPERATIONS[name](op, *map(_whole, operands))
        if name in WITH_BODY:
            body = functools.partial(self._arrays, blocks[0], values)
            return WITH_BODY[name](op, body, *map(_whole, operands))
        raise BackendError(f"the OpenCL device cannot run {op.name}; use JAX's CPU device for it")

    def _custom_call(self, op: ir.Operation, types: Sequence[Type], operands: list[Any]) -> Any:
        target = attribute(op, "call_target_name")
        if target in _ANNOTATIONS:
            return operands[: len(types)]
        if target not in (kept.TARGET, kept.CALLBACK_TARGET):
            raise BackendError(
                f"the OpenCL device cannot run the custom call {target!r}; use JAX's CPU device"
            )
        found = kept.find(attribute(op, "backend_config"))
        if isinstance(found, kept.Equation):
            return found.bind(self._choice, operands)
        *results, self._turn[0] = call_back(found.function, types, *operands, *self._turn)
        return results

    def _with_turn(
        self, block: ir.Block, values: _Values, arguments: Sequence[Any], turn: Any
    ) -> Any:
        self._turn = list(turn)
        return self._arrays(block, values, *arguments), self._turn

    def _branch(self, blocks: Sequence[ir.Block], values: _Values, index: Any) -> list[Any]:
        branches = [functools.partial(self._with_turn, block, values, ()) for block in blocks]
        results: list[Any]
        results, self._turn = lax.switch(index.astype(np.int32), branches, self._turn)
        return results

    def _loop(self, test: ir.Block, body: ir.Block, values: _Values, start: list[Any]) -> list[Any]:
        returned = list(body.operations)[-1].operands
        moving = [i for i, argument in enumerate(body.arguments) if returned[i] != argument]

        def state(carried: Sequence[Any]) -> list[Any]:
            changed = dict(zip(moving, carried, strict=True))
            return [changed.get(index, value) for index, value in enumerate(start)]

        def step(carry: Any) -> Any:
            results, turn = self._with_turn(body, values, state(carry[0]), carry[1])
            return [results[index] for index in moving], turn

        def look(carry: Any) -> Any:
            (verdict,), turn = self._with_turn(test, values, state(carry[0]), carry[1])
            return verdict, (carry[0], turn)

        carry = [_whole(start[index]) for index in moving], self._turn
        if (turns := _count_turns(test, body, values, start)) is not None:
            carry = lax.scan(lambda carry, _: (step(carry), None), carry, length=turns)[0]
        elif self._turn:  # the test may have callbacks too, which only the body can pass on
            carry = lax.while_loop(
                lambda seen: seen[0], lambda seen: look(step(seen[1])), look(carry)
            )[1]
        else:
            carry = lax.while_loop(lambda carry: look(carry)[0], step, carry)
        self._turn = carry[1]
        return state(carry[0])


def _broadcast(value: Any, axes: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    array = _compact(value)
    if not array.shape or axes == tuple(range(len(shape))):
        return _repeated(array, shape)
    order = sorted(range(len(axes)), key=axes.__getitem__)
    lengths = dict(zip(axes, array.shape, strict=True))
    small = [lengths.get(axis, 1) for axis in range(len(shape))]
    return _repeated(lax.broadcast_in_dim(lax.transpose(array, order), small, sorted(axes)), shape)


def _count_turns(test: ir.Block, body: ir.Block, values: _Values, start: list[Any]) -> int | None:
    """How often a loop runs, if it counts by one between two known numbers, as a `scan` does."""

    def maker(value: ir.Value, name: str) -> ir.Operation | None:
        op = value.owner.operation if isinstance(value, ir.OpResult) else None
        return op if op and op.name == f"stablehlo.{name}" else None

    def known(value: Any) -> int | None:
        if isinstance(value, ir.Value):
            value = constant(op) if (op := maker(value, "constant")) else values.get(value)
        is_integer = isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "iu"
        return int(value) if is_integer else None

    *work, end = test.operations
    comparison, arguments = maker(end.operands[0], "compare"), list(test.arguments)
    if not comparison or comparison.operands[0] not in arguments or len(work) > 2:
        return None
    place = arguments.index(comparison.operands[0])
    step = maker(list(body.operations)[-1].operands[place], "add")
    if not step or step.operands[0] != body.arguments[place] or known(step.operands[1]) != 1:
        return None
    first, limit = known(start[place]), known(comparison.operands[1])
    if (
        first is None
        or limit is None
        or " LT>" not in str(comparison.attributes["comparison_direction"])
    ):
        return None
    return max(limit - first, 0)
