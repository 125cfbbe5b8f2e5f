"""The per-channel arithmetic and the residual that follow a layer, as steps that it may absorb."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from acl_jax.graph.builder import Builder, number
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.patterns import Capture
from acl_jax.graph.nodes import Node, Value

SCALINGS = ("mul", "div")
SUMS = ("add", "add_any", "sub")
_ARITHMETIC = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": lax.div}


class Step(NamedTuple):
    """What `node` does to an image with `operand`. `kind` is a key of `_STEPS`."""

    kind: str
    operand: Value
    node: Node


def is_per_channel(operand: Value) -> bool:
    """Whether an operand that broadcasts against a channels-last image varies only by channel."""
    return math.prod(operand.shape[:-1]) == 1 and not operand.sharded


_IMAGE, _VECTOR, _OTHER = Capture(), Capture(is_per_channel), Capture()
_STEPS = {
    "add": (_IMAGE + _VECTOR, _VECTOR),
    "sub": (_IMAGE - _VECTOR, _VECTOR),
    "subtract_from": (_VECTOR - _IMAGE, _VECTOR),
    "mul": (_IMAGE * _VECTOR, _VECTOR),
    "div": (_IMAGE / _VECTOR, _VECTOR),
    "residual": (_IMAGE + _OTHER, _OTHER),
}


def match_step(x: Value, matcher: Matcher) -> Step | None:
    """The step that the only user of `x` takes, if it keeps the type of `x`."""
    for kind, (pattern, operand) in _STEPS.items():
        if found := matcher.match_user(pattern, _IMAGE, x):
            step = Step(kind, found.value(operand), found.nodes[-1])
            alike = [step.node.output, *[step.operand] * (kind == "residual")]
            fits = all(
                (v.shape, v.dtype, v.sharded) == (x.shape, x.dtype, x.sharded) for v in alike
            )
            return step if fits else None
    return None


def scale_and_bias(builder: Builder, steps: Sequence[Step]) -> tuple[Value | None, Value | None]:
    """The vectors for which the steps are `x * scale + bias`."""
    scale = bias = None
    for kind, operand, _ in steps:
        vector = builder.convert(builder.reshape(operand, (operand.size,)), np.float32)
        apply = functools.partial(builder.arithmetic, _ARITHMETIC[kind])
        if kind in SCALINGS:
            scale = apply(scale or number(1, np.float32), vector)
            bias = bias and apply(bias, vector)
        else:
            bias = apply(bias or number(0, np.float32), vector)
    return scale, bias
