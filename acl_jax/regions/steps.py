"""A jaxpr as one flat list of steps, which a back end can reorder and merge."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from acl_jax.core.choice import Choice

REGION = "acl_region"
# Once a program is being lowered, these mean no more than their bodies.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", REGION), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


class Request(NamedTuple):
    """What was asked of a region."""

    backend: Choice
    storage: str = "float32"  # of the float32 tensors between operators
    operator: str = ""  # the plain `lax` operator that the region is, which needs no company


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    shape: tuple[int, ...]
    dtype: Any
    value: Any = None  # of a literal or a constant

    @classmethod
    def of(cls, aval: Any, value: Any = None) -> Variable:
        return cls(tuple(getattr(aval, "shape", ())), getattr(aval, "dtype", None), value)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.size * self.dtype.itemsize)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    eqn: JaxprEqn
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    request: Request
    scope: Any  # JAX's name stack
    job: Any = None  # a back end's plan, if the step is an operator that it runs

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    def bind(self, arrays: Sequence[Any], **changes: Any) -> list[Any]:
        return rebound(self.eqn, arrays, self.params | changes)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        origin = source_info_util.user_context(
            self.eqn.source_info.traceback, name_stack=self.scope
        )
        with origin, self.eqn.ctx.manager:
            return self.bind(arrays)


def rebound(eqn: JaxprEqn, arrays: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(dict(params)))
    return list(results) if eqn.primitive.multiple_results else [results]


def without_sharding(params: Mapping[str, Any]) -> dict[str, None]:
    """The changes to an equation's parameters that let it run outside its mesh."""
    return {name: None for name in params if name.endswith("sharding")}


def is_plain(dtype: Any) -> bool:
    """Whether arrays of it hold numbers, as keys and the tangents of integers do not."""
    return isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A closed or open jaxpr, as an open one and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


class Program(NamedTuple):
    inputs: Sequence[Variable]
    steps: Sequence[Any]  # `Step`s, and the regions that a back end has made of others
    outputs: Sequence[Variable]

    @classmethod
    def of(cls, jaxpr: Any, request: Request) -> Program:
        inputs, steps = [Variable.of(var.aval) for var in opened(jaxpr)[0].invars], list[Step]()
        outputs = inline(jaxpr, inputs, request, source_info_util.new_name_stack(), steps)
        return cls(inputs, needed(steps, outputs), outputs)


def inline(
    closed: Any, inputs: Sequence[Variable], request: Request, scope: Any, steps: list[Step]
) -> list[Variable]:
    """Adds a jaxpr's equations to `steps`, with its calls opened, and gives its results."""
    jaxpr, consts = opened(closed)
    variables = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        variables[var] = Variable.of(var.aval, const)

    def read(atom: Any) -> Variable:
        return Variable.of(atom.aval, atom.val) if isinstance(atom, Literal) else variables[atom]

    for eqn in jaxpr.eqns:
        operands, inner = tuple(map(read, eqn.invars)), scope + eqn.source_info.name_stack
        name = eqn.primitive.name
        own = eqn.params["request"] if name == REGION else request
        if name in _CALLS and own.backend.lenient() == request.backend.lenient():
            results = inline(eqn.params[_CALLS[name]], operands, own, inner, steps)
        else:
            results = [Variable.of(var.aval) for var in eqn.outvars]
            steps.append(Step(eqn, operands, tuple(results), request, inner))
        variables.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


_Part = TypeVar("_Part", bound=Any)


def needed(steps: Sequence[_Part], outputs: Iterable[Variable]) -> list[_Part]:
    """The steps that `outputs` depend on."""
    live, kept = set(outputs), []
    for step in reversed(steps):
        if not live.isdisjoint(step.outputs):
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]
