"""Equations that hold jaxprs and mean more than calling them: loops, branches, custom derivatives.

The equation is kept, and a body is swapped for its rewritten graph only if that has a layer.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from acl_jax import compat
from acl_jax.core.choice import Choice
from acl_jax.graph.layers import has_layers
from acl_jax.graph.nodes import Equation, Graph, Node, Op
from acl_jax.ir.primitives import CALLS


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where an equation keeps a jaxpr. Its first inputs are `operands`, whenever it runs."""

    param: str
    jaxpr: compat.AnyJaxpr
    operands: Sequence[int]


def is_ref(atom: Var | Literal) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def slots(eqn: JaxprEqn) -> list[Slot]:
    kind, params, every = eqn.primitive.name, eqn.params, range(len(eqn.invars))
    if kind == "cond":
        return [Slot("branches", branch, every[1:]) for branch in params["branches"]]
    if kind == "while":
        test, body = params["cond_nconsts"], params["body_nconsts"]
        operands = {"cond_jaxpr": every[:test], "body_jaxpr": every[test : test + body]}
    elif kind == "scan":
        operands = {"jaxpr": every[: compat.scan_counts(params)[0]]}
    elif kind in CALLS:
        operands = {CALLS[kind]: every}
    elif kind == "shard_map":
        operands = {"jaxpr": every}
    else:
        return []
    return [Slot(param, params[param], indices) for param, indices in operands.items()]


@dataclasses.dataclass(frozen=True, eq=False)
class Control(Op):
    eqn: JaxprEqn
    graphs: tuple[Graph, ...]  # one for each of the equation's slots

    @property
    def kind(self) -> str:
        return self.eqn.primitive.name

    @property
    def has_effects(self) -> bool:
        """A body that is given a mutable reference counts, even if it never touches it."""
        return bool(self.eqn.effects) or any(map(is_ref, self.eqn.invars))

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.graphs

    def run(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        params = dict(self.eqn.params)
        if not any(map(has_layers, self.graphs)):
            return Equation(self.eqn, params).run(inputs, backend)
        with self.eqn.ctx.manager:
            if self.kind == "shard_map":
                return self._run_on_shards(inputs, backend)
            places = slots(self.eqn)
            jaxprs = list(map(functools.partial(_retrace, backend), places, self.graphs))
        if self.kind == "cond":
            params["branches"] = tuple(jaxprs)
        else:
            params.update(zip((slot.param for slot in places), jaxprs, strict=True))
        return Equation(self.eqn, params).run(inputs, backend)

    def _run_on_shards(self, inputs: Sequence[Any], backend: Choice) -> list[jax.Array]:
        params = self.eqn.params
        mapped = jax.shard_map(
            lambda *shards: tuple(self.graphs[0].run(shards, backend)),
            axis_names=params["newly_manual_axes"],
            **{name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
        )
        return list(mapped(*inputs))


def with_bodies(node: Node, rewrite: Callable[[Graph], Graph]) -> Node:
    """The node, with each of its bodies rewritten if it is a `Control`."""
    if not isinstance(node.op, Control):
        return node
    return node.replace(op=Control(node.op.eqn, tuple(map(rewrite, node.op.graphs))))


def _retrace(backend: Choice, slot: Slot, graph: Graph) -> compat.AnyJaxpr:
    if not has_layers(graph):
        return slot.jaxpr
    # A body may have no constants of its own, so an inner jit holds them.
    body = jax.jit(lambda *args: graph.run(args, backend))
    with jax.disable_jit(False):
        closed = jax.make_jaxpr(body)(
            *[var.aval for var in compat.open_jaxpr(slot.jaxpr)[0].invars]
        )
    return compat.close_like(closed, slot.jaxpr)
