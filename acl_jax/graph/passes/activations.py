"""Recognizes an activation by its values, however it is written.

The elementwise nodes that follow a value are run in NumPy on a spread of numbers, which includes
their own constants and turning points, and compared with each function that kernels can apply.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.choice import Choice
from acl_jax.graph.constants import known_scalar
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.layout import Reframed
from acl_jax.graph.reading import read
from acl_jax.ir.folding import apply_in_numpy
from acl_jax.ir.primitives import CUSTOM_DERIVATIVES, NUMPY_ELEMENTWISE
from acl_jax.ops.activation import Activation

Users = Mapping[Value, Sequence[Node | None]]

_MAX_NODES = 24  # the longest usual spelling, gelu's, has nine
_REFINEMENTS = 4
_TOLERANCE = 2e-6  # gelu's two forms differ by a hundred times more
_MAGNITUDES = np.concatenate([np.logspace(-30, 30, 61), np.arange(1, 160) * 0.0517])
_PROBES = np.concatenate([[-1, 0, np.nan], _MAGNITUDES, -_MAGNITUDES])


def match_activation(x: Value, users: Users) -> tuple[Activation, Graph] | None:
    """The longest activation of `x` whose steps nothing else uses, and those steps.

    The graph's inputs are `x` and then the constants that it reads.
    """
    nodes = _elementwise_after(x, users)
    for last in reversed(nodes):
        steps = Graph((x,), tuple(nodes), last.outputs).prune().nodes
        inner = [x, *(node.output for node in steps[:-1])]
        if any(user not in steps for value in inner for user in users[value]):
            continue
        constants = dict.fromkeys(v for node in steps for v in node.operands if v.known)
        written = Graph((x, *(v for v in constants if v.held is None)), steps, last.outputs)
        if activation := _identify(written):
            return activation, written
    return None


def familiar_name(activation: Activation) -> str:
    aliases = (name for name in ("relu6", "silu", "sigmoid") if Activation(name) == activation)
    return next(aliases, activation.name)


def has_usual_slope(clamp: Activation, written: Graph) -> bool:
    """Whether the user's derivative is that of `jax.nn.relu`: one between the bounds, else zero."""
    x, (node, *others) = written.inputs[0], written.nodes
    if clamp.bounds is None or others or node.operands != (x,) or node.kind != "custom_jvp_call":
        return False
    function: Any = node.op.function if isinstance(node.op, Reframed) else node.op
    aval = function.eqn.outvars[0].aval
    if aval.sharding.mesh.manual_axes != jax.sharding.get_abstract_mesh().manual_axes:
        return False  # the rule can only be traced inside its shard_map

    def tangent(*pair: Any) -> Any:
        return jax.jvp(lambda y: function.run([y], Choice("xla"))[0], pair[:1], pair[1:])[1]

    try:
        rule = read(jax.make_jaxpr(tangent)(aval, aval))
    except Exception:  # a rule may refuse to run, which matters only if the user differentiates
        return False
    if not _can_probe_all(rule):
        return False
    probes = _probes(_constants(rule) + list(clamp.bounds), x.dtype)
    changes = np.linspace(-3, 5, len(probes), dtype=x.dtype)
    inside = (probes > clamp.bounds[0]) & (probes < clamp.bounds[1])
    return np.array_equal(_values_at(rule, [probes, changes]), np.where(inside, changes, 0))


def _elementwise_after(x: Value, users: Users) -> list[Node]:
    """The nodes that are functions of `x` alone, each after its inputs."""
    values, nodes = [x], list[Node]()
    for value in values:
        for node in users[value]:
            if node is None or node in nodes or len(nodes) == _MAX_NODES or not _can_probe(node):
                continue
            ready = all(v in values or known_scalar(v) is not None for v in node.operands)
            if ready and node.output.shape == x.shape:
                nodes.append(node)
                values.append(node.output)
    return nodes


def _can_probe(node: Node) -> bool:
    if len(node.outputs) != 1 or node.op.has_effects:
        return False
    if node.kind in CUSTOM_DERIVATIVES:
        return _can_probe_all(node.op.bodies[0])
    return node.kind in NUMPY_ELEMENTWISE and not jnp.issubdtype(node.output.dtype, np.integer)


def _can_probe_all(graph: Graph) -> bool:
    working = [node for node in graph.nodes if not (node.outputs and node.output.known)]
    constants = [value for node in working for value in node.operands if value.known]
    return (
        all(map(_can_probe, working))
        and all(known_scalar(value) is not None for value in constants)
        and not graph.outputs[0].known
    )


