"""Measures what int8 does to a model's result, and chooses how layers run to keep that small."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.choice import Choice
from acl_jax.graph.int8.calibration import Choices, LayerRecord
from acl_jax.graph.int8.model import Model
from acl_jax.graph.int8.rewrite import Int8Builder, convert_layers
from acl_jax.graph.int8.rows import can_go_by_row
from acl_jax.graph.nodes import Equation, Graph, Value
from acl_jax.graph.passes.packing import pack_weights

# An error below this share of what is allowed is left alone. A slower way of running the layers is
# taken for a larger one only if it leaves no more than this share of the error.
_SMALL, _WORTHWHILE = 1 / 3, 2 / 3


class Judge:
    """Compares variants of a model with its float form, on one batch."""

    def __init__(
        self,
        model: Model,
        records: Mapping[str, LayerRecord],
        arrays: Sequence[Any],
        backend: Choice,
    ) -> None:
        self._model, self._records, self._arrays, self._backend = model, records, arrays, backend
        self._wanted = self._compile(model.graph)()

    def choose(
        self, max_error: float, progress: Callable[[Collection[str]], Iterable[str]]
    ) -> tuple[Choices, float]:
        """The choices, and the error that they leave."""
        best, error = Choices(), self._error(Choices())
        for choices in self._safer_ways():
            if error > _SMALL * max_error:
                found = self._error(choices)
                if found < (error if error > max_error else _WORTHWHILE * error):
                    best, error = choices, found
        return (best, error) if error <= max_error else self._keep_worst(best, max_error, progress)

    def _safer_ways(self) -> list[Choices]:
        """First the residual stream stays in float. Then rows get their own ranges, too."""
        layers = self._model.layers
        added = {node.inputs[3] for node in layers.values()}
        stream = tuple(n for n, node in layers.items() if node.inputs[3] or node.output in added)
        rows = tuple(name for name, node in layers.items() if can_go_by_row(node))
        ways = Choices(float_results=stream), Choices(float_results=stream, by_row=rows)
        return [way for way in dict.fromkeys(ways) if way != Choices()]

    def _keep_worst(
        self,
        choices: Choices,
        max_error: float,
        progress: Callable[[Collection[str]], Iterable[str]],
    ) -> tuple[Choices, float]:
        """Blames each layer for what it alone does to the result, which its own error hides."""
        names, run = list(self._model.layers), self._compile(self._with_switches(choices))

        def error_with(in_int8: Collection[str]) -> float:
            return difference(run(np.isin(names, list(in_int8))), self._wanted)

        blame = {name: error_with([name]) for name in progress(names)}
        order = sorted(names, key=lambda name: -blame[name])
        count = bisect.bisect(
            range(len(order)), False, key=lambda n: error_with(order[n:]) <= max_error
        )
        while True:  # the real graph rounds a little differently
            kept = dataclasses.replace(choices, in_float=tuple(order[:count]))
            if (error := self._error(kept)) <= max_error or count >= len(order):
                return kept, error
            count += 1 + count // 4

    def _with_switches(self, choices: Choices) -> Graph:
        """A graph whose last input says, for each layer, whether its int8 result is used."""
        model, names = self._model, list(self._model.layers)
        builder, switches = (
            Int8Builder(model, self._records, choices),
            Value((len(names),), np.dtype(bool)),
        )
        for node in builder.visit(model.graph):
            if node.name not in model.layers:
                builder.keep(node)
                continue
            plain = Value(node.output.shape, node.output.dtype, node.output.sharded)
            builder.keep(node.replace(outputs=(plain,)))
            operands = switches, builder.as_floats(node.output, builder.layer(node)), plain
            pick = Equation(_pick, {"index": names.index(node.name)})
            builder.replace(
                node.output,
                builder.add(pick, operands, plain.shape, plain.dtype, sharded=plain.sharded),
            )
        return builder.finish([*model.graph.inputs, switches], model.graph.outputs)

    def _error(self, choices: Choices) -> float:
        graph = convert_layers(self._model, self._records, choices)
        return difference(self._compile(graph)(), self._wanted)

    def _compile(self, graph: Graph) -> Callable[..., list[Any]]:
        packed = pack_weights(graph)
        return functools.partial(
            jax.jit(lambda *given: packed.run(given, self._backend)), *self._arrays
        )


def _pick(switches: jax.Array, on: jax.Array, off: jax.Array, *, index: int) -> jax.Array:
    return jnp.where(switches[index], on, off)


def difference(found: Sequence[Any], wanted: Sequence[Any]) -> float:
    """The largest error among the float results; without any, the share of elements that differ."""
    pairs = [(a, b) for a, b in zip(found, wanted, strict=True) if np.size(b)]
    floats = [(a, b) for a, b in pairs if jnp.issubdtype(jnp.result_type(b), jnp.floating)]
    if floats:
        return max(_relative_error(np.asarray(a, float), np.asarray(b, float)) for a, b in floats)
    return max((float(jnp.mean(a != b)) for a, b in pairs), default=0)


def _relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """The RMS difference over the spread, or over the size if there is no spread."""
    is_finite = np.isfinite(wanted)
    found, wanted = found[is_finite], wanted[is_finite]
    if np.array_equal(found, wanted):
        return 0
    error = np.sqrt(np.mean((found - wanted) ** 2)) / (wanted.std() or abs(wanted[0]) or 1)
    return float(error) if np.isfinite(error) else math.inf
