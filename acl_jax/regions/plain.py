"""Operators that are written in plain `lax`, and need no primitive of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from acl_jax.core.backend import NO_KERNEL, backends, cannot_run, choose
from acl_jax.regions.primitive import enclosed, traced
from acl_jax.regions.steps import Program, Request, Step, opened

_P = ParamSpec("_P")
_R = TypeVar("_R")


def plain_lax(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Honours the keyword `backend`. XLA fuses the operator, unless that names another device."""

    @functools.wraps(function)
    def operator(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        keyword: Any = kwargs.get("backend")
        choice = choose(keyword)
        backend = backends().get(choice.name)
        if backend is None or not choice.strict or backend.plain_lax == "xla":
            return function(*args, **kwargs)
        request = Request(choice, operator=function.__name__)
        if backend.plain_lax == "none":
            raise cannot_run(backend, request.operator, NO_KERNEL)

        closed, structure = traced(lambda: function(*args, **kwargs))
        for step in Program.of(closed, request).steps:
            if _needs_glue(step) and (reason := backend.objection(step)):
                raise cannot_run(backend, request.operator, reason)
        jaxpr, arrays = opened(closed)  # every array that it read becomes an operand
        run = functools.partial(jax.core.eval_jaxpr, jaxpr)
        return structure.unflatten(enclosed(request, run, list(arrays)))

    return operator


def _needs_glue(step: Step) -> bool:
    """An operator has its own kernel, an empty array needs none, and scalars are folded."""
    is_empty = any(0 in x.shape for x in (*step.inputs, *step.outputs))
    is_folded = all(x.value is not None and not x.shape for x in step.inputs)
    return not (is_empty or is_folded or "invocation" in step.params)
