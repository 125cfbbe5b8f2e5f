"""Recognizes layer, RMS, group and instance norm, and their gradients, by what they compute.

`moments` gives each value that follows from an array its polynomial. A norm's result and its
gradients are the values whose polynomials are those of the operator.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from acl_jax.graph.match.factors import (
    Labeled,
    Run,
    among,
    finest,
    is_view,
    sharded_factors,
    size_of,
    without,
)
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.moments import (
    ROOT,
    ROUNDING,
    SLOPE,
    Moments,
    Spread,
    Term,
    X,
    is_independent,
    leaves_of,
)
from acl_jax.graph.match.polynomials import Polynomial
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.tensor.statistics import Statistics

_ROOTS = ("rsqrt", "sqrt", "pow")
_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
# The steps back from the slope of the variance's maximum with zero, to a comparison with it.
_SLOPE_KINDS = ("div", "select_n"), ("select_n",), ("eq", "gt")


class Scaled(NamedTuple):
    """An array times a number. Without the array, the number alone."""

    array: Labeled | None
    factor: float


class Gradient(NamedTuple):
    """`result` is `factor` times the gradient in x (slot 0) or gamma (1), plus `addend`."""

    result: Labeled
    slot: int
    factor: float
    addend: Scaled | None


@dataclasses.dataclass(eq=False)
class Norm:
    """`result` is the standardized `x` times `gamma` plus `beta`. `root` takes the square root."""

    x: Labeled
    result: Labeled
    gamma: Scaled
    beta: Scaled | None
    statistics: Statistics
    runs: tuple[Run, ...]  # of the operator's axes
    root: Node
    nodes: set[Node] = dataclasses.field(default_factory=set)  # all that it stands for
    cotangent: Labeled | None = None
    gradients: dict[Value, Gradient] = dataclasses.field(default_factory=dict)


def find_norms(graph: Graph) -> list[Norm]:
    """Those whose intermediate results nothing else needs."""
    if not any(node.kind in _ROOTS and not node.output.known for node in graph.nodes):
        return []
    matcher, found, taken = Matcher(graph), list[Norm](), set[Node | None]()
    sums = (node for node in graph.nodes if node.kind == "reduce_sum" and not node.output.known)
    for x in dict.fromkeys(_summed_array(node, matcher) for node in sums):
        if x.dtype in _DTYPES and x.size and (norm := _match(x, matcher)):
            found += [norm] * taken.isdisjoint(norm.nodes)
            taken |= norm.nodes
    return found


def _summed_array(total: Node, matcher: Matcher) -> Value:
    """The earliest array whose elements, or their squares, the node adds up."""
    x = total.operands[0]
    while (node := matcher.producer(x)) and (_is_same_array(node) or _is_square(node)):
        x = node.operands[0]
    return x


def _is_same_array(node: Node) -> bool:
    if node.kind == "convert_element_type":
        return node.operands[0].dtype in _DTYPES and node.output.dtype == jnp.float32
    return is_view(node) and node.operands[0].size == node.output.size


def _is_square(node: Node) -> bool:
    is_product = node.kind == "mul" and node.operands[0] is node.operands[1]
    return is_product or node.kind in ("square", "integer_pow", "pow")


def _match(x: Value, matcher: Matcher) -> Norm | None:
    """Prefers a norm that reads `x` in its own order, and then the one that does the most."""
    moments = Moments(x, matcher)
    norms = [n for node in reversed(moments.nodes) if (n := _as_norm(moments, node.output))]
    for norm in sorted(norms, key=lambda each: finest(*each.runs) != each.x.order):
        if _claim_nodes(norm, moments, matcher):
            return norm
        # Its gradient may be among the other users. The cotangent has to stay a leaf.
        again = Moments(x, matcher, barrier=norm.result.value)
        if both := _as_norm(again, norm.result.value):
            _find_gradients(both, again)
            if both.gradients and _claim_nodes(both, again, matcher):
                return both
    return None


def _copies(moments: Moments) -> set[Value]:
    """The values that hold the elements of x, in any order."""
    copies = {moments.x.value}
    for node in moments.nodes:
        if _is_same_array(node) and node.operands[0] in copies:
            copies.add(node.output)
    return copies


def _standardized(moments: Moments, spread: Spread) -> Polynomial:
    return (X - moments.mean(X, spread.over) if spread.centres else X) * ROOT


def _is_whole(array: Labeled, order: Run) -> bool:
    return len(array.order) == len(order) and set(array.order) == set(order)


def _split_addend(term: Term, moments: Moments) -> tuple[Polynomial, Scaled | None]:
    """The polynomial without the one leaf that is added to it, and that leaf."""
    for monomial, factor in term.polynomial.terms.items():
        if is_independent(monomial) and len(leaves := leaves_of(monomial)) == 1:
            rest = term.polynomial - Polynomial({monomial: factor})
            return rest, Scaled(moments.leaves[leaves[0]], factor)
    return term.polynomial, None


def _as_norm(moments: Moments, value: Value) -> Norm | None:
    term, spread, x = moments.terms.get(value), moments.spread, moments.x
    if not (term and spread and moments.root_node and _is_whole(term.array, x.order)):
        return None
    (rest, beta), wanted = _split_addend(term, moments), _standardized(moments, spread)
    leaves = leaves_of(next(iter(rest.terms), frozenset()))
    gamma = moments.leaves[leaves[0]] if leaves else None
    factor = rest.ratio_to(wanted * Polynomial.symbol(leaves[0]) if leaves else wanted, ROUNDING)
    vectors = [each for each in (gamma, beta and beta.array) if each]
    # The model may move x first. Its own copy then serves, if x as it is stored does not.
    copies = _copies(moments)
    moved = (t.array for t in moments.terms.values() if t.array.value in copies)
    layouts = [
        (each, found)
        for each in (x, next((v for v in moved if v.order == term.array.order), x))
        if factor and (found := _choose_axes(each, finest(spread.over), vectors))
    ]
    if not factor or not layouts:
        return None
    x, (runs, pixel_axes, groups) = min(
        layouts, key=lambda each: finest(*each[1][0]) != each[0].order
    )
    statistics = Statistics(spread.epsilon, spread.centres, pixel_axes, groups=groups)
    return Norm(x, term.array, Scaled(gamma, factor), beta, statistics, runs, moments.root_node)


def _choose_axes(
    x: Labeled, over: Run, vectors: Sequence[Labeled]
) -> tuple[tuple[Run, ...], int, int] | None:
    """The operator's axes, how many of them are pixels, and how many groups there are."""
    order, channels = x.order, {factor for vector in vectors for factor in vector.order}
    if not channels <= set(order) or any(vector.value.sharded for vector in vectors):
        return None
    summed = [factor in over for factor in order]
    between = without(order[summed.index(True) :], over)
    # Channels run to the end of x from the first factor that has to be one, if that needs no move.
    first = min(map(order.index, (*channels, *between)), default=summed.index(True))
    if summed[first:] == sorted(summed[first:]) and (between or not among(order[:first], over)):
        channels = set(order[first:])
    if len([run for run in x.runs if among(run, channels)]) > 1 and (
        finest(without(order, channels), among(order, channels)) != order
    ):
        return None
    groups, members = without(among(order, channels), over), among(among(order, channels), over)
    samples = [run for own in x.runs if (run := without(own, {*over, *channels}))]
    pixels = [run for own in x.runs if (run := without(among(own, over), channels))]
    # Batch norm, and a norm along a sharded axis, would need every device's pixels.
    is_batch_norm = not members and x.value.ndim > 1 and among(x.runs[0], over)
    is_each_own = groups and not samples and not pixels and x.value.shape[0] > 1
    if is_batch_norm or is_each_own or not sharded_factors(x) <= set(finest(*samples)):
        return None
    # A unit batch axis stays, so that the layers around it see no reshape.
    samples = [()] * (x.value.shape[0] == 1 and x.value.ndim > 1) + samples
    return (*samples, *pixels, groups + members), len(pixels), size_of(groups)


