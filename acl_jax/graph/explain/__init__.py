"""`explain`: what `accelerate` makes of a function."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from acl_jax.backends.cpu.matrix_units import FLOAT32
from acl_jax.compat import AnyJaxpr
from acl_jax.core.backend import backends, default_platform, is_for_cpu, select, why_cannot_run
from acl_jax.core.call import Shaped
from acl_jax.core.choice import Choice
from acl_jax.core.fallbacks import Fallbacks
from acl_jax.core.invocation import Invocation
from acl_jax.core.lowering import abstract_call
from acl_jax.errors import ValidationError
from acl_jax.graph.accelerate import is_accelerated, require_callable, settings_of
from acl_jax.graph.enclosure import is_operator
from acl_jax.graph.explain.report import LayerRow, Report, XlaRow
from acl_jax.graph.explain.survey import Survey
from acl_jax.graph.explain.work import FREE, working_nodes
from acl_jax.graph.layers import Concatenation, Layer, Standardization
from acl_jax.graph.match.factors import size_of
from acl_jax.graph.match.norm import find_norms
from acl_jax.graph.nodes import Graph, Node
from acl_jax.graph.passes.standardization import match_softmaxes
from acl_jax.ir.jaxprs import all_equations
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES, ELEMENTWISE, REDUCTIONS
from acl_jax.regions.operators import trace_jobs
from acl_jax.regions.reading import REGION
from acl_jax.tensor.arguments import entry_point

_REASONS = {
    **dict.fromkeys(
        (*ELEMENTWISE, *CUSTOM_DERIVATIVES), "elementwise, and not part of a layer's ending"
    ),
    **dict.fromkeys(REDUCTIONS, "no kernel for this reduction"),
    "transpose": "a change of axis order that could not be cancelled",
}


@entry_point
def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """A printable report of what `accelerate` replaces and fuses, what stays in XLA, and why.

    `fn` is what `accelerate` returned, or a plain function, which the report then points out. The
    arguments are arrays or `jax.ShapeDtypeStruct`s, and are treated as `jax.jit` would. The
    function is not run.
    """
    require_callable(fn)
    settings = dataclasses.replace(settings_of(fn), fallbacks=Fallbacks(is_silent=True))
    traced = settings.trace(args, kwargs)
    if not traced.has_fixed_shapes():
        raise ValidationError("the arguments have symbolic shapes; give fixed ones")
    graph, backend = settings.graph(traced), settings.choice()
    nodes, survey = list(working_nodes(graph)), Survey(graph, traced.jaxpr.in_avals, backend)
    ours = list(filter(is_operator, nodes))
    others = (n for n in nodes if not is_operator(n) and (n.note or n.kind not in FREE))
    left = list(filter(survey.is_in_xla, others))
    weights = {node.operands[1] for node in ours if node.kind in ("conv", "dense")}
    return Report(
        tuple(_layer_row(node, backend, survey.regions_of(node)) for node in ours),
        _xla_rows(left, survey, _find_idioms(graph)),
        packed_bytes=sum(w.dtype.itemsize * w.size for w in weights if w.known),
        repacked_bytes=sum(4 * w.size for w in weights if not w.known),
        regions=tuple(survey.regions),
        splits=tuple(survey.splits),
        is_accelerated=is_accelerated(fn) or _has_our_calls(traced.jaxpr),
        precision=settings.precision,
    )


def _has_our_calls(jaxpr: AnyJaxpr) -> bool:
    return any(eqn.primitive.name.startswith("acl_") for eqn in all_equations(jaxpr))


def _layer_row(node: Node, backend: Choice, regions: tuple[int, ...]) -> LayerRow:
    if isinstance(node.op, Layer):
        calls, fused = _calls(node, backend), ["lookup"] * is_for_cpu(backend)
        calls[1:] = [call for call in calls[1:] if call[0].operator.name not in fused]
        computes, choices = node.op.describe(), [_kernel(*call) for call in calls]
    elif node.kind == REGION:
        request = node.params["request"]
        computes = f"{request.operator or 'an accelerated function'}, called directly"
        choices = [(repr(request.backend), "")]
    else:
        computes = f"{node.kind.removeprefix('acl_')}, called directly"
        choices = [_kernel(node.params["invocation"], node.operands)]
    if isinstance(node.op, Concatenation):  # its layers have rows of their own
        choices = [("in place", "")]
    kernels = ", ".join(dict.fromkeys(kernel for kernel, _ in choices))
    notes = "; ".join(filter(None, dict.fromkeys([node.note, *(note for _, note in choices)])))
    scope, error = str(node.origin.scope), getattr(node.op, "error", None)
    return LayerRow(node.name, computes, node.output.shape, kernels, scope, notes, error, regions)


def _calls(node: Node, backend: Choice) -> list[tuple[Invocation, Sequence[Any]]]:
    """The operators that a layer binds, with the types of their arguments."""
    traced = list(dict.fromkeys(v for v in node.inputs if v is not None and v.held is None))
    types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in traced]
    graph = Graph(tuple(traced), (node,), node.outputs)
    closed = jax.make_jaxpr(lambda *arrays: graph.run(arrays, backend))(*types)
    ours = [eqn for eqn in all_equations(closed) if "invocation" in eqn.params]
    return [(eqn.params["invocation"], [var.aval for var in eqn.invars]) for eqn in ours]


def _kernel(invocation: Invocation, types: Sequence[Shaped]) -> tuple[str, str]:
    """An operator's back end and kernel, and why it is not on the one asked for, if so."""
    call, choice = abstract_call(invocation, types), invocation.backend
    platform = default_platform()
    selection = select(choice, call, platform)
    wanted = backends().get(platform if choice.name == "auto" else choice.name)
    reason = wanted and why_cannot_run(wanted, call, platform)
    if wanted and selection is None:
        reason = reason or wanted.why_slower(call)
    note = f"not on {wanted.name}: {reason}" if wanted and reason else ""
    if selection is None:
        return "xla", note
    words = [repr(Choice(selection.backend.name, selection.device))]
    if selection.backend.name == "cpu":
        jobs = trace_jobs(selection, invocation, types)[1]
        words += [job.launches[-1].kernel for job in jobs[-1:]]
        used = (getattr(each, "arithmetic", FLOAT32) for job in jobs for each in job.launches)
        words += [f"({each})" for each in set(used) - {FLOAT32}]
    return " ".join(words), note


