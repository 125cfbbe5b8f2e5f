"""Recognizes attention: a product, steps on its scores, a softmax, and a product with that.

The search runs back from the second product. It first finds a trail of elementwise steps, so that
what is nearly attention can be named too, and then accounts for each of them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.graph.axes import Axes
from acl_jax.graph.constants import evaluate_constant, known_scalar
from acl_jax.graph.match.factors import (
    Labeled,
    ProductAxes,
    Run,
    among,
    before_view,
    finest,
    is_view,
    label_operands,
    label_partner,
    label_result,
    new_run,
    without,
)
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.patterns import Apply, Capture, Number, Rearranged, optional
from acl_jax.graph.match.softmax import Softmax, match_softmax
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.attention.formulas import Formula
from acl_jax.graph.passes.attention.masks import (
    Condition,
    always_holds,
    find_causal_queries,
    read_conditions,
)
from acl_jax.graph.passes.convolutions import is_dense_layer
from acl_jax.graph.passes.limits import has_own_algorithm, why_unsupported
from acl_jax.ir.primitives import ELEMENTWISE

_LONGEST_TRAIL = 20  # steps between a product and the softmax
_WIDEST_SCALE = 2.0**32  # moving a scale beyond this or its reciprocal might overflow
_LARGEST_MERGED_BIAS = 1e3  # beside which `logsumexp` still holds the sum to four digits
_PLAIN_ALGORITHMS = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: jnp.bfloat16,
    lax.DotAlgorithmPreset.F16_F16_F32: jnp.float16,
    lax.DotAlgorithmPreset.F32_F32_F32: jnp.float32,
}
_Goal = TypeVar("_Goal")


class Unsupported(Exception):
    """The attention stays in XLA, for this reason."""


class Step(NamedTuple):
    node: Node
    slot: int  # the operand that the scores or the weights come in by


class Outline(NamedTuple):
    """Equations in the form of attention. The steps are in running order."""

    first: Node
    on_scores: list[Step]
    softmax: Softmax
    on_weights: list[Step]
    second: Step

    @property
    def nodes(self) -> list[Node]:
        before, after = ([step.node for step in s] for s in (self.on_scores, self.on_weights))
        return [self.first, *before, *self.softmax.nodes, *after, self.second.node]


class Search(Matcher):
    """Finds outlines. Who else reads a softmax is judged later: it may be its own gradient."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.producers, self._from_powers = graph.producers(), set[Value]()
        for node in graph.nodes:
            follows = _is_step(node) and not self._from_powers.isdisjoint(node.operands)
            if follows or node.kind in ("exp", "custom_jvp_call"):
                self._from_powers.update(node.outputs)

    def is_private(self, nodes: Collection[Node], result: Value) -> bool:
        return True

    def find_outline(self, second: Node) -> Outline | None:
        if second.kind != "dot_general" or second.output.known:
            return None
        for side, weights in enumerate(second.operands):
            after = self._trail(weights, self._as_softmax, self._from_powers)
            if after and (before := self._trail(after[0].x, self._as_product, self.producers)):
                return Outline(*before, *after, Step(second, side))
        return None

    def _as_softmax(self, node: Node) -> Softmax | None:
        found = node.kind != "convert_element_type" and match_softmax(node.output, self)
        return found if found and not found.is_log else None

    def _as_product(self, node: Node) -> Node | None:
        return node if node.kind == "dot_general" else None

    def _trail(
        self, end: Value, as_goal: Callable[[Node], _Goal | None], within: Collection[Value]
    ) -> tuple[_Goal, list[Step]] | None:
        """The nearest goal behind `end`, and the steps from it. Larger operands are tried first."""
        seen = set[Value]()

        def visit(value: Value, depth: int) -> tuple[_Goal, list[Step]] | None:
            if value in seen or value.known or value not in within or depth > _LONGEST_TRAIL:
                return None
            seen.add(value)
            node = self.producers[value]
            if goal := as_goal(node):
                return goal, []
            floats = [(i, x) for i, x in enumerate(node.operands) if x.dtype != bool]
            for slot, x in sorted(floats, key=lambda each: -each[1].size) if _is_step(node) else ():
                if found := visit(x, depth + 1):
                    return found[0], [*found[1], Step(node, slot)]
            return None

        return visit(end, 0)


