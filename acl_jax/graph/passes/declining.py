"""Leaves to XLA the layers that would not be faster on our CPU kernels.

Whether a layer pays is known only once its neighbours are: what it absorbed, which transposes
cancelled, and whose call it shares. So the passes run, their layers are judged, and the passes run
again with the equations of the losers hidden from them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from acl_jax.core.choice import Choice
from acl_jax.graph import cost
from acl_jax.graph.axes import maker_before_reshapes, readers_after_reshapes
from acl_jax.graph.layers import Layer
from acl_jax.graph.nodes import Equation, Graph, Node, Op, Value
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES, ELEMENTWISE, REDUCTIONS

AS_FAST = "XLA is as fast here"

_GLUE = (*ELEMENTWISE, *REDUCTIONS, *CUSTOM_DERIVATIVES, "slice", "dynamic_slice", "transpose")
_NEGLIGIBLE = 0.02  # of what a graph's layers gain; the estimate is far coarser than this


class Mapped(NamedTuple):
    """What an outer `vmap` does to a graph: its size, and the values that have its axis."""

    samples: int = 1
    values: Collection[Value] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class _Hidden(Op):
    """An equation that no pass recognizes."""

    equation: Equation
    kind = "hidden"

    def run(self, inputs: Any, backend: Choice) -> list[jax.Array]:
        return self.equation.run(inputs, backend)


def hiding(positions: Collection[int], find: Callable[[Graph], Graph]) -> Callable[[Graph], Graph]:
    """The pass `find`, blind to the equations at these positions."""

    def hide(node: Node) -> Node:
        is_declined = isinstance(node.op, Equation) and node.origin.position in positions
        return node.replace(op=_Hidden(node.op_as(Equation))) if is_declined else node

    def show(node: Node) -> Node:
        if not isinstance(node.op, _Hidden):
            return node
        is_users = isinstance(node.op.equation.source, JaxprEqn)
        return node.replace(op=node.op.equation, note=AS_FAST if is_users else node.note)

    def rewrite(graph: Graph) -> Graph:
        found = find(dataclasses.replace(graph, nodes=tuple(map(hide, graph.nodes))))
        return dataclasses.replace(found, nodes=tuple(map(show, found.nodes)))

    return rewrite if positions else find


def find_losers(
    read: Graph, made: Graph, mapped: Mapped, backend: Choice, judged: type[Op] = Layer
) -> set[int]:
    """The positions of the layers of class `judged` that do not pay in `made`, from `read`."""
    if cost.every_layer_pays:
        return set()
    written = {node.origin.position: node for node in read.walk()}
    judges = (_Judge(*each, written, backend, judged) for each in _graphs(made, mapped, False))
    return {node.origin.position for judge in judges for node in judge.losers()}


def _graphs(graph: Graph, mapped: Mapped, is_looped: bool) -> Iterator[tuple[Graph, Mapped, bool]]:
    """The graph and each body in it, with all of its mapped values and whether it is in a loop."""
    values = set(mapped.values)
    for node in graph.nodes:
        is_mapped = not values.isdisjoint(node.operands)
        values.update(node.outputs if is_mapped else ())
        for body in node.op.bodies:
            inner = Mapped(mapped.samples, [x for x in body.inputs if is_mapped and not x.known])
            yield from _graphs(body, inner, is_looped or node.kind in ("scan", "while"))
    yield graph, Mapped(mapped.samples, values), is_looped


class _Judge:
    """Judges the layers of one graph, without those in its bodies."""

    def __init__(
        self,
        graph: Graph,
        mapped: Mapped,
        is_looped: bool,
        written: Mapping[int, Node],
        backend: Choice,
        judged: type[Op],
    ) -> None:
        self.producers, self.users, self.backend = graph.producers(), graph.users(), backend
        self.written, self.mapped, self.is_looped = written, mapped, is_looped
        self.gains = {node: self._gain(node) for node in graph.nodes if isinstance(node.op, judged)}

    def losers(self) -> list[Node]:
        losses: list[tuple[float, list[Node]]] = []
        total = 0.0
        for run in self._runs():
            # Without a layer in its middle, a run would be two calls. At an end it is still one.
            for end in -1, 0:
                while run and self.gains[run[end]] < 0:
                    losses.append((-self.gains[run[end]], [run.pop(end)]))
            parts = [list[Node]()]
            for node in run:
                if self.gains[node] < -cost.CALL:
                    losses.append((-self.gains[node] - cost.CALL, [node]))
                    parts.append([])
                else:
                    parts[-1].append(node)
            for part in filter(None, parts):
                gain = sum(self.gains[node] for node in part) - self._call(part)
                total += max(gain, 0)
                losses += [(-gain, part)] * (gain <= 0)

        # Beside large gains, a small loss is not worth running the passes again.
        found, allowance = [], _NEGLIGIBLE * total
        for loss, nodes in sorted(losses, key=lambda each: each[0]):
            allowance -= loss
            found += nodes if allowance <= 0 else []
        return found

    def _runs(self) -> list[list[Node]]:
        """The layers, in runs of which each member reads the one before it."""
        runs: list[list[Node]] = []
        for node in self.gains:
            if runs and runs[-1][-1] in map(self._maker, node.operands):
                runs[-1].append(node)
            else:
                runs.append([node])
        return runs

    def _call(self, run: list[Node]) -> float:
        touched = sum(4 * self._samples(x) * x.size for n in run for x in (*n.operands, n.output))
        return cost.BROKEN_LOOP if self.is_looped and touched < cost.TINY_LOOP_BYTES else cost.CALL

    def _samples(self, value: Value) -> int:
        return self.mapped.samples if value in self.mapped.values else 1

    def _gain(self, node: Node) -> float:
        layer, samples = node.op, self._samples(node.output)
        assert isinstance(layer, Layer)
        readers = list(readers_after_reshapes(node.output, self.users))
        # With mapped weights each sample is a layer of its own.
        weights = node.operands[1:2] if layer.has_weights else ()
        repeats = samples if any(self._samples(w) > 1 for w in weights) else 1
        site = cost.Site(
            node,
            self.written[node.origin.position],
            samples // repeats,
            self.is_looped,
            from_glue=[x for x in node.operands if _is_glue(self._maker(x))],
            to_glue=all(map(_is_glue, readers)),
            precision=layer.multiplying_on(self.backend).precision,
        )
        times = layer.estimate(site)
        gain = repeats * (times.xla - times.ours) - (repeats - 1) * cost.MEMBER
        if not layer.xla_transposes_too:
            neighbours = {*map(self._maker, node.operands), *readers}
            added = [each.output for each in neighbours if each and _is_added_transpose(each)]
            gain -= sum(self._samples(x) * cost.transposition(x) for x in added if not x.known)
        return gain

    def _maker(self, value: Value) -> Node | None:
        return maker_before_reshapes(value, self.producers)


def _is_glue(node: Node | None) -> bool:
    return node is not None and node.kind in _GLUE


def _is_added_transpose(node: Node) -> bool:
    """Whether it is a pass's own, or a matrix's, which XLA would have folded into its product."""
    if node.kind != "transpose" or node.params["permutation"][-1] == node.output.ndim - 1:
        return False  # one that moves whole rows is the model's: no such layer needs it
    return node.output.ndim == 2 or not isinstance(node.op_as(Equation).source, JaxprEqn)
