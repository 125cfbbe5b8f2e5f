"""The region compiler's front end for JAX: reads a jaxpr into steps, with its calls inlined."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from acl_jax.compat import AnyJaxpr, open_jaxpr
from acl_jax.ir.dead_code import remove_dead_code
from acl_jax.ir.jaxprs import inline, rebind, without_sharding
from acl_jax.ir.primitives import CALLS
from acl_jax.regions.steps import Computation, Request, Step, Variable

REGION = "acl_region"
# Once a function is being lowered, these mean no more than their bodies.
_INLINED = CALLS | {"closed_call": "call_jaxpr", REGION: "jaxpr"}

# Computes nothing, and cannot be lowered: it is for jaxprs that are only read.
origin_p = Primitive("acl_origin")
origin_p.multiple_results = True
origin_p.def_abstract_eval(lambda *, origin: [])


def declare_origin(origin: Hashable) -> None:
    """Sets `Step.origin` for what is traced next, up to the end of the current jaxpr."""
    origin_p.bind(origin=origin)


def read_jaxpr(
    jaxpr: AnyJaxpr, request: Request, scope: str = "", origin: Hashable = None
) -> Computation:
    """The steps that a jaxpr's results depend on. `scope` and `origin` are those of its caller."""
    inputs = [_variable(var.aval) for var in open_jaxpr(jaxpr)[0].invars]
    steps: list[Step] = []
    outputs = append_steps(steps, jaxpr, inputs, request, scope, origin)
    return Computation(inputs, remove_dead_code(steps, outputs), outputs)


def append_steps(
    steps: list[Step],
    jaxpr: AnyJaxpr,
    inputs: Sequence[Variable],
    request: Request,
    scope: str,
    origin: Hashable,
) -> list[Variable]:
    """Appends the steps that apply `jaxpr` to `inputs`, and returns their results."""

    def read(eqn: JaxprEqn, operands: list[Variable]) -> Sequence[Variable]:
        nonlocal origin
        if eqn.primitive is origin_p:
            origin = eqn.params["origin"]
            return []
        name = eqn.primitive.name
        inner = "/".join(filter(None, (scope, str(eqn.source_info.name_stack))))
        own = eqn.params["request"] if name == REGION else request
        if name in _INLINED and own.backend.lenient() == request.backend.lenient():
            return append_steps(steps, eqn.params[_INLINED[name]], operands, own, inner, origin)
        step = Step(
            name,
            {key: value for key, value in eqn.params.items() if _is_plain_data(value)},
            tuple(operands),
            tuple(_variable(var.aval) for var in eqn.outvars),
            request,
            inner,
            origin,
            invocation=eqn.params.get("invocation"),
            emit=_Emitter(eqn),
        )
        steps.append(step)
        return step.outputs

    return inline(jaxpr, inputs, _variable, read)


def equation_of(step: Step) -> JaxprEqn:
    """The equation that a step was read from. The compiler itself never asks."""
    assert isinstance(step.emit, _Emitter)
    return step.emit.eqn


@dataclasses.dataclass(frozen=True, eq=False)
class _Emitter:
    eqn: JaxprEqn

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return rebind(self.eqn, arrays, without_sharding(self.eqn.params))


def _variable(aval: Any, value: Any = None) -> Variable:
    """A token has neither shape nor dtype, and is given a dtype that holds no numbers."""
    shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", jax.dtypes.float0)
    return Variable(tuple(shape), dtype, value)


def _is_plain_data(value: object) -> bool:
    if isinstance(value, (tuple, list, range)):
        return all(map(_is_plain_data, value))
    return value is None or isinstance(
        value, (numbers.Number, str, enum.Enum, np.dtype, np.generic)
    )
