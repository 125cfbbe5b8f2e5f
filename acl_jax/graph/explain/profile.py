"""`profile`: where a call's time goes."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from acl_jax.backends.abi import stopwatch
from acl_jax.core import naming
from acl_jax.core.backend import default_platform
from acl_jax.core.call import Call
from acl_jax.core.fallbacks import Fallbacks
from acl_jax.errors import ValidationError
from acl_jax.graph.accelerate import is_accelerated, require_callable, settings_of
from acl_jax.graph.enclosure import is_operator
from acl_jax.graph.explain.tables import Printable, Table
from acl_jax.graph.explain.work import FREE, working_nodes
from acl_jax.graph.layers import Layer
from acl_jax.graph.nodes import Node
from acl_jax.graph.tracing import Arrays
from acl_jax.tensor.arguments import entry_point, is_traced

_FEWEST_RUNS, _MOST_RUNS, _NANOSECONDS = 3, 200, 1e9
_BAR = 20  # characters, for the slowest row
_MOST_NAMED = 5  # of the equations in one row
_END = "the end"


@dataclasses.dataclass(frozen=True)
class ProfileRow:
    name: str
    milliseconds: float
    share: float  # of the whole call
    computes: str
    rate: str
    scope: str


@dataclasses.dataclass(frozen=True, repr=False)
class Profile(Printable):
    """Print it. Its `rows` come slowest first, and their `milliseconds` add up to its own."""

    rows: tuple[ProfileRow, ...]
    milliseconds: float
    runs: int

    def _sections(self) -> Iterator[Table | str]:
        def cells(row: ProfileRow) -> Sequence[str]:
            bar = "#" * round(_BAR * row.share / self.rows[0].share)
            time = f"{row.milliseconds:8.3f}", f"{row.share:6.1%}"
            return row.name, *time, bar, row.rate, row.computes, row.scope

        header = "Layer", "      ms", " Share", "", "Rate", "Computes", "Scope"
        yield Table(header, list(map(cells, self.rows)))
        yield f"A call takes {self.milliseconds:.3f} ms, in the middle half of {self.runs} runs."


@entry_point
def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Runs `fn(*args)` under `jax.jit` for about a second, and reports each layer's time.

    `fn` is what `accelerate` returned, or any function that calls such a one or our operators.
    Array arguments are traced and all others are static. What XLA does between two layers is a
    row too. On `opencl` it waits for each launch, which makes a call of many small ones slower.
    """
    require_callable(fn)
    given = Arrays((args, kwargs))
    if is_traced(given.arrays) or any(isinstance(x, jax.ShapeDtypeStruct) for x in given.arrays):
        raise ValidationError("fn is run, so give it real arrays, outside jax.jit")
    if default_platform() != "cpu":
        raise ValidationError(
            f"it times programs on JAX's CPU device, but the default is {default_platform()}; "
            "use jax.profiler there"
        )

    def flat(*arrays: Any) -> list[Any]:
        own_args, own_kwargs = given.rebuild(arrays)
        return Arrays(fn(*own_args, **own_kwargs)).arrays

    arrays = jax.device_put(given.arrays)
    with naming.timing() as labels:
        compiled = jax.jit(flat).lower(*arrays).compile()
    namer = _Namer(labels, _nodes_of(fn, args, kwargs))
    runs = sorted(_runs(lambda: compiled(*arrays), namer), key=lambda run: run.total())
    kept = runs[len(runs) // 4 : len(runs) - len(runs) // 4]
    times = sum(kept, collections.Counter[str]())
    rows = (
        namer.row(name, time / len(kept), time / times.total())
        for name, time in times.most_common()
    )
    return Profile(tuple(rows), times.total() / len(kept) / 1e6, len(runs))


def _nodes_of(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Node]:
    if not is_accelerated(fn):
        return []
    settings = dataclasses.replace(settings_of(fn), fallbacks=Fallbacks(is_silent=True))
    return list(working_nodes(settings.graph(settings.trace(args, kwargs))))


def _runs(call: Callable[[], Any], namer: _Namer) -> Iterator[collections.Counter[str]]:
    """The nanoseconds of each row. Where launches overlap, the earlier one has the time."""
    jax.block_until_ready(call())
    stopwatch.take_laps()
    began = stopwatch.now()
    for count in range(_MOST_RUNS):
        if count >= _FEWEST_RUNS and stopwatch.now() - began > _NANOSECONDS:
            return
        reached, times = stopwatch.now(), collections.Counter[str]()
        jax.block_until_ready(call())
        finished, namer.work = stopwatch.now(), collections.defaultdict(list)
        for lap in (lap for lap in stopwatch.take_laps() if lap.tag in namer.labels):
            name, layer = namer.note(lap)
            times[f"XLA before {layer}"] += max(lap.start - reached, 0)
            times[name] += max(lap.end - max(lap.start, reached), 0)
            reached = max(reached, lap.end)
        times[f"XLA before {_END}" if times else "XLA"] += finished - reached
        yield times


class _Namer:
    """Gives each lap its row, and describes the rows."""

    def __init__(self, labels: naming.Timed, nodes: Sequence[Node]) -> None:
        self.labels, self._direct = labels, dict[int, str]()
        self.work: dict[str, list[Call]] = {}  # the operators that ran for each row, in one call
        self._layers = {node.label: node for node in nodes if isinstance(node.op, Layer)}
        self._before: dict[str, list[str]] = {}
        waiting: list[str] = []
        for node in nodes:
            if is_operator(node):
                self._before[node.label], waiting = waiting, []
            elif node.kind not in FREE:
                waiting.append(node.kind)
        self._before[_END] = waiting

    def note(self, lap: stopwatch.Lap) -> tuple[str, str]:
        """The lap's row, and the layer that it leads up to."""
        labels = self.labels[lap.tag]
        following = next(filter(None, labels[max(lap.part, 0) :]), None)
        layer = self._name(following) if following else _END
        if lap.part < 0:
            return stopwatch.TRANSFERS[lap.part], layer
        if not (label := labels[lap.part]):
            return f"glue before {layer}", layer
        if lap.part == 0 or labels[lap.part - 1] is not label:
            self.work[layer].append(label.call)
        return layer, layer

    def _name(self, label: naming.Label) -> str:
        if label.layer:
            return label.layer
        return self._direct.setdefault(id(label.call), f"{label.call.name} {len(self._direct) + 1}")

    def row(self, name: str, nanoseconds: float, share: float) -> ProfileRow:
        calls, node = self.work.get(name, []), self._layers.get(name)
        operations = sum(map(_operations, calls))
        moved = sum(x.nbytes for call in calls for x in (*call.operands, *call.results) if x)
        amount, unit = (operations, "GFLOP/s") if operations else (moved, "GB/s")
        words = [call.name for call in calls] or self._before.get(name.partition(" before ")[2], [])
        counted = collections.Counter(words).most_common()
        listed = [word + f" x{count}" * (count > 1) for word, count in counted[:_MOST_NAMED]]
        computes = ", ".join(itertools.chain(listed, ["..."] * (len(counted) > _MOST_NAMED)))
        return ProfileRow(
            name,
            nanoseconds / 1e6,
            share,
            node.op_as(Layer).describe() if node else computes,  # type: ignore[type-abstract]
            f"{amount / nanoseconds:.3g} {unit}" if amount else "",
            str(node.origin.scope) if node else "",
        )


def _operations(call: Call) -> int:
    """The multiplications and additions of a product as it is defined, whatever the method."""
    (first, *others), result = call.operands, call.result
    if call.name == "conv2d_chain":
        size, total = call.operands[0].shape[-3:-1], 0
        for w, (geometry, _) in zip(others[1::2], call.options["links"], strict=False):
            size = geometry.output_size(size, w.shape[:2])
            total += 2 * w.size * math.prod((*result.shape[:-3], *size))
        return total
    if call.name.endswith("weight_adjoint"):
        return 2 * result.size * math.prod(others[0].shape[:-1])
    if "conv" in call.name:
        pixels = (first if call.name.endswith("input_adjoint") else result).shape[:-1]
        gaps = math.prod(call.options["geometry"].input_dilation)
        return 2 * others[0].size * math.prod(pixels) // gaps
    if call.name == "matmul":
        form, flips_a, _ = call.options["factors"]
        depth = first.size // first.shape[-1] if form == "summed" else first.shape[-1 - flips_a]
        return 2 * result.size * depth
    if call.name == "attention":
        keys, features = others[0].shape[-3], first.shape[-1] + result.shape[-1]
        return 2 * math.prod(result.shape[:-1]) * keys * features
    return 0