def _constants(graph: Graph) -> list[float]:
    found = (known_scalar(value) for node in graph.walk() for value in node.operands)
    return sorted({number for number in found if number and math.isfinite(number)})


def _probes(constants: Sequence[float], dtype: np.dtype) -> np.ndarray:
    near = np.outer(constants, [1, -1, 1.001, -1.001, 0.999, -0.999]).ravel()
    with np.errstate(all="ignore"):
        probes = np.concatenate([_PROBES, near]).astype(dtype)
    return probes[~np.isinf(probes)]


def _values_at(
    graph: Graph, arguments: Sequence[np.ndarray], steps: list[np.ndarray] | None = None
) -> np.ndarray:
    """Runs the graph in NumPy. `steps` collects each node's result and operand differences."""
    arrays = dict(zip(graph.inputs, arguments, strict=False))
    for node in graph.nodes:
        if all(value.known for value in node.outputs):
            continue
        operands = [
            np.asarray(known_scalar(v), v.dtype) if v.known else arrays[v] for v in node.operands
        ]
        if node.kind in CUSTOM_DERIVATIVES:
            arrays[node.output] = _values_at(node.op.bodies[0], operands, steps)
        else:
            arrays[node.output] = apply_in_numpy(
                node.kind, node.params, operands, node.output.dtype
            )
        if steps is not None:
            numbers = [np.asarray(array, np.float64) for array in (*operands, arrays[node.output])]
            steps += [numbers[-1], *(a - b for a, b in itertools.pairwise(numbers[:-1]))]
    return arrays[graph.outputs[0]]


def _with_turning_points(graph: Graph, probes: np.ndarray) -> np.ndarray:
    """Adds probes where a step changes sign, since a branch or a bump may lie there."""
    for _ in range(_REFINEMENTS):
        x, steps = np.unique(probes[~np.isnan(probes)]), list[np.ndarray]()
        _values_at(graph, [x], steps)
        table = np.stack(np.broadcast_arrays(x, *steps)[1:])
        step, place = np.nonzero(table[:, :-1] * table[:, 1:] < 0)
        before, after, x = table[step, place], table[step, place + 1], x.astype(np.float64)
        share = np.nan_to_num(before / (before - after), nan=0.5)
        found = np.setdiff1d((x[place] + share * np.diff(x)[place]).astype(probes.dtype), probes)
        if not found.size:
            break
        probes = np.concatenate([probes, found])
    x = np.unique(probes[~np.isnan(probes)])
    return np.concatenate([probes, x[:-1] / 2 + x[1:] / 2])


def _identify(written: Graph) -> Activation | None:
    if not jnp.issubdtype(written.outputs[0].dtype, np.floating):
        return None
    constants = _constants(written)
    with np.errstate(all="ignore"):
        probes = _with_turning_points(written, _probes(constants, written.inputs[0].dtype))
        got = _values_at(written, [probes]).astype(np.float32)
        probes = probes.astype(np.float32)
        for activation in _candidates(probes, got, constants):
            want = _values_at(_graph_of(activation), [probes])
            slack = _TOLERANCE * (np.abs(want) + np.minimum(np.abs(probes), 1))
            if np.all((np.abs(got - want) <= slack) | (np.isnan(got) & np.isnan(want))):
                return activation
    return None


def _candidates(x: np.ndarray, y: np.ndarray, constants: Sequence[float]) -> Iterator[Activation]:
    low, high = float(y[np.nanargmin(x)]), float(y[np.nanargmax(x)])
    yield Activation("relu")
    if low < high:
        low, high = (
            (-math.inf if low == np.nanmin(x) else low),
            (math.inf if high == np.nanmax(x) else high),
        )
        if math.isfinite(low) or math.isfinite(high):
            yield Activation("lu_bounded_relu" if low else "bounded_relu", high, low)
    yield from map(Activation, ("swish", "hard_swish", "gelu", "gelu_tanh", "logistic"))
    if math.isfinite(y[0]) and y[0] != -1:
        yield Activation("leaky_relu", -float(y[0]))  # the first probe is -1
    yield from (Activation("swish", abs(factor)) for factor in constants)


@functools.lru_cache(maxsize=64)
def _graph_of(activation: Activation) -> Graph:
    return read(jax.make_jaxpr(activation)(jax.ShapeDtypeStruct((), np.float32)))