def _find_gradients(norm: Norm, moments: Moments) -> None:
    settled = {norm.result.value}
    for node in moments.nodes:
        if all(x in settled for x in node.operands if x in moments.terms):
            settled.add(node.output)
            continue
        term = moments.terms[node.output]
        rest, addend = _split_addend(term, moments)
        leaves = (moments.leaves[x] for x in leaves_of(next(iter(rest.terms), frozenset())))
        cotangent = norm.cotangent or next((x for x in leaves if _is_whole(x, norm.x.order)), None)
        for slot, order, wanted in _derivatives(norm, moments, cotangent) if cotangent else ():
            if _is_whole(term.array, order) and (factor := rest.ratio_to(wanted, 2 * ROUNDING)):
                norm.cotangent = cotangent
                norm.gradients[node.output] = Gradient(term.array, slot, factor, addend)
                settled.add(node.output)


def _derivatives(
    norm: Norm, moments: Moments, cotangent: Labeled
) -> Iterator[tuple[int, Run, Polynomial]]:
    """Each gradient's slot, its factors, and its polynomial."""
    spread, gamma, order = moments.spread, norm.gamma.array, norm.x.order
    assert spread is not None
    given, standardized = Polynomial.symbol(cotangent.value), _standardized(moments, spread)
    change = given * Polynomial.symbol(gamma.value) if gamma else given
    direct = change - moments.mean(change, spread.over) if spread.centres else change
    along = standardized * moments.mean(change * standardized, spread.over)
    yield 0, order, ROOT * (direct - along)
    yield 0, order, ROOT * (direct - SLOPE * along)
    channels = finest(norm.runs[-1])
    yield 1, channels, moments.sum(given * standardized, without(order, channels))


def _claim_nodes(norm: Norm, moments: Moments, matcher: Matcher) -> bool:
    """Notes the nodes that lead to its results, and says whether nothing else reads theirs."""
    results, nodes = {norm.result.value, *norm.gradients}, set[Node]()
    needed, copies = set(results), _copies(moments)
    for node in reversed(moments.nodes):
        if node.output in needed and node.output not in copies:
            nodes.add(node)
            needed.update(node.operands)

    def is_inside(user: Node | None, steps: int = len(_SLOPE_KINDS) - 1) -> bool:
        if user is None or user in nodes:
            return user is not None
        is_slope = steps >= 0 and user.kind in _SLOPE_KINDS[steps]
        return is_slope and all(is_inside(n, steps - 1) for n in matcher.users[user.output])

    norm.nodes = nodes
    inner = (node.output for node in nodes if node.output not in results)
    return all(is_inside(user) for value in inner for user in matcher.users[value])
