"""Adds the layers for an attention and its gradient, and the steps that arrange their operands."""

from __future__ import annotations

import functools
import math

import jax.numpy as jnp
from jax import lax

from acl_jax.graph.builder import Builder, number
from acl_jax.graph.layers import Attention, AttentionGradients
from acl_jax.graph.match.factors import (
    Labeled,
    Run,
    among,
    arrange,
    finest,
    sharded_factors,
    size_of,
    skip_views,
    without,
)
from acl_jax.graph.nodes import Node, Value
from acl_jax.graph.passes.attention.backward import BIAS, Backward
from acl_jax.graph.passes.attention.formulas import Formula
from acl_jax.graph.passes.attention.forward import Found, Search, Unsupported
from acl_jax.graph.passes.attention.masks import emit_mask
from acl_jax.graph.passes.attention.roles import choose_roles
from acl_jax.graph.passes.precision import stated_precision
from acl_jax.tensor.scores import Scoring


class Replacement:
    """What takes the place of one attention. Raises `Unsupported` if nothing can."""

    def __init__(self, found: Found, backward: Backward | None, search: Search) -> None:
        self.found, self.backward, self._producers = found, backward, search.producers
        # The model takes the gradient of each repeat of a key, which the operator would add up.
        self.q, self.k, self.v = (
            skip_views(x, search.producers, broadcasts=backward is None)
            for x in (found.q, found.k, found.v)
        )
        self._precision = stated_precision(found.outline.first, found.outline.second.node)
        self._require_sharded_batch()
        self.roles = roles = choose_roles(found, search, self.q, self.k, self.v)
        if self._sharded and not self._sharded <= {run[0] for run in roles.batch}:
            raise Unsupported("it is explicitly sharded along an axis other than the batch")
        self._runs = [
            roles.of_queries(found.features),
            self._keep_batch(self.k, roles.of_keys(found.keys, found.features)),
            self._keep_batch(self.v, roles.of_keys(found.keys, found.value_features)),
            roles.of_scores(found.keys),
        ]
        pairs = zip((self.q, self.k, self.v), self._runs, strict=False)
        if backward and any(without(finest(*runs), x.order) for x, runs in pairs):
            raise Unsupported("its gradient is of operands that are broadcast")
        self._saved: tuple[Value | None, ...] = ()
        self._gradients: dict[int, Labeled] = {}

    def _require_sharded_batch(self) -> None:
        found = self.found
        self._sharded = sharded_factors(found.result)
        formulas = [bias for bias, _ in (*found.scores.biases, *found.scores.multipliers)]
        formulas += [condition.formula for condition in found.scores.conditions]
        operands = [self.q, self.k, self.v, *(x for each in formulas for x in each.sources())]
        is_alike = all(sharded_factors(x) == self._sharded & set(x.order) for x in operands)
        if not is_alike or len(self._sharded) > 1 or not self._sharded <= set(self.q.order):
            raise Unsupported("it is explicitly sharded along an axis other than the batch")

    def _keep_batch(self, x: Labeled, runs: tuple[Run, ...]) -> tuple[Run, ...]:
        """The runs, less the batch axes that `x` lacks, along which the operator broadcasts."""
        count = len(self.roles.batch)
        return (*(run if among(run, x.order) else () for run in runs[:count]), *runs[count:])

    def emit_forward(self, builder: Builder) -> Labeled:
        found, roles, scores = self.found, self.roles, self.found.scores
        arrays = list(
            map(functools.partial(arrange, builder), (self.q, self.k, self.v), self._runs)
        )
        for formula, divides in scores.multipliers:
            factor = builder.convert(formula.emit(builder, self._runs[0]), jnp.float32)
            wide = builder.convert(arrays[0], jnp.float32)
            arrays[0] = builder.arithmetic(lax.div if divides else lax.mul, wide, factor)
        dtype = jnp.result_type(*(x.dtype for x in (*arrays, found.result.value)))
        biases = [self._emit_bias(builder, *bias) for bias in scores.biases]
        operands = (
            *(builder.convert(x, dtype) for x in arrays),
            functools.reduce(functools.partial(builder.arithmetic, lax.add), biases)
            if biases
            else None,
            emit_mask(builder, roles.conditions, self._runs[BIAS]),
        )
        self._scoring = Scoring(scores.scale, roles.is_causal, scores.fill, scores.zeroes_masked)
        result = self._new_value(roles.of_queries(found.value_features), dtype)
        outputs = [result.value]
        if self.backward:
            *batch, queries, heads, _ = result.value.shape
            shape, wide_dtype = (*batch, heads, 2, queries), jnp.dtype(jnp.float32)
            outputs.append(Value(shape, wide_dtype, result.value.sharded))
        layer = Attention(self._scoring, saves=bool(self.backward), precision=self._precision)
        builder.keep(Node(layer, operands, tuple(outputs), builder.origin))
        self._saved, self._origin = (*operands, *outputs), builder.origin
        return result

    def _emit_bias(self, builder: Builder, bias: Formula, scale: float) -> Value:
        return _scale(
            builder, builder.convert(bias.emit(builder, self._runs[BIAS]), jnp.float32), scale
        )

    def _new_value(self, runs: tuple[Run, ...], dtype: jnp.dtype) -> Labeled:
        sharded = tuple(axis for axis, run in enumerate(runs) if self._sharded & set(finest(run)))
        return Labeled(Value(tuple(map(size_of, runs)), dtype, sharded), runs)

    def emit_gradient(self, builder: Builder, node: Node) -> Labeled:
        """The gradient that `node` computes. All of them come from one layer."""
        assert self.backward is not None
        if not self._gradients:
            self._emit_backward(builder, self.backward)
        _, slot, scale = self.backward.gradients[node]
        gradient = self._gradients[slot]
        return gradient._replace(value=_scale(builder, gradient.value, scale))

    def _emit_backward(self, builder: Builder, backward: Backward) -> None:
        wanted = tuple(sorted({gradient.slot for gradient in backward.gradients.values()}))
        dtypes = {slot: x.dtype for slot, x in enumerate(self._saved) if x}
        self._gradients = {slot: self._new_value(self._runs[slot], dtypes[slot]) for slot in wanted}
        stored = skip_views(backward.cotangent, self._producers)
        cotangent = arrange(builder, stored, self.roles.of_queries(self.found.value_features))
        operands = *self._saved, builder.convert(cotangent, dtypes[0])
        outputs = tuple(gradient.value for gradient in self._gradients.values())
        # With one origin, the two layers are kept or declined together.
        builder.keep(
            Node(
                AttentionGradients(self._scoring, wanted, self._precision),
                operands,
                outputs,
                self._origin,
            )
        )


def _scale(builder: Builder, x: Value, scale: float) -> Value:
    return x if math.isclose(scale, 1) else builder.arithmetic(lax.mul, x, number(scale, x.dtype))
