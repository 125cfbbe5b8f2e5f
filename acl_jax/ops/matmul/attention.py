"""Scaled dot-product attention, whose kernels never store the scores."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.backend import with_precision
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.joint import JointDerivative
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.operands import accumulator_dtype, parse_floats
from acl_jax.tensor.arguments import entry_point, flag, real
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.scores import Heads, Scoring
from acl_jax.tensor.view import unpack

_RANK = 3  # tokens, heads and features; or, for the scores, heads, queries and keys
_BIAS = 3  # among the operands


@entry_point
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    bias: Any = None,
    mask: Any = None,
    scale: float | None = None,
    is_causal: bool = False,
    precision: str | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`softmax(q . k * scale + bias) @ v` for each head, as `jax.nn.dot_product_attention`.

    `q` is `[..., queries, heads, features]`, and `k` and `v` are `[..., keys, key heads,
    features]`. With fewer key heads, each serves a run of query heads. `bias` and the boolean
    `mask` broadcast to `[..., heads, queries, keys]`, and True means "attend". With `is_causal`,
    query `i` attends to keys 0 to `i`. A query with no key left gets the mean of all the values.

    `scale` defaults to `1 / sqrt(features)`. Memory is linear in the tokens, in the gradient too.
    `precision` is as in `conv2d`.
    """
    q, k, v = (parse_floats(name, x).dense() for name, x in zip("qkv", (q, k, v), strict=True))
    if min(q.ndim, k.ndim, v.ndim) < _RANK:
        raise ValidationError(
            "q, k and v must be [..., tokens, heads, features]; "
            f"got shapes {q.shape}, {k.shape} and {v.shape}"
        )
    if bias is not None:
        bias = parse_floats("bias", bias).dense()
    if mask is not None and (mask := unpack("mask", mask).dense()).dtype != bool:
        raise ValidationError(f"mask must hold booleans, got {mask.dtype}; add floats as bias=")
    factor = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else real("scale", scale)
    scoring = Scoring(factor, flag("is_causal", is_causal))
    return attend(q, k, v, bias, mask, scoring=scoring, backend=with_precision(backend, precision))


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    *,
    scoring: Scoring,
    heads: Heads | None = None,
    backend: str | Choice | None,
) -> jax.Array:
    """The general form. With `heads`, q, k and v are read in place from arrays with more heads."""
    dtype, rank = jnp.result_type(q, k, v), max(q.ndim, k.ndim, v.ndim)
    operands = [x.astype(dtype) for x in (q, k, v)]
    operands += [None if bias is None else bias.astype(accumulator_dtype(dtype)), mask]  # type: ignore[list-item]
    ranked = [x if x is None else jnp.expand_dims(x, range(rank - x.ndim)) for x in operands]
    result: jax.Array = _attention.bind(
        *ranked,
        backend=backend,
        scoring=scoring,
        heads=heads or _all_heads(q, k, v),
        saves=False,
    )
    return result


def attend_and_save(operands: Sequence[Any], scoring: Scoring, backend: Choice) -> list[jax.Array]:
    """The result and its rows' statistics, from q, k, v, a bias and a mask of one rank."""
    options: dict[str, Any] = {"scoring": scoring, "heads": _all_heads(*operands[:3])}
    return list(_attention.bind(*operands, backend=backend, saves=True, **options))


def attention_gradients(
    operands: Sequence[Any], wanted: tuple[int, ...], scoring: Scoring, backend: Choice
) -> list[jax.Array]:
    """From what `attend_and_save` took and gave, and a cotangent. A bias gets one per score."""
    (q, k, v, bias), given = operands[:4], list(operands)
    if _BIAS in wanted:
        given[_BIAS] = _for_each_score(bias, q, k)
    return _derivative.gradients(given, wanted, backend, scoring=scoring, heads=_all_heads(q, k, v))


def _for_each_score(bias: jax.Array, q: Shaped, k: Shaped) -> jax.Array:
    return jnp.broadcast_to(bias, (*bias.shape[:-_RANK], q.shape[-2], q.shape[-3], k.shape[-3]))


def _all_heads(q: Shaped, k: Shaped, v: Shaped) -> Heads:
    return range(q.shape[-2]), range(k.shape[-2]), range(v.shape[-2])


def _take_heads(x: jax.Array, heads: range) -> jax.Array:
    return lax.slice_in_dim(x, heads.start, min(heads.stop, x.shape[-2]), heads.step, x.ndim - 2)


