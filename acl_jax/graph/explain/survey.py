"""For `explain`: the regions that lowering will make of a graph, and what keeps them apart."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from acl_jax.compat import AnyJaxpr, open_jaxpr
from acl_jax.core.backend import backends, default_platform, why_cannot_run
from acl_jax.core.choice import Choice
from acl_jax.core.job import JobBackend
from acl_jax.core.lowering import abstract_call
from acl_jax.graph.control import Control
from acl_jax.graph.enclosure import Enclosure
from acl_jax.graph.explain.report import RegionRow, SplitRow
from acl_jax.graph.layers import Concatenation, has_layers
from acl_jax.graph.nodes import Graph, Node, Op
from acl_jax.ir.dead_code import remove_dead_code
from acl_jax.ir.primitives import LOOPS_AND_BRANCHES
from acl_jax.regions.compiler import Schedule, compile_regions, why_cannot_join
from acl_jax.regions.glue import GlueBackend
from acl_jax.regions.joining import Region
from acl_jax.regions.reading import REGION, declare_origin, equation_of, origin_p, read_jaxpr
from acl_jax.regions.steps import Step, Variable


@dataclasses.dataclass(frozen=True)
class _DeclareOrigin(Op):
    """Goes before a node, so that the node's steps have `number` for their `origin`."""

    number: int
    kind = "origin"

    def run(self, inputs: Sequence[object], backend: Choice) -> list[jax.Array]:
        declare_origin(self.number)
        return []


class Survey:
    """Compiles a graph's regions as lowering does, and notes where each node's steps went."""

    def __init__(
        self, graph: Graph, types: Sequence[jax.core.AbstractValue], backend: Choice
    ) -> None:
        self.regions: list[RegionRow] = []
        self.splits: list[SplitRow] = []
        self._origins, self._numbers = dict[Node, int](), itertools.count()
        # By origin: the regions that have a step of it, and why another step was left to XLA.
        self._homes: dict[Hashable, dict[int, None]] = collections.defaultdict(dict)
        self._in_xla: dict[Hashable, str] = {}
        if any(node.kind in (Enclosure.kind, REGION) for node in graph.walk()):
            numbered = self._number_nodes(graph)
            self._visit(jax.make_jaxpr(lambda *arrays: numbered.run(arrays, backend))(*types))

    def regions_of(self, node: Node) -> tuple[int, ...]:
        return tuple(self._homes.get(self._origins.get(node, -1), ()))

    def is_in_xla(self, node: Node) -> bool:
        return node not in self._origins or self._origins[node] in self._in_xla

    def why_in_xla(self, node: Node) -> str:
        """Why a node that is in XLA did not join a region, if it could have."""
        return self._in_xla.get(self._origins.get(node, -1), "")

    def _number_nodes(self, graph: Graph) -> Graph:
        nodes = []
        for node in graph.nodes:
            number, op = next(self._numbers), node.op
            inside = op.graph.nodes if isinstance(op, Concatenation) else ()
            self._origins.update(dict.fromkeys([*Graph((), (node,), ()).walk(), *inside], number))
            if isinstance(op, Enclosure):
                op = dataclasses.replace(op, graph=self._number_nodes(op.graph))
            elif isinstance(op, Control) and any(map(has_layers, op.bodies)):
                op = dataclasses.replace(op, graphs=tuple(map(self._number_nodes, op.bodies)))
            nodes += [Node(_DeclareOrigin(number), (), (), node.origin), node.replace(op=op)]
        return dataclasses.replace(graph, nodes=tuple(nodes))

    def _visit(self, jaxpr: AnyJaxpr) -> None:
        """Follows a jaxpr that XLA runs, and compiles the regions in it."""
        first, pending, origin = len(self.regions), list[SplitRow](), None
        for eqn in open_jaxpr(jaxpr)[0].eqns:
            if eqn.primitive is origin_p:
                origin = eqn.params["origin"]
                continue
            before, scope = len(self.regions), str(eqn.source_info.name_stack)
            request = eqn.params["request"] if eqn.primitive.name == REGION else None
            backend = request and backends()[request.backend.name]
            if (
                request
                and isinstance(backend, GlueBackend)
                and backend.platform == default_platform()
            ):
                steps = read_jaxpr(eqn.params["jaxpr"], request, scope, origin)
                self._note_schedule(
                    backend, compile_regions(backend, request.backend.device, steps)
                )
            else:
                reason = "it has effects" if eqn.effects else ""
                self._note_in_xla(eqn, origin, reason)
                if eqn.effects and before > first:
                    pending.append(_split_row(before, eqn.primitive.name, reason, scope))
            if len(self.regions) > before:
                self.splits, pending = self.splits + pending, []
        self.splits.sort(key=lambda row: row.after)

    def _note_in_xla(self, eqn: JaxprEqn, origin: Hashable, reason: str) -> None:
        self._in_xla.setdefault(origin, reason)
        for body in jaxprs_in_params(eqn.params):
            self._visit(body)

    def _note_schedule(self, backend: JobBackend, schedule: Schedule) -> None:
        read = [x for part in schedule.parts if isinstance(part, Region) for x in part.inputs]
        upstream, downstream = set(remove_dead_code(schedule.parts, read)), set[Variable]()
        for part in schedule.parts:
            before = len(self.regions)
            if isinstance(part, Region):
                self._note_region(part)
                downstream.update(part.outputs)
                continue
            reason = _why_left(backend, part)
            self._note_in_xla(equation_of(part), part.origin, reason or "no region is next to it")
            follows_one = not downstream.isdisjoint(part.inputs)
            sides = part in upstream, follows_one
            has_own = len(self.regions) > before
            if reason and (any(sides) if has_own else all(sides)):
                after = before if follows_one else len(self.regions)
                self.splits.append(_split_row(after, part.name, reason, part.scope))
            if follows_one or has_own:
                downstream.update(part.outputs)

    def _note_region(self, region: Region) -> None:
        number, job = len(self.regions) + 1, region.job
        sizes = (
            sum(x.nbytes for x in each) for each in (region.inputs, region.outputs, job.tables)
        )
        self.regions.append(RegionRow(number, len(job.launches), *sizes))
        for step in region.steps:
            self._homes[step.origin][number] = None


def _split_row(after: int, primitive: str, reason: str, scope: str) -> SplitRow:
    return SplitRow(after, primitive.removeprefix("acl_"), reason, scope)


def _why_left(backend: JobBackend, step: Step) -> str | None:
    """Why a step was left to XLA. None if a region could have run it."""
    invocation = step.invocation
    if step.name in LOOPS_AND_BRANCHES:
        return "XLA runs it, and its body has regions of its own if it has layers"
    if invocation is None:
        reason = why_cannot_join(backend, step)
    elif invocation.backend.name != backend.name:
        return f"it was called on {invocation.backend!r}"
    else:
        reason = why_cannot_run(backend, abstract_call(invocation, step.inputs), backend.platform)
        if reason is None:
            return "vmap makes a loop of it" if invocation.vmap_axes else "it is on another device"
    return reason and f"not on {backend.name}: {reason}"
