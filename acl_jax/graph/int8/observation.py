"""Runs a float model with probes: for the statistics of its layers, and for their int8 errors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.choice import Choice
from acl_jax.graph.builder import Builder
from acl_jax.graph.int8.calibration import Choices, LayerRecord
from acl_jax.graph.int8.model import Model, has_fixed_bias
from acl_jax.graph.int8.rewrite import Int8Builder
from acl_jax.graph.int8.statistics import Summary, summarize
from acl_jax.graph.layers import Convolution
from acl_jax.graph.nodes import Equation, Graph, Node, Value
from acl_jax.graph.passes.packing import pack_weights
from acl_jax.ops.conv.convolution import weight_gradient


class Observation(NamedTuple):
    """The statistics of one layer, over the batches seen so far."""

    tensors: dict[str, Summary]  # by the name of the field in `LayerRecord`
    tap_sums: jax.Array | np.ndarray  # what each tap met, summed over the result's pixels
    pixels: float | np.float32

    def merge(self, other: Observation) -> Observation:
        both = self.tensors.keys() & other.tensors.keys()
        return Observation(
            {key: self.tensors[key].merge(other.tensors[key]) for key in both},
            np.add(self.tap_sums, other.tap_sums, dtype=np.float64),
            float(self.pixels) + float(other.pixels),
        )


Observer = Callable[[Sequence[Any]], dict[str, Observation]]


def make_observer(model: Model, backend: Choice) -> Observer:
    """Makes a jitted function that runs the model and returns only each layer's statistics."""
    builder, watched = Builder(), dict[tuple[str, str], Value]()
    for node in builder.visit(model.graph):
        builder.keep(node)
        if node.name not in model.layers:
            continue
        watched[node.name, "input"] = node.operands[0]
        if has_fixed_bias(node):
            watched[node.name, "output"] = node.output
            function = node.op_as(Convolution).activation
            if function and function.bounds is None:
                watched[node.name, "before_activation"] = _before_activation(builder, node)
    values = list(dict.fromkeys(watched.values()))
    graph = pack_weights(builder.finish(model.graph.inputs, values))

    @jax.jit
    def observe(arrays: Sequence[Any]) -> dict[str, Observation]:
        tensors = dict(zip(values, map(_replicate, graph.run(arrays, backend)), strict=True))
        summaries = {value: summarize(tensor) for value, tensor in tensors.items()}
        return {
            name: Observation(
                {key: summaries[value] for (own, key), value in watched.items() if own == name},
                _tap_sums(node, tensors[node.operands[0]], backend),
                np.float32(math.prod(node.output.shape[:-1])),
            )
            for name, node in model.layers.items()
        }

    return lambda arrays: jax.device_get(observe(arrays))


def _replicate(x: Any) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else jnp.asarray(x)


def _before_activation(builder: Builder, node: Node) -> Value:
    op = dataclasses.replace(node.op_as(Convolution), activation=None, written_activation=None)
    return builder.add(op, node.inputs[:4], node.output.shape)


def _tap_sums(node: Node, x: jax.Array, backend: Choice) -> jax.Array:
    """The gradient of the result's sum in the weights, which also accounts for padding."""
    layer, total = node.op_as(Convolution), x.reshape(-1, *x.shape[-3:]).sum(0, keepdims=True)
    ones = jnp.ones((1, *node.output.shape[-3:-1], layer.geometry.groups), x.dtype)
    return weight_gradient(total, ones, layer.window, geometry=layer.geometry, backend=backend)


def layer_errors(
    model: Model,
    records: Mapping[str, LayerRecord],
    choices: Choices,
    arrays: Sequence[Any],
    backend: Choice,
) -> dict[str, float]:
    """How far each int8 layer is from the float one, when both get the float model's tensors."""
    builder = Int8Builder(model, records, choices)
    errors = {}
    for node in builder.visit(model.graph):
        builder.keep(node)
        if node in builder.records:
            pair = builder.as_floats(node.output, builder.layer(node)), node.output
            errors[node.name] = builder.add(Equation(_relative_error, {}), pair, (), sharded=())
    graph: Graph = pack_weights(builder.finish(model.graph.inputs, list(errors.values())))
    measured = jax.jit(lambda given: graph.run(given, backend))(arrays)
    return dict(zip(errors, map(float, measured), strict=True))


def _relative_error(got: jax.Array, want: jax.Array) -> jax.Array:
    power = jnp.square(want).mean()
    return jnp.sqrt(jnp.square(got - want).mean() / jnp.where(power > 0, power, 1))
