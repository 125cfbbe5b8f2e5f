"""Fuses what training batch norm does to the image: centre, scale, shift, residual and relu.

The statistics stay in XLA, and so does their gradient.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from acl_jax.graph.builder import Builder, collapse, number
from acl_jax.graph.layers import Normalization
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.activations import Users, familiar_name, has_usual_slope, match_activation
from acl_jax.graph.passes.fusion import is_per_channel, scale_and_bias
from acl_jax.ops.activation import Activation


@dataclasses.dataclass
class _Chain:
    nodes: list[Node]  # the first subtracts the mean
    steps: list[tuple[str, Value]] = dataclasses.field(default_factory=list)
    residual: Value | None = None
    clamp: Activation | None = None


def fuse_normalization(graph: Graph) -> Graph:
    users, chains = graph.users(), dict[Node, _Chain]()
    for node in graph.nodes:
        if node not in chains and _is_centring(node, users):
            chain = _follow(node, users, chains)
            if any(kind in ("mul", "div") for kind, _ in chain.steps):
                chains |= dict.fromkeys(chain.nodes, chain)

    return collapse(graph, chains, _emit_layer)


def _is_centring(node: Node, users: Users) -> bool:
    """Whether this subtracts a vector from an image that is also summed over its pixels."""
    if node.kind != "sub":
        return False
    x, centre = node.operands
    if x.ndim < 3 or x.dtype != np.float32 or x.shape != node.output.shape or x.size == 0:
        return False
    sums = (user.params["axes"] for user in users[x] if user and user.kind == "reduce_sum")
    is_summed = any(x.ndim - 1 not in axes for axes in sums)
    return is_summed and is_per_channel(centre) and not centre.known and set(x.sharded) <= {0}


def _follow(first: Node, users: Users, taken: dict[Node, _Chain]) -> _Chain:
    chain = _Chain([first])
    while len(users[x := chain.nodes[-1].output]) == 1 and not chain.residual:
        node = users[x][0]
        if node is None or node in taken or node.kind not in ("add", "sub", "mul", "div"):
            break
        is_first = node.operands[0] is x
        other, result = node.operands[is_first], node.output
        if (result.shape, result.dtype, result.sharded) != (x.shape, x.dtype, x.sharded):
            break
        if is_per_channel(other) and (is_first or node.kind in ("add", "mul")):
            chain.steps.append((node.kind, other))
        elif node.kind == "add" and (other.shape, other.sharded) == (x.shape, x.sharded):
            chain.residual = other
        else:
            break
        chain.nodes.append(node)
    found = match_activation(chain.nodes[-1].output, users)
    if found and has_usual_slope(*found):
        chain.clamp = found[0]
        chain.nodes += found[1].nodes
    return chain


def _emit_layer(builder: Builder, chain: _Chain) -> Value:
    x, centre = chain.nodes[0].operands
    scale, shift = scale_and_bias(builder, chain.steps)
    vectors = [
        builder.broadcast(vector or number(0, np.float32), x.shape[-1:])
        for vector in (builder.reshape(centre, (centre.size,)), scale, shift)
    ]
    absorbed = ["residual"] * bool(chain.residual)
    absorbed += [familiar_name(chain.clamp)] if chain.clamp else []
    layer = Normalization(chain.clamp, tuple(absorbed))
    return builder.add(layer, [x, *vectors, chain.residual], x.shape)
