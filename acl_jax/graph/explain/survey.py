"""For `explain`: the regions that lowering will make of a graph, and what keeps them apart."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from acl_jax.core.backend import Backend, backends, default_platform, why_cannot_run
from acl_jax.core.choice import Choice
from acl_jax.core.lowering import outline
from acl_jax.graph.explain.report import RegionRow, SplitRow
from acl_jax.graph.layers import Concatenation, has_layers
from acl_jax.graph.nodes import Graph, Node
from acl_jax.regions.steps import REGION, Program, Step, Variable, needed, opened

# A node's number travels to its equations in the name stack.
_MARK = re.compile(r"/?acl#(\d+)")
_LOOPS_AND_BRANCHES = ("scan", "while", "cond", "shard_map")


class Survey:
    def __init__(self, graph: Graph, types: Sequence[Any], backend: Choice) -> None:
        self.regions: list[RegionRow] = []
        self.splits: list[SplitRow] = []
        self._marks, self._numbers = dict[Node, int](), itertools.count()
        self._homes: dict[int | None, dict[int, None]] = collections.defaultdict(dict)
        self._in_xla: dict[int | None, str] = {}
        if any(node.kind in ("stretch", REGION) for node in graph.walk()):
            marked = self._marked(graph)
            self._visit(jax.make_jaxpr(lambda *arrays: marked.run(arrays, backend))(*types))

    def regions_of(self, node: Node) -> tuple[int, ...]:
        return tuple(self._homes.get(self._marks.get(node, -1), ()))

    def is_in_xla(self, node: Node) -> bool:
        return node not in self._marks or self._marks[node] in self._in_xla

    def reason(self, node: Node) -> str:
        """Why a node that is in XLA did not join a region, if it could have."""
        return self._in_xla.get(self._marks.get(node, -1), "")

    def _marked(self, graph: Graph) -> Graph:
        nodes = []
        for node in graph.nodes:
            mark, op = next(self._numbers), node.op
            inside = op.branches if isinstance(op, Concatenation) else ()
            self._marks.update(dict.fromkeys([*Graph((), (node,), ()).walk(), *inside], mark))
            if node.kind == "stretch":
                op = dataclasses.replace(op, graph=self._marked(op.graph))
            elif any(map(has_layers, op.bodies)):
                op = dataclasses.replace(op, graphs=tuple(map(self._marked, op.bodies)))
            origin = dataclasses.replace(node.origin, scope=node.origin.scope.extend(f"acl#{mark}"))
            nodes.append(node.replace(op=op, origin=origin))
        return dataclasses.replace(graph, nodes=tuple(nodes))

    def _visit(self, jaxpr: Any) -> None:
        first, pending = len(self.regions), list[SplitRow]()
        for eqn in opened(jaxpr)[0].eqns:
            before, scope = len(self.regions), eqn.source_info.name_stack
            request = eqn.params["request"] if eqn.primitive.name == REGION else None
            if request and backends()[request.backend.name].platform == default_platform():
                self._divide(Program.of(eqn.params["jaxpr"], request), request.backend, scope)
            else:
                reason = "it has effects" if eqn.effects else ""
                self._leave(eqn, scope, reason)
                if eqn.effects and before > first:
                    pending.append(_split(before, eqn, scope, reason))
            if len(self.regions) > before:
                self.splits, pending = self.splits + pending, []
        self.splits.sort(key=lambda row: row.after)

    def _leave(self, eqn: JaxprEqn, scope: Any, reason: str) -> None:
        self._in_xla.setdefault(_mark(scope), reason)
        for body in jaxprs_in_params(eqn.params):
            self._visit(body)

    def _divide(self, program: Program, choice: Choice, outer: Any) -> None:
        backend = backends()[choice.name]
        parts = backend.merged(program, choice.device).steps
        read = [x for part in parts if not isinstance(part, Step) for x in part.inputs]
        upstream, downstream = set(needed(parts, read)), set[Variable]()
        for part in parts:
            before = len(self.regions)
            if not isinstance(part, Step):
                self._add(part, outer)
                downstream.update(part.outputs)
                continue
            reason, scope = _objection(backend, part), outer + part.scope
            self._leave(part.eqn, scope, reason or "no region is next to it")
            sides = part in upstream, not downstream.isdisjoint(part.inputs)
            has_own = len(self.regions) > before
            if reason and (any(sides) if has_own else all(sides)):
                after = before if sides[1] else len(self.regions)
                self.splits.append(_split(after, part.eqn, scope, reason))
            if sides[1] or has_own:
                downstream.update(part.outputs)

    def _add(self, region: Any, outer: Any) -> None:
        number = len(self.regions) + 1
        up, down = (sum(x.nbytes for x in each) for each in (region.inputs, region.outputs))
        self.regions.append(RegionRow(number, region.launches, up, down, region.resident_bytes))
        for step in region.steps:
            self._homes[_mark(outer + step.scope)][number] = None


def _mark(scope: Any) -> int | None:
    """The innermost."""
    found = _MARK.findall(str(scope))
    return int(found[-1]) if found else None


def _split(after: int, eqn: JaxprEqn, scope: Any, reason: str) -> SplitRow:
    name = eqn.primitive.name.removeprefix("acl_")
    return SplitRow(after, name, reason, _MARK.sub("", str(scope)).strip("/"))


def _objection(backend: Backend, step: Step) -> str | None:
    invocation = step.params.get("invocation")
    if step.name in _LOOPS_AND_BRANCHES:
        return "XLA runs it, and its body has regions of its own if it has layers"
    if invocation is None:
        reason = backend.objection(step)
    elif invocation.backend.name != backend.name:
        return f"it was called on {invocation.backend!r}"
    else:
        reason = why_cannot_run(backend, outline(invocation, step.inputs), backend.platform)
        if reason is None:
            return "vmap makes a loop of it" if invocation.lanes else "it is on another device"
    return reason and f"not on {backend.name}: {reason}"
