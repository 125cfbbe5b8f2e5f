"""The passes, in order."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

from acl_jax.core.backend import backends, default_platform, has_regions
from acl_jax.core.choice import Choice
from acl_jax.graph.control import with_bodies
from acl_jax.graph.enclosure import enclose_consecutive_operators, enclose_operators
from acl_jax.graph.layers import Layer
from acl_jax.graph.nodes import Graph
from acl_jax.graph.passes.chains import chain_depthwise
from acl_jax.graph.passes.concatenation import concatenate_in_place
from acl_jax.graph.passes.convolutions import Scope, find_convolutions
from acl_jax.graph.passes.exactness import keep_exact
from acl_jax.graph.passes.fusion import fuse
from acl_jax.graph.passes.layout import keep_one_layout
from acl_jax.graph.passes.normalization import fuse_normalization
from acl_jax.graph.passes.packing import pack_weights
from acl_jax.graph.passes.resampling import find_resampling
from acl_jax.graph.passes.windows import find_windows
from acl_jax.regions.steps import Request

Pass = Callable[[Graph], Graph]


def rewrite_in_floats(graph: Graph, choice: Choice) -> Graph:
    """Finds and fuses the layers that are faster on our kernels where `choice` will run them."""
    if has_regions(choice):
        return fuse_layers(graph, Scope.ALL)
    platform = default_platform()
    if choice.name != "auto" or platform == "cpu":
        return fuse_layers(graph)
    return fuse_layers(graph, Scope.DEPTHWISE) if platform == "cuda" else graph


def fuse_layers(graph: Graph, scope: Scope = Scope.MOST) -> Graph:
    """The graph with one named node for each fused layer, and its weights still plain values."""
    passes = (
        find_resampling,
        functools.partial(find_convolutions, scope=scope),
        keep_one_layout,
        find_windows,
        fuse,
        fuse_normalization,
    )
    return _name_layers(keep_exact(apply_passes(graph, passes)))


def place(graph: Graph, request: Request) -> Graph:
    """Readies a graph of fused layers to run: packs weights, and joins what runs together."""
    graph = apply_passes(graph, (pack_weights, concatenate_in_place))
    if has_regions(request.backend):
        return enclose_operators(graph, request)
    return apply_passes(graph, (chain_depthwise,))


def join_cpu_layers(graph: Graph, choice: Choice) -> Graph:
    """Makes one call of each run of layers, if they are for the CPU. It changes no layer."""
    if choice.name == "auto" and default_platform() == "cpu":
        choice = Choice("cpu", backends()["cpu"].resolve(""))
    return enclose_consecutive_operators(graph, Request(choice)) if choice.name == "cpu" else graph


def apply_passes(graph: Graph, passes: Sequence[Pass]) -> Graph:
    """Applies the passes to the graph and to every body in it."""
    for rewrite in passes:
        graph = rewrite(graph)
    nodes = (with_bodies(node, lambda body: apply_passes(body, passes)) for node in graph.nodes)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _name_layers(graph: Graph) -> Graph:
    """Numbers each kind of layer in the order of the user's equations, which fusion cannot move."""
    counts, names = collections.Counter[str](), {}
    for node in sorted(graph.walk(), key=lambda node: node.origin.position):
        if isinstance(node.op, Layer):
            counts[node.kind] += 1
            names[node] = f"{node.kind}{counts[node.kind]}"

    def rename(part: Graph) -> Graph:
        nodes = (with_bodies(n, rename).replace(name=names.get(n, "")) for n in part.nodes)
        return dataclasses.replace(part, nodes=tuple(nodes))

    return rename(graph)
