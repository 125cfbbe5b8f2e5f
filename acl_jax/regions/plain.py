"""Operators that are written in plain `lax`, and need no primitive of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from acl_jax.compat import open_jaxpr
from acl_jax.core.backend import NO_KERNEL, backends, cannot_run, choose
from acl_jax.regions.glue import GlueBackend
from acl_jax.regions.primitive import enclose, trace_flat
from acl_jax.regions.reading import read_jaxpr
from acl_jax.regions.steps import Request, Step

_P = ParamSpec("_P")
_R = TypeVar("_R")


def plain_lax(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes a function written in `lax` honour its keyword `backend`.

    XLA runs and fuses it, unless the keyword names a back end on another device.
    """

    @functools.wraps(function)
    def operator(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        keyword: Any = kwargs.get("backend")
        choice = choose(keyword)
        backend = backends().get(choice.name)
        if backend is None or not choice.strict or backend.plain_lax == "xla":
            return function(*args, **kwargs)
        request = Request(choice, operator=function.__name__)
        if not isinstance(backend, GlueBackend):
            raise cannot_run(backend, request.operator, NO_KERNEL)

        closed, structure = trace_flat(lambda: function(*args, **kwargs))
        for step in read_jaxpr(closed, request).steps:
            if _needs_glue(step) and (reason := backend.why_not_glue(step)):
                raise cannot_run(backend, request.operator, reason)
        jaxpr, arrays = open_jaxpr(closed)  # every array that it read becomes an operand
        run = functools.partial(jax.core.eval_jaxpr, jaxpr)
        return structure.unflatten(enclose(request, run, list(arrays)))

    return operator


def _needs_glue(step: Step) -> bool:
    """False for an operator, an empty array, and arithmetic on scalars that will be folded."""
    is_empty = any(0 in x.shape for x in (*step.inputs, *step.outputs))
    is_folded = all(x.value is not None and not x.shape for x in step.inputs)
    return not (is_empty or is_folded or step.invocation)