def _is_step(node: Node) -> bool:
    return node.kind in ELEMENTWISE or is_view(node)


@dataclasses.dataclass
class Scores:
    """`where(conditions, q . k * scale * multipliers + biases, fill)`, as the steps build it up."""

    scale: float = 1.0
    multipliers: list[tuple[Formula, bool]] = dataclasses.field(default_factory=list)  # or divisors
    biases: list[tuple[Formula, float]] = dataclasses.field(default_factory=list)  # with scales
    conditions: list[Condition] = dataclasses.field(default_factory=list)
    fill: float = -math.inf
    zeroes_masked: bool = False

    def multiply(self, number: float) -> None:
        self.scale *= number
        self.biases = [(bias, scale * number) for bias, scale in self.biases]
        self.fill = self.fill * number if self.conditions else self.fill

    def add(self, bias: Formula, sign: float) -> None:
        if self.conditions and self.fill != -math.inf:
            raise Unsupported("a bias is added after a mask that is not minus infinity")
        self.biases.append((bias, sign))

    def mask(self, conditions: Sequence[Condition], fill: float) -> None:
        if conditions and self.conditions and fill != self.fill:
            raise Unsupported("its masks put different numbers in place of a score")
        self.fill = fill if conditions else self.fill
        self.conditions += _others(conditions, self.conditions)

    def zero_masked(self, conditions: Sequence[Condition]) -> None:
        """Notes that the weights are zero wherever one of these fails."""
        if not conditions:
            return
        is_same = not _others(conditions, self.conditions) + _others(self.conditions, conditions)
        if not is_same or self.fill != -math.inf:
            raise Unsupported("its weights are masked after the softmax, as by dropout")
        self.zeroes_masked = True


def _others(conditions: Sequence[Condition], known: Sequence[Condition]) -> list[Condition]:
    return [each for each in conditions if not any(map(each.is_same, known))]


@dataclasses.dataclass(frozen=True)
class Found:
    """Attention, with q, k and v as the two products read them."""

    outline: Outline
    nodes: frozenset[Node]  # all that it replaces
    q: Labeled
    k: Labeled
    v: Labeled
    powers: Labeled  # the result of the softmax
    result: Labeled
    keys: Run
    features: Run
    value_features: Run
    scores: Scores
    causal: tuple[Condition, Run] | None  # one of the conditions, and the run of the queries


