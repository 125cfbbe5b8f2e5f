"""The passes, in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

from acl_jax.core.backend import backends, default_platform, has_regions, is_for_cpu
from acl_jax.core.choice import Choice
from acl_jax.graph.control import with_bodies
from acl_jax.graph.enclosure import enclose_consecutive_operators, enclose_operators
from acl_jax.graph.layers import Concatenation, Layer
from acl_jax.graph.nodes import Graph
from acl_jax.graph.passes.attention import find_attention
from acl_jax.graph.passes.attention.operands import ready_attention_operands
from acl_jax.graph.passes.chains import chain_depthwise
from acl_jax.graph.passes.concatenation import concatenate_in_place
from acl_jax.graph.passes.convolutions import Scope, find_convolutions
from acl_jax.graph.passes.declining import Mapped, find_losers, hiding
from acl_jax.graph.passes.exactness import keep_exact
from acl_jax.graph.passes.fusion import fuse
from acl_jax.graph.passes.joint_projections import join_projections
from acl_jax.graph.passes.layout import keep_one_layout
from acl_jax.graph.passes.normalization import fuse_normalization
from acl_jax.graph.passes.packing import pack_weights
from acl_jax.graph.passes.precision import skip_bfloat16_casts
from acl_jax.graph.passes.products import find_products
from acl_jax.graph.passes.projections import find_projections
from acl_jax.graph.passes.resampling import find_resampling
from acl_jax.graph.passes.rescaling import find_rescalings, join_rescalings
from acl_jax.graph.passes.standardization import (
    find_softmaxes,
    find_standardizations,
    fuse_into_standardizations,
    settle_layout_again,
)
from acl_jax.graph.passes.windows import find_windows
from acl_jax.regions.steps import Request

Pass = Callable[[Graph], Graph]
_Names = dict[str, dict[int, int]]  # for each series of layers: the number at each position


def rewrite_in_floats(graph: Graph, choice: Choice, mapped: Mapped) -> Graph:
    """Finds and fuses the layers that are faster on our kernels where `choice` will run them."""
    if has_regions(choice):
        return fuse_layers(graph, Scope.ALL)
    if is_for_cpu(choice):
        return _fuse_layers_that_pay(graph, mapped, choice)
    if choice.name != "auto":
        return fuse_layers(graph)
    return fuse_layers(graph, Scope.DEPTHWISE) if default_platform() == "cuda" else graph


def fuse_layers(graph: Graph, scope: Scope = Scope.MOST) -> Graph:
    """The graph with one named node for each fused layer, and its weights still plain values."""
    return _name_layers(_fuse(graph, scope, ()), {})


def _fuse_layers_that_pay(graph: Graph, mapped: Mapped, choice: Choice) -> Graph:
    """`fuse_layers`, without those at which XLA is as fast. The others keep their names."""
    declined, names = set[int](), _Names()
    while True:
        fused = _name_layers(_fuse(graph, Scope.CPU, declined), names)
        if not (losers := find_losers(graph, fused, mapped, choice) - declined):
            return fused
        declined |= losers


def _fuse(graph: Graph, scope: Scope, declined: Collection[int]) -> Graph:
    """`declined` are the positions of the equations from which no layer may be made."""
    finds_all = scope in (Scope.ALL, Scope.CPU)

    def for_transformers(*passes: Pass) -> Sequence[Pass]:
        return passes if finds_all or scope is Scope.CALIBRATED else ()

    passes: Sequence[Pass] = (
        *for_transformers(hiding(declined, find_attention)),
        hiding(declined, find_resampling),
        *for_transformers(hiding(declined, find_projections)),
        hiding(declined, functools.partial(find_convolutions, scope=scope)),
        *[hiding(declined, find_products)] * finds_all,
        keep_one_layout,
        *for_transformers(
            hiding(declined, find_standardizations),
            settle_layout_again,
            hiding(declined, find_softmaxes),
        ),
        hiding(declined, find_windows),
        functools.partial(fuse, widely=finds_all),
        hiding(declined, fuse_normalization),
        *for_transformers(fuse_into_standardizations, ready_attention_operands),
    )
    graph = keep_exact(apply_passes(graph, passes))
    return (
        apply_passes(graph, [hiding(declined, find_rescalings), skip_bfloat16_casts])
        if scope is Scope.CPU
        else graph
    )


def place(graph: Graph, request: Request) -> Graph:
    """Readies a graph of fused layers to run: packs weights, and joins what runs together."""
    packed = apply_passes(graph, (join_projections, pack_weights, join_rescalings))
    concatenate = functools.partial(concatenate_in_place, has_glue=has_regions(request.backend))
    graph = apply_passes(packed, (concatenate,))
    if is_for_cpu(request.backend):
        losers = find_losers(packed, graph, Mapped(), request.backend, Concatenation)
        graph = apply_passes(packed, (hiding(losers, concatenate),)) if losers else graph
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


def _name_layers(graph: Graph, given: _Names) -> Graph:
    """Numbers each series of layers in the order of the user's equations, which fusion cannot move.

    A layer that is in `given` keeps its number, and the others are added to it.
    """
    names = {}
    for node in sorted(graph.walk(), key=lambda node: node.origin.position):
        if isinstance(node.op, Layer):
            numbers = given.setdefault(node.op.series, {})
            number = numbers.setdefault(node.origin.position, len(numbers) + 1)
            names[node] = f"{node.op.series}{number}"

    def rename(part: Graph) -> Graph:
        nodes = (with_bodies(n, rename).replace(name=names.get(n, "")) for n in part.nodes)
        return dataclasses.replace(part, nodes=tuple(nodes))

    return rename(graph)
