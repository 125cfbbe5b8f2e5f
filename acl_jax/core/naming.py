"""Which layer a custom call or a launch belongs to, for JAX's traces and for `profile`."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jaxlib.mlir import ir

from acl_jax.core.call import Call

PREFIX = "acl_"  # of the scope that `accelerate` gives each of its layers


class Label(NamedTuple):
    """What a launch computes. `layer` is empty for an operator that was called directly."""

    layer: str
    call: Call


Timed = dict[int, list[Label | None]]  # for each job's tag, a label for each launch

_layer = contextvars.ContextVar("layer", default="")
_timed = contextvars.ContextVar[Timed | None]("timed", default=None)
_tags = itertools.count(1)


def layer_in(scope: object) -> str:
    """The innermost layer of a name stack, which transformations may have put in brackets."""
    return ["", *re.findall(rf"(?:^|[/(]){PREFIX}([\w+]+)", str(scope))][-1]


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def planning(scope: object) -> contextlib.AbstractContextManager[str]:
    """What is planned in this block belongs to the layer of that name stack."""
    return _setting(_layer, layer_in(scope))


def timing() -> contextlib.AbstractContextManager[Timed]:
    """The jobs that are emitted in this block note the times of their launches when they run."""
    return _setting(_timed, {})


def label_for(call: Call) -> Label | None:
    return None if _timed.get() is None else Label(_layer.get(), call)


def tag_for(launches: Iterable[Any]) -> int:
    """The number under which a job notes its times, or zero if it is not to."""
    if (timed := _timed.get()) is None:
        return 0
    timed[tag := next(_tags)] = [launch.label for launch in launches]
    return tag


def name_calls(results: Any, operands: Sequence[Any], scope: object, names: Sequence[str]) -> None:
    """Names the custom calls between these MLIR values after the first and last of `names`.

    XLA names an instruction after the end of its location, which would be `ffi_call`.
    """
    name = PREFIX + "_to_".join(dict.fromkeys([*names[:1], *names[-1:]]))
    outer = str(scope).removesuffix(name).rstrip("/")
    seen, pending = set(jax.tree.leaves(operands)), jax.tree.leaves(results)
    while pending:
        value = pending.pop()
        if value in seen or isinstance(value.owner, ir.Block):
            continue
        seen.add(value)
        operation = value.owner.operation
        if operation.name == "stablehlo.custom_call":
            path = "/".join(filter(None, (outer, name)))
            operation.location = ir.Location.name(path, childLoc=operation.location)
        pending += operation.operands
