"""A few numbers that tell a layer's weights and bias from others, at any batch size.

A constant with a row for each sample, such as a time step's embedding, is folded into the layer
when there is one sample, and stays after it otherwise. So a signature also follows the arithmetic
that was not fused, with the first pixel of each constant, which gives the same either way.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from acl_jax.graph.constants import evaluate_constant
from acl_jax.graph.int8.calibration import round_as_stored
from acl_jax.graph.layers import Convolution
from acl_jax.graph.nodes import Node, Value

_SIGNED_WEIGHTS = 4096
_TOLERANCE = 1e-3  # folding a batch norm does not round alike on every machine
_SUMS = ("add", "add_any", "sub")
Step = tuple[np.ndarray | float, np.ndarray | float]  # a factor, then an addend
Users = Mapping[Value, Sequence[Node | None]]


class Sketch(NamedTuple):
    """Two numbers for the weights, and two for the bias, which are zero unless it is known."""

    weights: tuple[float, ...]
    bias: tuple[float, ...]

    def has_weights_of(self, recorded: Sketch) -> bool:
        return _is_close(self.weights, recorded.weights)

    def is_like(self, recorded: Sketch) -> bool:
        return self.has_weights_of(recorded) and _is_close(self.bias, recorded.bias)


class Signature(NamedTuple):
    fused: Sketch
    continued: Sketch | None  # with the arithmetic after the layer folded in, if there is any

    @property
    def whole(self) -> Sketch:
        return self.continued or self.fused

    @classmethod
    def of(cls, node: Node, users: Users) -> Signature:
        w, given = evaluate_constant(node.operands[1]), node.inputs[2]
        bias = evaluate_constant(given) if given and given.known else np.zeros(w.shape[-1])
        fused, residual = Sketch(_sketch(w), _sketch(bias)), node.inputs[3]
        steps: list[Step] = [(1.0, _first_pixel(residual))] if residual and residual.known else []
        if node.op_as(Convolution).activation is None:
            steps += _unfused_steps(node.output, users)
        with np.errstate(all="ignore"):
            for factor, addend in steps:
                w, bias = w * factor, bias * factor + addend
            continued = Sketch(_sketch(w), _sketch(bias))
        return cls(fused, continued if steps and np.isfinite(continued).all() else None)

    def numbers(self) -> tuple[float, ...]:
        """Four numbers for each sketch, as a calibration holds them."""
        return tuple(number for sketch in self if sketch for pair in sketch for number in pair)

    @classmethod
    def parse(cls, numbers: tuple[float, ...]) -> Signature:
        continued = Sketch(numbers[4:6], numbers[6:8]) if numbers[4:] else None
        return cls(Sketch(numbers[:2], numbers[2:4]), continued)


def _unfused_steps(x: Value, users: Users) -> Iterator[Step]:
    """The arithmetic after `x`, as long as each step is the only user of the one before."""
    while len(users[x]) == 1 and (node := users[x][0]) and len(node.outputs) == 1:
        if node.output.size != x.size or node.output.shape[-1:] != x.shape[-1:]:
            return
        if node.kind in (*_SUMS, "mul", "div"):
            is_first = node.operands[0] is x
            other = node.operands[is_first]
            if node.kind in _SUMS:
                addend = _first_pixel(other) if other.known else 0.0
                sign = -1.0 if node.kind == "sub" else 1.0
                yield (1.0, sign * addend) if is_first else (sign, addend)
            elif other.known and (is_first or node.kind == "mul"):
                with np.errstate(all="ignore"):
                    factor = _first_pixel(other) ** (1 if node.kind == "mul" else -1)
                yield factor, 0.0
            else:
                return
        elif node.kind not in ("convert_element_type", "reshape", "squeeze"):
            return
        x = node.output


def _first_pixel(value: Value) -> np.ndarray:
    return np.asarray(evaluate_constant(value)[(0,) * (value.ndim - 1)], np.float64)


def _sketch(array: np.ndarray) -> tuple[float, ...]:
    """The length of a sample of the values, and its projection on a fixed direction."""
    places = np.linspace(0, array.size - 1, min(array.size, _SIGNED_WEIGHTS)).astype(np.int64)
    sample = array[np.unravel_index(places, array.shape)].astype(np.float64)
    return round_as_stored([np.linalg.norm(sample), sample @ np.cos(np.arange(sample.size))])


def _is_close(found: Sequence[float], recorded: Sequence[float]) -> bool:
    distances = (abs(a - b) for a, b in zip(found, recorded, strict=False))
    return all(distance <= _TOLERANCE * recorded[0] for distance in distances)