def account_for(outline: Outline, search: Search) -> Found:
    """What the outline computes. Raises `Unsupported` unless that is the attention operator."""
    _require_plain_floats(outline)
    if any(map(is_dense_layer, (outline.first, outline.second.node))):
        raise Unsupported("one of its products is a dense layer")
    (second, side), softmax = outline.second, outline.softmax
    weights, axes = Labeled.anew(second.operands[side]), ProductAxes.of(second, 1 - side)
    v = label_partner(
        second, side, weights, [new_run(second.operands[1 - side].shape[a]) for a in axes.free]
    )
    powers, on_weights = _label_steps(outline.on_weights, weights)
    product, on_scores = _label_steps(outline.on_scores, _label(softmax.x, softmax.x_axes, powers))
    operands, keys = label_operands(outline.first, product), v.along(axes.summed)
    free = [x.along(ProductAxes.of(outline.first, i).free) for i, x in enumerate(operands)]
    key_side = next((i for i in (1, 0) if not without(keys, free[i])), None)
    if key_side is None or set(powers.along(softmax.axes)) != set(keys):
        raise Unsupported("its softmax is not over the keys")
    q, k = operands[1 - key_side], operands[key_side]
    keys = among(k.order, keys)

    reader = _StepReader(search, keys)
    for step, result in on_scores:
        reader.read_step_on_scores(step, result, step is on_scores[-1][0] and not softmax.mask)
    reader.read_softmax(softmax, powers, on_weights)
    scores, nodes = reader.scores, frozenset((*outline.nodes, *reader.absorbed))
    if any(search.producers.get(x) in nodes for x in (q.value, k.value, v.value, *reader.read)):
        raise Unsupported("its scores or weights are used twice")
    if not is_moderate(scores.scale) or not scores.fill < math.inf:
        raise Unsupported("its scale or its masked score is out of range")
    causal = next(
        (
            (condition, queries)
            for condition in scores.conditions
            if (queries := find_causal_queries(condition, keys, search.producers))
            and not among(queries, finest(k.order, v.order))
        ),
        None,
    )
    if softmax.merges_logarithm and _may_swallow_sum(scores, causal is not None):
        raise Unsupported("its logsumexp does not normalize a row that is wholly masked")
    features = q.along(ProductAxes.of(outline.first, 1 - key_side).summed)
    result = label_result(second, side, weights, v)
    runs = keys, among(q.order, features), v.along(axes.free)
    return Found(outline, nodes, q, k, v, powers, result, *runs, scores, causal)


def _label(x: Value, axes: Axes | None, result: Labeled) -> Labeled:
    """An operand of the softmax, which has these `axes` for those of the result, or the same."""
    found = dict(zip(range(x.ndim) if axes is None else axes, result.runs, strict=True))
    return Labeled(x, tuple(found.get(axis, ()) for axis in range(x.ndim)))


def is_moderate(scale: float) -> bool:
    return 1 / _WIDEST_SCALE < abs(scale) < _WIDEST_SCALE


def _require_plain_floats(outline: Outline) -> None:
    products = outline.first, outline.second.node
    steps = [step.node.output for step in (*outline.on_scores, *outline.on_weights)]
    for value in (*steps, *(x for node in products for x in (*node.operands, node.output))):
        if reason := why_unsupported(value):
            raise Unsupported(reason)
    if not all(map(has_plain_algorithm, products)):
        raise Unsupported("it asks for a particular algorithm")


def has_plain_algorithm(product: Node) -> bool:
    """Whether it multiplies its operands as they are."""
    if not has_own_algorithm(product):
        return True
    dtype = _PLAIN_ALGORITHMS.get(product.params["precision"])
    return dtype is not None and any(x.dtype == dtype for x in product.operands)


def _label_steps(steps: Sequence[Step], end: Labeled) -> tuple[Labeled, list[tuple[Step, Labeled]]]:
    """What goes into the steps, and each of those that compute, with its result."""
    labeled = []
    for step in reversed(steps):
        if not is_view(step.node):
            labeled.append((step, end))
            end = end.operand(step.node.operands[step.slot])
        elif (earlier := before_view(end, step.node)) is not None:
            end = earlier
        else:
            raise Unsupported("a reshape mixes its axes")
    return end, labeled[::-1]


def _may_swallow_sum(scores: Scores, is_causal: bool) -> bool:
    """Whether the largest score of a row may be a huge number that stands for a mask."""
    may_mask_row = len(scores.conditions) > is_causal and not scores.zeroes_masked
    return (may_mask_row and scores.fill != -math.inf) or any(
        not bias.result.value.known
        or not np.all(
            np.abs(evaluate_constant(bias.result.value)) * abs(scale) < _LARGEST_MERGED_BIAS
        )
        for bias, scale in scores.biases
    )


_ROW = Capture()
_LARGEST = Apply("reduce_max", _ROW)
_KEPT = Rearranged(Apply("max", _LARGEST, Number(-math.inf)) | _LARGEST)
_SHIFT = Rearranged(optional("stop_gradient", _KEPT))