def _result_type(
    q: Shaped, k: Shaped, v: Shaped, *addends: Shaped | None, scoring: Scoring, heads: Heads
) -> Struct:
    query_heads, key_heads, value_heads = map(len, heads)
    if q.shape[-1] != k.shape[-1]:
        raise ValidationError(f"q has {q.shape[-1]} features in each head, but k has {k.shape[-1]}")
    if (k.shape[-3], key_heads) != (v.shape[-3], value_heads):
        raise ValidationError(
            f"k and v must have the same tokens and heads; got shapes {k.shape} and {v.shape}"
        )
    if query_heads % key_heads if key_heads else query_heads:
        raise ValidationError(f"q has {query_heads} heads, which is no multiple of k's {key_heads}")
    given = {name: x for name, x in zip(("bias", "mask"), addends, strict=True) if x is not None}
    scores = query_heads, q.shape[-3], k.shape[-3]
    for name, x in given.items():
        sizes = zip(x.shape[-_RANK:], scores, strict=True)
        if len(x.shape) > len(q.shape) or any(size not in (1, full) for size, full in sizes):
            raise ValidationError(
                f"{name} must broadcast to [..., heads, queries, keys], which is "
                f"{(*q.shape[:-_RANK], *scores)}; got shape {x.shape}"
            )
    batches = {name: x.shape[:-_RANK] for name, x in ({"q": q, "k": k, "v": v} | given).items()}
    try:
        batch = jnp.broadcast_shapes(*batches.values())
    except ValueError:
        raise ValidationError(f"the batch axes do not broadcast together: {batches}") from None
    return Struct((*batch, q.shape[-3], query_heads, v.shape[-1]), q.dtype)


def _shape(*operands: Any, saves: bool, **options: Any) -> Struct | tuple[Struct, Struct]:
    """With `saves`, also each query's largest score and its sum of exponentials, for the gradient.

    They are not merged into a logarithm, since a masked score would swallow the sum.
    """
    result = _result_type(*operands, **options)
    *batch, queries, heads, _ = result.shape
    statistics = Struct((*batch, heads, 2, queries), accumulator_dtype(result.dtype))
    return (result, statistics) if saves else result


def _weigh(
    q: jax.Array, k: jax.Array, bias: jax.Array | None, mask: jax.Array | None, scoring: Scoring
) -> tuple[jax.Array, jax.Array]:
    """The weights, `[..., heads, queries, keys]`, and the statistics of their rows."""
    scores = jnp.einsum("...tnh,...snh->...nts", q, k, precision="highest") * scoring.scale
    if bias is not None:
        scores += bias
    if scoring.is_causal:
        causal = jnp.expand_dims(
            jnp.tri(q.shape[-3], k.shape[-3], dtype=bool), range(scores.ndim - 2)
        )
        mask = causal if mask is None else mask & causal
    if mask is not None:
        masked_score = -jnp.inf if scoring.zeroes_masked else scoring.masked_score
        scores = jnp.where(mask, scores, masked_score)
    largest = lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    powers = jnp.exp(scores - jnp.where(largest == -jnp.inf, 0, largest))
    total = powers.sum(-1, keepdims=True)
    divisor = total
    if scoring.zeroes_masked and mask is not None:
        total = jnp.where((total == 0) & mask.any(-1, keepdims=True), jnp.nan, total)
        divisor = jnp.where(total == 0, 1, total)
    weights = powers / divisor
    return weights, jnp.stack([largest[..., 0], total[..., 0]], -2)


def _definition(
    *operands: Any, scoring: Scoring, heads: Heads, saves: bool = False
) -> jax.Array | tuple[jax.Array, jax.Array]:
    dtype, (bias, mask) = operands[0].dtype, operands[3:]
    q, k, v = (
        _take_heads(x, own).astype(accumulator_dtype(dtype))
        for x, own in zip(operands, heads, strict=False)
    )
    k, v = (jnp.repeat(x, len(heads[0]) // max(len(heads[1]), 1), -2) for x in (k, v))
    weights, statistics = _weigh(q, k, bias, mask, scoring)
    result = jnp.einsum("...nts,...snh->...tnh", weights, v, precision="highest").astype(dtype)
    if not saves:
        return result
    return result, jnp.broadcast_to(statistics, result.shape[:-_RANK] + statistics.shape[-_RANK:])


def _jvp(
    operands: Sequence[Any],
    tangents: Sequence[Any],
    backend: Choice,
    *,
    scoring: Scoring,
    heads: Heads,
    saves: bool,
) -> tuple[Any, Any]:
    """The adjoint's kernels take whole arrays of heads, and a bias with an entry for each score."""
    given, changes = list(operands), list(tangents)
    for arrays in given, changes:
        for slot, own in enumerate(heads):
            arrays[slot] = None if arrays[slot] is None else _take_heads(arrays[slot], own)
    q, k, v = given[:3]
    if changes[_BIAS] is not None:
        given[_BIAS], changes[_BIAS] = (_for_each_score(x[_BIAS], q, k) for x in (given, changes))
    options: dict[str, Any] = {"scoring": scoring, "heads": _all_heads(q, k, v)}
    saved = _attention.bind(*given, backend=backend, saves=True, **options)
    change = _derivative.tangent(given, saved, changes, backend, **options)
    return (saved, [change, None]) if saves else (saved[0], change)


def _batch(options: Mapping[str, Any]) -> Batch:
    return _BATCH.with_labels(_BATCH.operands, "**" if options["saves"] else "*")


_BATCH = Batch("*,*,*,*,*->*", _RANK, broadcasts=True)
_attention = Operator("attention", _shape, _definition, _batch, jvp=_jvp)
_derivative = JointDerivative("attention", _result_type, _definition, _BATCH, saved="**")  # type: ignore[arg-type]
