"""What the region compiler takes: a flat list of steps, as plain data.

`reading.py` makes steps from a jaxpr. Any other front end may make them directly.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from acl_jax.core.call import ArrayType
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Invocation
from acl_jax.core.job import Job


class Request(NamedTuple):
    """Where and how the caller asked for some steps to run."""

    backend: Choice
    storage: str = "float32"  # the dtype in which float32 tensors pass between operators
    # The name of the plain `lax` operator that the steps make up, if it was called on this back
    # end by keyword. They then run there even if no other operator is next to them.
    operator: str = ""
    # Whether glue on small arrays shares one kernel, which is slower but needs no build.
    interprets: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Variable(ArrayType):
    """An array that steps read or make. Each is written once, and is equal only to itself."""

    value: ArrayLike | None = None  # of a literal or a constant


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One operation without effects. Its name and parameters are those of JAX's primitive."""

    name: str
    params: Mapping[str, Any]  # numbers, strings, enums, dtypes, None, and tuples of these
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    request: Request
    scope: str = ""  # where it is in the model, such as "ResNet/Block_0/Conv_1"
    origin: Hashable = None  # the front end's own label, which the steps made from this one inherit
    invocation: Invocation | None = None  # if it is one of our operators
    # Applies it to JAX arrays. The compiler only calls this, to fold the step if it is constant.
    emit: Callable[..., Sequence[jax.Array]] | None = None
    job: Job | None = None  # set by the compiler, once it has planned the operator


class Computation(NamedTuple):
    """Steps in running order, with the variables that they take and give."""

    inputs: Sequence[Variable]
    steps: Sequence[Step]
    outputs: Sequence[Variable]
