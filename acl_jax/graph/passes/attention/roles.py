"""Decides which factors are the operator's batch, queries and heads, so that the least is copied.

Any factor of the scores' rows can be a batch axis or a head, and one that only q has can also
number the queries.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from acl_jax.graph.match.factors import (
    Labeled,
    Run,
    after_view,
    among,
    finest,
    is_view,
    size_of,
    skip_views,
    without,
)
from acl_jax.graph.passes.attention.forward import Found, Search
from acl_jax.graph.passes.attention.masks import Condition
from acl_jax.graph.passes.attention.slices import find_part

_MOST_BATCH_AXES = 3  # beyond this they are merged, since kernels take only a few


class Roles(NamedTuple):
    batch: tuple[Run, ...]
    queries: Run
    heads: Run
    key_heads: Run  # the first of `heads`
    conditions: list[Condition]  # without the causal one, if the operator takes care of that
    is_causal: bool

    def of_queries(self, features: Run) -> tuple[Run, ...]:
        return (*self.batch, self.queries, self.heads, features)

    def of_keys(self, keys: Run, features: Run) -> tuple[Run, ...]:
        return (*self.batch, keys, self.key_heads, features)

    def of_scores(self, keys: Run) -> tuple[Run, ...]:
        return (*self.batch, self.heads, self.queries, keys)


def choose_roles(found: Found, search: Search, q: Labeled, k: Labeled, v: Labeled) -> Roles:
    """`q`, `k` and `v` are the values that the operands will be made from."""
    ends = [_last_view(found.result, search), *(_as_stored(x, search) for x in (q, k, v))]
    result, *stored = (x.order for x in ends)
    rows = without(found.powers.order, finest(found.keys))
    rows = without(rows, stored[0]) + among(stored[0], rows)
    shared = finest(k.order, v.order)
    keys, features, value_features = map(finest, (found.keys, found.features, found.value_features))
    # In a model with channels first, the heads are known by sharing an axis with the features.
    beside_features = finest(*(run for run in ends[1].runs if among(run, features)))

    def count_copied(roles: Roles) -> tuple[int, int, int]:
        wanted = [roles.of_queries(features)]
        wanted += [roles.of_keys(keys, each) for each in (features, value_features)]
        copied = sum(map(_copied, stored, wanted))
        copied += _copied(result, roles.of_queries(value_features))
        addends = [bias for bias, _ in found.scores.biases]
        addends += [condition.formula for condition in roles.conditions]
        copied += sum(_copied(each.order, roles.of_scores(keys)) for each in addends)
        if found.causal and not roles.is_causal:
            copied += size_of(found.powers.order)
        strangers = set(roles.heads) ^ set(among(rows, beside_features))
        return copied, -size_of(roles.queries), len(strangers)

    return min(_candidates(found, rows, shared), key=count_copied)


def _copied(stored: Run, wanted: tuple[Run, ...]) -> int:
    """The elements that are written to arrange an array. An axis that it lacks costs nothing."""
    order = finest(*(run for run in wanted if among(run, stored)))
    return 0 if order == stored else size_of(order)


def _candidates(found: Found, rows: Run, shared: Run) -> Iterator[Roles]:
    conditions = found.scores.conditions
    own = [part for run in found.q.runs if (part := among(without(run, shared), rows))]
    longest = max(own, key=size_of, default=())
    options = [
        (finest(*chosen), conditions, False)
        for count in range(len(own) + 1)
        for chosen in itertools.combinations(own, count)
        if not own or longest in chosen
    ]
    if found.causal:
        others = [each for each in conditions if each is not found.causal[0]]
        options.append((finest(found.causal[1]), others, True))
    for queries, left, is_causal in options:
        rest = without(rows, queries)
        for split in range(bool(found.result.value.sharded), len(rest) + 1):
            heads = key_heads = rest[split:]
            while key_heads and key_heads[-1] not in shared:
                key_heads = key_heads[:-1]
            yield Roles(_batch_axes(rest[:split]), queries, heads, key_heads, left, is_causal)


def _batch_axes(factors: Run) -> tuple[Run, ...]:
    last = _MOST_BATCH_AXES - 1
    return (*((factor,) for factor in factors[:last]), *filter(None, [factors[last:]]))


def _as_stored(x: Labeled, search: Search) -> Labeled:
    """The factors of `x` in the order of the array that it is, at most, a scaled part of."""
    x = skip_views(x, search.producers, broadcasts=False)
    node = search.producers.get(x.value)
    if node and node.kind in ("mul", "div") and min(each.size for each in node.operands) == 1:
        return _as_stored(x.operand(max(node.operands, key=lambda each: each.size)), search)
    if not (part := find_part(x, search.producers)):
        return x
    first, *others = finest([part.cut])
    runs = (
        finest(*(part.taken if factor is first else [factor] for factor in without(run, others)))
        for run in part.whole.runs
    )
    return Labeled(x.value, tuple(runs))


def _last_view(x: Labeled, search: Search) -> Labeled:
    """The form in which the result is used."""
    while len(users := [node for node in search.users[x.value] if node]) == 1:
        is_plain = is_view(users[0]) and users[0].output.size == x.value.size
        if not is_plain or (later := after_view(x, users[0])) is None:
            break
        x = later
    return x