def _find_idioms(graph: Graph) -> dict[Node, tuple[str, Node]]:
    """For each node of a softmax or a norm: what that is, and the node that stands for it."""
    idioms: dict[Node, tuple[str, Node]] = {}
    for part in (graph, *(body for node in graph.walk() for body in node.op.bodies)):
        for found in match_softmaxes(part):
            members = Graph((), found.nodes, ()).walk()
            idioms |= dict.fromkeys(members, ("log " * found.is_log + "softmax", found.nodes[-1]))
        for norm in find_norms(part):
            name = Standardization(norm.statistics, size_of(norm.runs[-1])).describe()
            idioms |= dict.fromkeys(norm.nodes, (name, norm.root))
    return idioms


def _xla_rows(
    nodes: Sequence[Node], survey: Survey, idioms: Mapping[Node, tuple[str, Node]]
) -> tuple[XlaRow, ...]:
    def elements(node: Node) -> int:
        return max(value.size for value in (*node.operands, *node.outputs))

    parts, groups = collections.defaultdict(list), collections.defaultdict(list)
    for node in nodes:
        parts[idioms.get(node, (node.kind, node))].append(node)
    for (name, _), members in parts.items():
        notes = (*(n.note for n in members), *map(survey.why_in_xla, members))
        usual = "no kernel for this form of it" if members[0] in idioms else "no kernel for it"
        reason = next(filter(None, notes), _REASONS.get(name, usual))
        groups[name, reason].append(max(members, key=elements))
    rows = [
        XlaRow(
            *key, len(found), sum(map(elements, found)), str(max(found, key=elements).origin.scope)
        )
        for key, found in groups.items()
    ]
    return tuple(sorted(rows, key=lambda row: -row.elements))
