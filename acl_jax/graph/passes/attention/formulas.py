"""Computes a bias or a mask without the broadcasts that the model put into it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from acl_jax.graph.builder import Builder
from acl_jax.graph.match.factors import (
    Labeled,
    Producers,
    Run,
    among,
    arrange,
    finest,
    skip_views,
)
from acl_jax.graph.nodes import Node, Value
from acl_jax.ir.primitives import ELEMENTWISE

_DEEPEST = 6  # steps from a broadcast; turning a padding mask into a bias takes about four


class Formula(NamedTuple):
    """A value. With a `node`, it is to be computed anew from `operands`, which are smaller."""

    result: Labeled
    node: Node | None = None
    operands: tuple[Formula, ...] = ()

    @classmethod
    def read(cls, x: Labeled, producers: Producers, depth: int = _DEEPEST) -> Formula:
        x = skip_views(x, producers)
        node = producers.get(x.value)
        if not depth or not x.order or not node or node.kind not in ELEMENTWISE:
            return cls(x)
        operands = (cls.read(x.operand(each), producers, depth - 1) for each in node.operands)
        smaller = cls(x, node, tuple(operands))
        return smaller if smaller.order != x.order and not x.value.sharded else cls(x)

    @property
    def order(self) -> Run:
        """The factors along which it varies."""
        if self.node is None:
            return self.result.order
        return among(self.result.order, finest(*(each.order for each in self.operands)))

    def sources(self) -> list[Labeled]:
        """The arrays that it is computed from."""
        return [x for each in self.operands for x in each.sources()] or [self.result]

    def emit(self, builder: Builder, runs: Sequence[Run]) -> Value:
        """The value with these runs for its axes, but one element where it lacks a whole run."""
        runs = [run if among(run, self.order) else () for run in runs]
        if self.node is None:
            return arrange(builder, self.result, runs)
        operands = [each.emit(builder, runs) for each in self.operands]
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        operands = [builder.broadcast(each, shape) for each in operands]
        return builder.add(self.node.op, operands, shape, self.result.value.dtype)
