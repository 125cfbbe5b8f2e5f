"""Recognizes softmax and its logarithm, with the usual derivative, however they are spelled.

Each spelling subtracts the row's maximum. One that does not is left alone: it gives NaN for a row
of masked scores, where these give equal weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from acl_jax.core.choice import Choice
from acl_jax.graph.axes import Axes, compose
from acl_jax.graph.match.matcher import Match, Matcher
from acl_jax.graph.match.patterns import Apply, Capture, Number, Pattern, Rearranged, optional
from acl_jax.graph.nodes import Node, Value
from acl_jax.graph.reading import read

_CAST = "convert_element_type"


@dataclass(frozen=True)
class Softmax:
    """`softmax(x, axes, where=mask)` or its logarithm, which `nodes` compute and share with nobody.

    `x` is taken from before a widening cast, and `axes` are the result's. Where `mask` is False the
    result is 0, or minus infinity if `is_log`, even in a row that is wholly masked.
    """

    x: Value
    axes: tuple[int, ...]
    nodes: tuple[Node, ...]  # in running order; the last one makes the result
    is_log: bool = False
    mask: Value | None = None
    # For each axis of the result: the mask's, or None where that is broadcast; and that of `x`,
    # if `vmap` has put a transpose inside a function with a custom derivative.
    mask_axes: Axes = ()
    x_axes: Axes | None = None
    # Whether it subtracts `logsumexp(x)` in one step. A huge maximum then swallows the sum, so
    # a row of masked scores gets weights of one each.
    merges_logarithm: bool = False


def match_softmax(result: Value, matcher: Matcher) -> Softmax | None:
    """The softmax that `result` is, perhaps cast. `matcher` must not be `any_derivative`."""
    node = matcher.producer(result)
    if node is None or not _is_float(result) or not result.size or result.known:
        return None
    if node.kind == _CAST and matcher.only_user(node.operands[0]):
        found = match_softmax(node.operands[0], matcher)
        is_first_cast = found and found.nodes[-1].kind != _CAST
        return replace(found, nodes=(*found.nodes, node)) if found and is_first_cast else None
    if node.kind == "custom_jvp_call":
        found = _match_call(node)
        found = found if found and _has_usual_derivative(node, found) else None
    else:
        found = next(_match_spellings(result, matcher), None)
    return found and _before_widening(found, matcher)


def _is_float(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def _before_widening(found: Softmax, matcher: Matcher) -> Softmax:
    cast = matcher.producer(found.x)
    if cast is None or cast.kind != _CAST or not set(matcher.users[found.x]) <= set(found.nodes):
        return found
    narrow = cast.operands[0]
    if not _is_float(narrow) or narrow.dtype.itemsize >= found.x.dtype.itemsize:
        return found
    return replace(found, x=narrow, nodes=(cast, *found.nodes))


@dataclass(frozen=True)
class _Statistic:
    """A reduction, and the rearrangements on its way back to the rows, first to last."""

    reduction: Apply
    steps: tuple[Rearranged, ...]

    def reduced_axes(self, match: Match, rows: Axes | None = None) -> tuple[int, ...] | None:
        """None unless each row gets its own value back.

        `rows` says how the rows are arranged from what was reduced, if they are in another order.
        """
        node = match.node(self.reduction)
        shape, reduced = node.operands[0].shape, node.params["axes"]
        rows = tuple(range(len(shape))) if rows is None else rows
        axes: Axes = tuple(axis for axis in range(len(shape)) if axis not in reduced)
        for step in self.steps:
            axes = compose(match.axes(step), axes) if step in match else axes
        axes = axes or (None,) * len(rows)  # a scalar needs no broadcast
        kept = [axis for axis, size in enumerate(shape) if size != 1 and axis not in reduced]
        if len(axes) != len(rows) or any(axes[rows.index(axis)] != axis for axis in kept):
            return None
        return tuple(place for place, axis in enumerate(rows) if axis in reduced)


# Under `vmap`, the maximum may be taken of `_X` before a transpose.
_X, _BEFORE_X, _MASK = Capture(_is_float), Capture(), Capture()
_SPREAD_MASK = Rearranged(_MASK)


def _where(inner: Pattern, fill: float, is_masked: bool) -> Pattern:
    return Apply("select_n", _SPREAD_MASK, Number(fill), inner) if is_masked else inner


def _sum(terms: Pattern, is_masked: bool) -> tuple[Apply, Rearranged]:
    """`jnp.sum` adds halves in float32."""
    total = Apply("reduce_sum", _where(optional(_CAST, terms), 0, is_masked))
    return total, Rearranged(total)


def _largest(of: Pattern) -> tuple[Apply, Rearranged]:
    largest = Apply("reduce_max", of)
    return largest, Rearranged(Apply("max", largest, Number(-math.inf)) | largest)


@dataclass(frozen=True)
class _Spelling:
    pattern: Pattern
    statistics: tuple[_Statistic, ...]  # the first is a maximum
    is_log: bool = False
    merges_logarithm: bool = False


def _shifted_spellings(is_masked: bool) -> Iterator[_Spelling]:
    largest, kept = _largest(_where(_X, -math.inf, True) if is_masked else _BEFORE_X)
    shift = Rearranged(optional("stop_gradient", kept))
    shifted = _where(_X, -math.inf, is_masked) - shift
    powers = Apply("exp", shifted)
    total, summed = _sum(powers, is_masked)
    narrowed = Rearranged(optional(_CAST, summed))
    one = Number(1)
    inverse = Rearranged(
        one / narrowed | Apply("integer_pow", narrowed, where=lambda node: node.params["y"] == -1)
    )
    logarithm = Rearranged(Apply("log", narrowed))
    statistics = (
        _Statistic(largest, (kept, shift)),
        _Statistic(total, (summed, narrowed, inverse, logarithm)),
    )
    logs = _where(shifted - logarithm, -math.inf, is_masked)
    weights = _where(powers / narrowed | powers * inverse, 0, is_masked)
    yield _Spelling(weights | Apply("exp", logs), statistics)
    yield _Spelling(logs, statistics, is_log=True)


def _logsumexp_spellings() -> Iterator[_Spelling]:
    largest, kept = _largest(_X)
    finite = Apply("select_n", Apply("is_finite", kept), Number(0), kept)
    peak = optional("stop_gradient", finite | kept)
    shift = Rearranged(peak)
    total, summed = _sum(Apply("exp", _X - shift), is_masked=False)
    logarithm = Rearranged(Apply("log", optional("abs", optional(_CAST, summed))) + peak)
    statistics = (
        _Statistic(largest, (kept, shift)),
        _Statistic(largest, (kept, logarithm)),
        _Statistic(total, (summed, logarithm)),
    )
    yield _Spelling(Apply("exp", _X - logarithm), statistics, merges_logarithm=True)
    yield _Spelling(_X - logarithm, statistics, is_log=True, merges_logarithm=True)


_SPELLINGS = (*_shifted_spellings(False), *_shifted_spellings(True), *_logsumexp_spellings())
_LAST_KINDS = ("div", "mul", "exp", "sub", "select_n")


def _match_spellings(result: Value, matcher: Matcher) -> Iterator[Softmax]:
    last = matcher.producer(result)
    for spelling in _SPELLINGS if last and last.kind in _LAST_KINDS else ():
        if not (match := matcher.match(spelling.pattern, result)):
            continue
        x, floats = match.value(_X), [n.output for n in match.nodes if _is_float(n.output)]
        maximum, *statistics = spelling.statistics
        rows = _arrangement(x, match.value(_BEFORE_X) if _BEFORE_X in match else x, matcher)
        axes = maximum.reduced_axes(match, rows) if rows else None
        others = {statistic.reduced_axes(match) for statistic in statistics} - {axes}
        is_rounded = any(
            v.dtype != x.dtype and v.dtype.itemsize <= x.dtype.itemsize for v in floats
        )
        is_truncated = any(n.kind == _CAST and not _is_float(n.output) for n in match.nodes)
        if not axes or others or x.shape != result.shape or is_rounded or is_truncated:
            continue
        found = Softmax(
            x, axes, match.nodes, spelling.is_log, merges_logarithm=spelling.merges_logarithm
        )
        if _MASK not in match:
            yield found
        elif (mask := match.value(_MASK)).dtype == bool:
            mask_axes = match.axes(_SPREAD_MASK) or (None,) * x.ndim
            yield replace(found, mask=mask, mask_axes=mask_axes)


def _arrangement(x: Value, source: Value, matcher: Matcher) -> Axes | None:
    """The axes of `source` that `x` has, if they differ only in the order of their axes."""
    pattern = Rearranged(Capture(lambda value: value is source))
    match = matcher.match(pattern, x, shared=True)
    return match.axes(pattern) if match and x.size == source.size else None


def _match_call(call: Node) -> Softmax | None:
    """The softmax that a function with a custom derivative computes from its operands."""
    body = call.op.bodies[0]
    if len(call.outputs) != 1 or call.op.has_effects:
        return None
    matcher = Matcher(body)
    found = next(_match_spellings(body.outputs[0], matcher), None)
    outer = dict(zip(body.inputs, call.operands, strict=True))
    if not found or (found.mask and found.mask not in outer):
        return None
    if found.x not in outer:
        arranged = ((x, _arrangement(found.x, x, matcher)) for x in body.inputs)
        x, axes = next((each for each in arranged if each[1]), (None, None))
        if x is None:
            return None
        found = replace(found, x=x, x_axes=axes)
    if any(inner.shape != value.shape for inner, value in outer.items()):
        return None  # the layout pass has moved the call
    return replace(found, x=outer[found.x], mask=found.mask and outer[found.mask], nodes=(call,))


def _has_usual_derivative(call: Node, found: Softmax) -> bool:
    """Whether the call's rule gives `y * (t - sum(y * t))`, as that of `jax.nn.softmax` does."""
    others = [value for value in call.operands if value is not found.x]
    if found.is_log or any(_is_float(value) and not value.known for value in others):
        return False

    def push_forward(x: jax.Array, change: jax.Array, *rest: jax.Array) -> tuple[jax.Array, ...]:
        given = dict(zip(others, rest, strict=True))

        def run(x: jax.Array) -> jax.Array:
            return call.op.run([given.get(value, x) for value in call.operands], Choice("xla"))[0]

        return tuple(jax.jvp(run, [x], [change]))

    types = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in (found.x, found.x, *others)]
    recipes = [None, None, *(value.known for value in others)]
    graph = read(jax.make_jaxpr(push_forward)(*types), recipes)
    matcher, (result, change) = Matcher(graph), graph.outputs
    inner_call = matcher.producer(result)
    again = inner_call and inner_call.kind == call.kind and _match_call(inner_call)
    outer = dict(zip(graph.inputs, (found.x, None, *others), strict=True))
    if not again or outer.get(again.x) is not found.x:
        return False
    y, is_masked = Capture(lambda v: v is result), found.mask is not None
    arranged = Rearranged(Capture(lambda v: v is graph.inputs[1]))
    t = _where(arranged, 0, is_masked) | arranged
    total, summed = _sum(y * t, is_masked)
    narrowed = Rearranged(optional(_CAST, summed))
    slope = y * (t - narrowed)
    match = matcher.match(_where(slope, 0, is_masked) | slope, change)
    if not match or _Statistic(total, (summed, narrowed)).reduced_axes(match) != found.axes:
        return False
    if match.axes(arranged) != (found.x_axes or tuple(range(result.ndim))):
        return False
    mask = (match.value(_MASK), match.axes(_SPREAD_MASK)) if is_masked else (None, ())
    if mask != (again.mask, again.mask_axes):
        return False
    same = replace(again, x=found.x, mask=again.mask and outer.get(again.mask), nodes=found.nodes)
    return same == found