class _StepReader:
    """Adds one step after another to `scores`."""

    def __init__(self, search: Search, keys: Run) -> None:
        self.search, self.keys, self.scores = search, keys, Scores()
        self.read, self.absorbed = list[Value](), list[Node]()

    def read_step_on_scores(self, step: Step, result: Labeled, is_last: bool) -> None:
        (node, slot), scores = step, self.scores
        others = [result.operand(x) for i, x in enumerate(node.operands) if i != slot]
        number = known_scalar(others[-1].value) if others else None
        self.read += [other.value for other in others]
        if node.kind == "neg":
            scores.multiply(-1)
        elif node.kind == "mul" or (node.kind == "div" and slot == 0):
            self._read_scale(others[0], number, node.kind == "div")
        elif is_last and node.kind == "sub" and self._is_shift(node, result):
            self.read.pop()
        elif node.kind in ("add", "sub"):
            if node.kind == "sub" and slot == 1:
                scores.multiply(-1)
            if number != 0:
                sign = -1 if node.kind == "sub" and slot == 0 else 1
                scores.add(Formula.read(others[0], self.search.producers), sign)
        elif _is_choice(node) and number is not None:
            scores.mask(self._conditions(others[0], slot == 1), number)
        elif node.kind != "convert_element_type":
            raise Unsupported(f"its scores go through {node.kind}")
        with np.errstate(over="ignore"):
            scores.fill = float(np.asarray(scores.fill).astype(node.output.dtype))

    def _read_scale(self, scale: Labeled, number: float | None, divides: bool) -> None:
        if number:
            self.scores.multiply(1 / number if divides else number)
            return
        formula = Formula.read(scale, self.search.producers)
        if self.scores.biases or self.scores.conditions or among(self.keys, formula.order):
            raise Unsupported("its scores have a scale that cannot move to the queries")
        self.scores.multipliers.append((formula, divides))

    def _is_shift(self, node: Node, result: Labeled) -> bool:
        """Whether it subtracts each row's maximum, which the softmax would do anyway."""
        match = self.search.match(_ROW - _SHIFT, node.output)
        if not match or match.value(_ROW) is not node.operands[0] or not match.axes(_SHIFT):
            return False
        reduced = match.node(_LARGEST).params["axes"]
        runs = [run for axis, run in enumerate(result.runs) if axis not in reduced]
        for step in _KEPT, _SHIFT:
            runs = [() if axis is None else runs[axis] for axis in match.axes(step)]
        rows = [() if axis in reduced else run for axis, run in enumerate(result.runs)]
        if runs != rows or set(result.along(reduced)) != set(finest(self.keys)):
            return False
        self.absorbed += match.nodes
        return True

    def read_softmax(
        self, softmax: Softmax, result: Labeled, after: Sequence[tuple[Step, Labeled]]
    ) -> None:
        zeroed: list[Condition] = []
        if softmax.mask:
            zeroed = self._conditions(_label(softmax.mask, softmax.mask_axes, result), False)
            if not _others(self.scores.conditions, zeroed):  # whatever they put there is not read
                self.scores.conditions = []
            self.scores.mask(zeroed, -math.inf)
        for (node, slot), weights in after:
            if _is_choice(node) and known_scalar(node.operands[3 - slot]) == 0:
                zeroed += self._conditions(weights.operand(node.operands[0]), slot == 1)
            elif node.kind != "convert_element_type":
                raise Unsupported(f"its weights go through {node.kind}, as in dropout")
        self.scores.zero_masked(zeroed)

    def _conditions(self, mask: Labeled, is_negated: bool) -> list[Condition]:
        conditions = read_conditions(mask, self.search.producers, is_negated)
        return [condition for condition in conditions if not always_holds(condition)]


def _is_choice(node: Node) -> bool:
    return node.kind == "select_n" and node.operands[0].dtype == bool
