"""The graph that passes rewrite: nodes in running order, joined by values.

A node's operation is a JAX equation, one that holds further graphs (`control.py`), a layer that
runs on our kernels (`layers/`), or a run of nodes for the region compiler (`enclosure.py`).
Passes make new graphs and never change one.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Constant
from acl_jax.core.naming import PREFIX
from acl_jax.ir.dead_code import remove_dead_code
from acl_jax.ir.folding import Recipe
from acl_jax.ir.jaxprs import rebind

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array in a graph. `known` is set if it is a constant."""

    shape: Shape
    dtype: np.dtype
    sharded: tuple[int, ...] = ()  # the axes that its type splits over an explicit mesh
    known: Recipe | None = None
    held: ArrayLike | Constant | None = None  # itself, if no node computes it and it is no argument

    @classmethod
    def of(cls, aval: jax.core.AbstractValue, **fields: Any) -> Value:
        if not isinstance(aval, jax.core.ShapedArray):  # a token or a mutable reference
            return cls((), jax.dtypes.float0, held=fields.get("held"))
        sharded = tuple(axis for axis, entry in enumerate(aval.sharding.spec) if entry)
        return cls(aval.shape, aval.dtype, sharded, **fields)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Op(abc.ABC):
    """What a node does."""

    is_ours = False  # a graph with such a node no longer is the jaxpr that it was read from

    @property
    @abc.abstractmethod
    def kind(self) -> str:
        """A primitive's name, or a layer's kind."""

    @property
    def label(self) -> str:
        """For a layer that has no name."""
        return ""

    @property
    def has_effects(self) -> bool:
        return False

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return ()

    @abc.abstractmethod
    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        """The results, under whatever JAX transformation is active."""


_OpT = TypeVar("_OpT", bound=Op)


@dataclasses.dataclass(frozen=True, eq=False)
class Equation(Op):
    """A primitive that XLA runs: one of the user's, or a `lax` function that a pass added."""

    source: JaxprEqn | Callable[..., Any]
    params: Mapping[str, Any]

    @property
    def kind(self) -> str:
        source = self.source
        return source.primitive.name if isinstance(source, JaxprEqn) else source.__name__

    @property
    def has_effects(self) -> bool:
        return isinstance(self.source, JaxprEqn) and bool(self.source.effects)

    def with_params(self, **changes: Any) -> Equation:
        return Equation(self.source, {**self.params, **changes})

    def bind(self, inputs: Sequence[Any]) -> list[jax.Array]:
        if not isinstance(self.source, JaxprEqn):
            return [self.source(*inputs, **self.params)]
        return rebind(self.source, inputs, self.params)

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        is_users = isinstance(self.source, JaxprEqn)
        with self.source.ctx.manager if is_users else contextlib.nullcontext():  # type: ignore[union-attr]
            return self.bind(inputs)


@dataclasses.dataclass(frozen=True)
class Origin:
    """The equation that a node came from. `position` counts through the whole function."""

    position: int
    scope: (
        source_info_util.NameStack
    )  # JAX's name stack, where Flax and Equinox put their modules' names
    traceback: object

    def context(self) -> contextlib.AbstractContextManager[Any]:
        scope = source_info_util.current_name_stack() + self.scope
        return source_info_util.user_context(self.traceback, name_stack=scope)


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One operation of a graph, with the values that it reads and makes."""

    op: Op
    inputs: tuple[Value | None, ...]  # None for a layer's operand that is left out
    outputs: tuple[Value, ...]
    origin: Origin
    name: str = ""  # of a layer, such as "conv3"
    note: str = ""  # for `explain`: why this stayed in XLA, or why no more was fused into it

    @property
    def kind(self) -> str:
        return self.op.kind

    @property
    def label(self) -> str:
        """What profiles and traces call a layer. It is empty for any other node."""
        return self.name or self.op.label

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Gives the equations that it binds its origin, and a layer's also its label."""
        with self.origin.context(), contextlib.ExitStack() as stack:
            if self.label:
                stack.enter_context(jax.named_scope(PREFIX + self.label))
            yield

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs that are given: all of an equation's, and at least a layer's first."""
        return tuple(value for value in self.inputs if value is not None)

    @property
    def params(self) -> Mapping[str, Any]:
        """The parameters of a node that is an `Equation`."""
        return self.op_as(Equation).params

    def op_as(self, kind: type[_OpT]) -> _OpT:
        """The operation, which the caller knows to be of this class."""
        assert isinstance(self.op, kind)
        return self.op

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def replace(self, **changes: Any) -> Node:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def walk(self) -> Iterator[Node]:
        """Every node, with those in the bodies of others."""
        for node in self.nodes:
            yield node
            for body in node.op.bodies:
                yield from body.walk()

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def users(self) -> dict[Value, list[Node | None]]:
        """One entry for each use of a value. None stands for being an output."""
        found: dict[Value, list[Node | None]] = collections.defaultdict(list)
        for node in self.nodes:
            for value in node.operands:
                found[value].append(node)
        for value in self.outputs:
            found[value].append(None)
        return found

    def prune(self) -> Graph:
        """The graph without the nodes that neither the outputs nor an effect depend on."""
        kept = remove_dead_code(self.nodes, self.outputs, lambda node: node.op.has_effects)
        return Graph(self.inputs, tuple(kept), self.outputs)

    def run(self, args: Sequence[Any], backend: Choice) -> list[Any]:
        arrays: dict[Value, Any] = dict(zip(self.inputs, args, strict=True))
        last_use = {value: node for node in self.nodes for value in node.operands}
        for value in self.outputs:
            last_use.pop(value, None)

        def read(value: Value | None) -> Any:
            if value is None:
                return None
            return arrays.get(value, value.held)

        for node in self.nodes:
            with node.context():
                results = node.op.run([read(value) for value in node.inputs], backend)
            arrays.update(zip(node.outputs, results, strict=True))
            for value in node.operands:  # outside `jit`, these are real buffers
                if last_use.get(value) is node:
                    arrays.pop(value, None)
        return [read(value) for value in self.outputs]
