"""Fuses what training batch norm does to the image: centre, scale, shift, residual and relu.

The statistics stay in XLA, and so does their gradient.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from acl_jax.graph.builder import Builder, collapse, number
from acl_jax.graph.layers import Normalization
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.activations import has_usual_slope, match_activation
from acl_jax.graph.passes.affine import (
    SCALINGS,
    Step,
    is_per_channel,
    is_root,
    match_step,
    scale_and_bias,
)
from acl_jax.ops.activation import Activation, familiar_name


@dataclasses.dataclass
class _Chain:
    nodes: list[Node]  # the first subtracts the mean
    steps: list[Step] = dataclasses.field(default_factory=list)
    residual: Value | None = None
    clamp: Activation | None = None


def fuse_normalization(graph: Graph) -> Graph:
    matcher, chains = Matcher(graph), dict[Node, _Chain]()
    for node in graph.nodes:
        if node not in chains and _is_centring(node, matcher):
            chain = _follow(node, matcher, chains)
            if any(step.kind in SCALINGS for step in chain.steps):
                chains |= dict.fromkeys(chain.nodes, chain)

    return collapse(graph, chains, _emit_layer)


def _is_centring(node: Node, matcher: Matcher) -> bool:
    """Whether this subtracts a vector from an image that is also summed over its pixels."""
    if node.kind != "sub":
        return False
    x, centre = node.operands
    if x.ndim < 3 or x.dtype != np.float32 or x.shape != node.output.shape or x.size == 0:
        return False
    sums = (user.params["axes"] for user in matcher.users[x] if user and user.kind == "reduce_sum")
    is_summed = any(x.ndim - 1 not in axes for axes in sums)
    return is_summed and is_per_channel(centre) and not centre.known and set(x.sharded) <= {0}


def _follow(first: Node, matcher: Matcher, taken: dict[Node, _Chain]) -> _Chain:
    chain = _Chain([first])
    while not chain.residual and (step := match_step(chain.nodes[-1].output, matcher)):
        if step.node in taken or not _can_absorb(chain, step, matcher):
            break
        if step.kind == "residual":
            chain.residual = step.operand
        else:
            chain.steps.append(step)
        chain.nodes.append(step.node)
    found = match_activation(chain.nodes[-1].output, matcher)
    if found and has_usual_slope(*found):
        chain.clamp = found.activation
        chain.nodes += found.written.nodes
    return chain


def _can_absorb(chain: _Chain, step: Step, matcher: Matcher) -> bool:
    if step.kind not in SCALINGS:
        return step.kind != "subtract_from"
    if any(earlier.kind not in SCALINGS for earlier in chain.steps):
        return False  # an infinite scale, spread over a sum, would give NaN
    # The kernel multiplies. A root is rounded already, and its reciprocal cannot overflow.
    return step.kind == "mul" or is_root(step.operand, matcher)


def _emit_layer(builder: Builder, chain: _Chain) -> Value:
    x, centre = chain.nodes[0].operands
    scale, shift = scale_and_bias(builder, chain.steps)
    nothing = number(-0.0, np.float32)  # adding it keeps the sign of a zero
    vectors = [
        builder.broadcast(vector or nothing, x.shape[-1:])
        for vector in (builder.reshape(centre, (centre.size,)), scale, shift)
    ]
    absorbed = ["residual"] * bool(chain.residual)
    absorbed += [familiar_name(chain.clamp)] if chain.clamp else []
    layer = Normalization(chain.clamp, tuple(absorbed))
    return builder.add(layer, [x, *vectors, chain.residual], x.shape)
