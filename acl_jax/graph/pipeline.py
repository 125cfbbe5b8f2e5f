"""The passes, in order."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

from acl_jax.core.backend import has_regions
from acl_jax.core.steps import Request
from acl_jax.graph.control import Control
from acl_jax.graph.ir import Graph, Node
from acl_jax.graph.layers import Layer
from acl_jax.graph.passes.chains import chain_depthwise
from acl_jax.graph.passes.concatenation import concatenate_in_place
from acl_jax.graph.passes.convolutions import find_convolutions
from acl_jax.graph.passes.fusion import fuse
from acl_jax.graph.passes.layout import keep_one_layout
from acl_jax.graph.passes.normalization import fuse_normalization
from acl_jax.graph.passes.packing import pack_weights
from acl_jax.graph.passes.resampling import find_resampling
from acl_jax.graph.passes.windows import find_windows
from acl_jax.graph.regions import in_regions

Pass = Callable[[Graph], Graph]


def fused_layers(graph: Graph, for_regions: bool = False) -> Graph:
    """The graph with one named node for each fused layer, and its weights still plain values."""
    passes = (
        find_resampling,
        functools.partial(find_convolutions, every_dense=for_regions),
        keep_one_layout,
        find_windows,
        fuse,
        fuse_normalization,
    )
    return _named(rewritten(graph, passes))


def placed(graph: Graph, request: Request) -> Graph:
    """The graph that is run, from one whose layers are fused."""
    graph = rewritten(graph, (pack_weights, concatenate_in_place))
    if has_regions(request.backend):
        return in_regions(graph, request)
    return rewritten(graph, (chain_depthwise,))


def rewritten(graph: Graph, passes: Sequence[Pass]) -> Graph:
    """Applies the passes to the graph and to every body in it."""
    for rewrite in passes:
        graph = rewrite(graph)
    return _mapped(graph, functools.partial(rewritten, passes=passes), lambda node: node)


def _mapped(graph: Graph, on_body: Pass, on_node: Callable[[Node], Node]) -> Graph:
    def visit(node: Node) -> Node:
        if not isinstance(node.op, Control):
            return on_node(node)
        bodies = tuple(map(on_body, node.op.bodies))
        return node.replace(op=dataclasses.replace(node.op, graphs=bodies))

    return dataclasses.replace(graph, nodes=tuple(map(visit, graph.nodes)))


def _named(graph: Graph) -> Graph:
    """Numbers each kind of layer in the order of the user's equations, which fusion cannot move."""
    counts, names = collections.Counter[str](), {}
    for node in sorted(graph.walk(), key=lambda node: node.origin.position):
        if isinstance(node.op, Layer):
            counts[node.kind] += 1
            names[node] = f"{node.kind}{counts[node.kind]}"

    def rename(part: Graph) -> Graph:
        return _mapped(part, rename, lambda node: node.replace(name=names.get(node, "")))

    return rename(graph)
