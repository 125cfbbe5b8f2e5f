"""The per-channel arithmetic and the residual that follow a layer, as steps that it may absorb."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from acl_jax.graph.builder import Builder, number
from acl_jax.graph.constants import evaluate_constant
from acl_jax.graph.match.matcher import Match, Matcher
from acl_jax.graph.match.patterns import Apply, Capture, Rearranged
from acl_jax.graph.nodes import Node, Value

SCALINGS = ("mul", "div")
SUMS = ("add", "add_any", "sub")
_ARITHMETIC = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": lax.div}
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_ROOT = Rearranged(Apply(("sqrt", "rsqrt"), Capture()))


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
    for kind, (pattern, _) in _STEPS.items():
        if found := matcher.match_user(pattern, _IMAGE, x):
            return _as_step(kind, found)
    return None


def match_first_step(node: Node, matcher: Matcher) -> tuple[Value, Step] | None:
    """An image, which may have other users too, and the step that `node` takes with it."""
    for kind, (pattern, _) in _STEPS.items():
        if (found := matcher.match(pattern, node.output)) and found.nodes == (node,):
            step = _as_step(kind, found)
            return step and (found.value(_IMAGE), step)
    return None


def _as_step(kind: str, found: Match) -> Step | None:
    x, step = found.value(_IMAGE), Step(kind, found.value(_STEPS[kind][1]), found.nodes[-1])
    alike = [step.node.output, *[step.operand] * (kind == "residual")]
    fits = all((v.shape, v.dtype, v.sharded) == (x.shape, x.dtype, x.sharded) for v in alike)
    return step if fits else None


def is_root(value: Value, matcher: Matcher) -> bool:
    """Whether it is a square root, or the reciprocal of one."""
    return bool(matcher.match(_ROOT, value, shared=True))


def total_scale(steps: Sequence[Step]) -> np.ndarray:
    """The product of the known scales, for each channel. NaN where part of it leaves float32."""
    total = np.ones(1, np.float32)
    with np.errstate(all="ignore"):
        for kind, operand, _ in steps:
            if kind in SCALINGS:
                factor = evaluate_constant(operand).astype(np.float32).ravel()
                scaled = total * factor if kind == "mul" else total / factor
                underflows = (np.abs(scaled) < _SMALLEST_NORMAL) & (total != 0) & (factor != 0)
                total = np.where(underflows, np.float32(np.nan), scaled)
    return total


def scale_and_bias(builder: Builder, steps: Sequence[Step]) -> tuple[Value | None, Value | None]:
    """The vectors for which the steps are `x * scale + bias`."""
    scale = bias = None
    for kind, operand, _ in steps:
        vector = builder.convert(builder.reshape(operand, (operand.size,)), np.float32)
        apply = functools.partial(builder.arithmetic, _ARITHMETIC[kind])
        if kind in SCALINGS:
            scale = apply(scale or number(1, np.float32), vector)
            bias = bias and apply(bias, vector)
        elif bias is None and kind == "add":
            bias = vector
        else:
            bias = apply(bias or number(0, np.float32), vector)
    return scale, bias
