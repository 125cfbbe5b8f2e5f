"""Finds the small layers between convolutions, so that XLA need not interrupt the CPU's kernels.

They are global means, and per-channel arithmetic with a residual and an activation: a batch norm
that is not folded into weights, the gate of squeeze-and-excite, or a `relu` of a shared result.
This runs last, on what other passes have left. XLA keeps whatever it could fuse with a neighbour.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jax import lax

from acl_jax.graph.axes import maker_before_reshapes, readers_after_reshapes
from acl_jax.graph.builder import Builder, collapse
from acl_jax.graph.constants import evaluate_constant
from acl_jax.graph.layers import Convolution, GlobalMean, Layer, Rescale, RescaledConvolution
from acl_jax.graph.match.matcher import Matcher
from acl_jax.graph.match.patterns import Apply, Capture, Number
from acl_jax.graph.nodes import Graph, Node, Value
from acl_jax.graph.passes.activations import Spelling, match_activation
from acl_jax.graph.passes.affine import (
    SCALINGS,
    Step,
    is_root,
    match_first_step,
    match_step,
    scale_and_bias,
    total_scale,
)
from acl_jax.ops.activation import familiar_name

_FEWEST_CHANNELS = 8  # our vectors run along the channels, and XLA's do not have to
_JOIN_LAYERS = "concatenate", "quantize"  # later passes make layers of them
_Makers = Mapping[Value, Node]
_Users = Mapping[Value, Sequence[Node | None]]


def _is_image(x: Value) -> bool:
    is_plain = x.dtype == np.float32 and not x.sharded and not x.known
    return is_plain and x.ndim >= 4 and x.size > 0 and x.shape[-1] >= _FEWEST_CHANNELS


def _sums_pixels(node: Node) -> bool:
    x, axes = node.operands[0], set(node.params["axes"])
    return x.ndim == 4 and bool(axes) and {a for a in (1, 2) if x.shape[a] > 1} <= axes <= {1, 2}


_IMAGE, _COUNT, _GATE = Capture(_is_image), Number(), Capture(lambda v: v.shape[1:-1] == (1, 1))
_MEAN = Apply("reduce_sum", _IMAGE, where=_sums_pixels) / _COUNT
_GATED = _IMAGE * _GATE


@dataclasses.dataclass
class _Mean:
    nodes: list[Node]
    x: Value
    divisor: float


@dataclasses.dataclass
class _Rescaling:
    """The nodes that rescale `x`. Each step comes before those of the later fields."""

    x: Value
    nodes: list[Node] = dataclasses.field(default_factory=list)
    centring: Step | None = None
    gate: Value | None = None
    scalings: list[Step] = dataclasses.field(default_factory=list)
    shifting: Step | None = None
    residual: Value | None = None
    activation: Spelling | None = None

    @property
    def result(self) -> Value:
        return self.nodes[-1].output


def find_rescalings(graph: Graph) -> Graph:
    finder = _Finder(graph)
    for node in graph.nodes:
        finder.visit(node)
    for group in reversed(list({id(each): each for each in finder.groups.values()}.values())):
        if isinstance(group, _Rescaling) and not finder.is_next_to_layer(group):
            for node in group.nodes:
                del finder.groups[node]
    return collapse(graph, finder.groups, _emit_layer)


class _Finder:
    """Follows a graph's nodes in order, and groups those that make a layer."""

    def __init__(self, graph: Graph) -> None:
        self.matcher, self.makers = Matcher(graph), graph.producers()
        self.groups: dict[Node, _Mean | _Rescaling] = {}
        self.after_layer: set[Value] = set()  # those that depend on a layer's result

    def visit(self, node: Node) -> None:
        if isinstance(node.op, Layer) or not self.after_layer.isdisjoint(node.operands):
            self.after_layer.update(node.outputs)
        if node in self.groups or isinstance(node.op, Layer) or len(node.outputs) != 1:
            return
        group = self._match_mean(node) or self._match_rescaling(node)
        if group and self.groups.keys().isdisjoint(group.nodes):
            self.groups |= dict.fromkeys(group.nodes, group)

    def _is_stored(self, x: Value) -> bool:
        """Whether it is in memory anyway, and not something that XLA could compute as it goes."""
        maker = maker_before_reshapes(x, self.makers)
        return maker is None or self._is_ours(maker)

    def _is_ours(self, node: Node) -> bool:
        return isinstance(node.op, Layer) or node in self.groups or node.kind in _JOIN_LAYERS

    def _match_mean(self, node: Node) -> _Mean | None:
        found = self.matcher.match(_MEAN, node.output) if node.kind == "div" else None
        if (
            not found
            or (x := found.value(_IMAGE)) not in self.after_layer
            or not self._is_stored(x)
        ):
            return None
        is_as_summed = node.output.size == x.shape[0] * x.shape[-1]
        return _Mean(list(found.nodes), x, found.number(_COUNT)) if is_as_summed else None

    def _match_rescaling(self, node: Node) -> _Rescaling | None:
        images = [x for x in node.operands if _is_image(x) and x.shape == node.output.shape]
        if not images or not all(map(self._is_stored, images)):
            return None
        if (
            found := self._match_activation(images[0], shared=True)
        ) and node in found.written.nodes:
            return _Rescaling(images[0], list(found.written.nodes), activation=found)
        group = self._match_gate(node)
        if group is None and (first := match_first_step(node, self.matcher)) and first[0] in images:
            group = _Rescaling(first[0])
            self._absorb(group, first[1])
        if group is None or not group.nodes:
            return None
        while not (found := self._match_activation(group.result)):
            step = match_step(group.result, self.matcher)
            if step is None or step.node in self.groups or not self._absorb(group, step):
                return group
        group.activation = found
        group.nodes += found.written.nodes
        return group

    def _match_activation(self, x: Value, shared: bool = False) -> Spelling | None:
        found = match_activation(x, self.matcher, shared=shared)
        return found if found and found.written.outputs[0].dtype == x.dtype else None

    def _match_gate(self, node: Node) -> _Rescaling | None:
        found = self.matcher.match(_GATED, node.output) if node.kind == "mul" else None
        if found is None or found.nodes != (node,):
            return None
        x, gate = found.value(_IMAGE), found.value(_GATE)
        fits = x.shape == node.output.shape and gate.shape == (x.shape[0], 1, 1, x.shape[-1])
        # Under `vmap`, one image's gate becomes a gate for each, but a parameter stays one vector.
        varies = x.shape[0] > 1 or gate in self.after_layer
        return _Rescaling(x, [node], gate=gate) if fits and varies and not gate.sharded else None

    def _absorb(self, group: _Rescaling, step: Step) -> bool:
        if group.residual or step.kind == "subtract_from":
            return False
        if step.kind == "residual":
            group.residual = step.operand
        elif step.kind not in SCALINGS:
            if group.shifting:
                return False
            group.shifting = step
        elif group.gate or (group.shifting and group.scalings):
            return False
        elif self._are_one_scale([*group.scalings, step]):
            group.centring, group.shifting = group.centring or group.shifting, None
            group.scalings.append(step)
        else:
            return False
        group.nodes.append(step.node)
        return True

    def _are_one_scale(self, steps: Sequence[Step]) -> bool:
        """Whether one product does what these steps do, but for rounding."""
        if len(steps) == 1 and steps[0].kind == "mul":
            return True
        if all(step.operand.known for step in steps):
            return not any(map(_divides_exactly, steps)) and np.isfinite(total_scale(steps)).all()
        # A root is rounded already, and is far from both overflow and underflow.
        others = [step for step in steps if not is_root(step.operand, self.matcher)]
        return len(steps) <= 2 and [step.kind for step in others] in ([], ["mul"])

    def is_next_to_layer(self, group: _Rescaling) -> bool:
        """Whether a layer reads its result, or it can be the end of the convolution before it."""
        readers = list(readers_after_reshapes(group.result, self.matcher.users))
        if any(user and self._is_ours(user) for user in readers):
            return group.x in self.after_layer or None not in readers
        is_ending = bool(group.scalings) and not group.centring
        return is_ending and _open_convolution(group.x, self.makers, self.matcher.users) is not None


def _divides_exactly(step: Step) -> bool:
    """Whether a reciprocal would round a whole divisor. XLA itself takes that of a scalar."""
    if step.kind != "div" or step.operand.size == 1:
        return False
    divisors = evaluate_constant(step.operand)
    return bool(np.any((divisors == np.round(divisors)) & (np.abs(np.frexp(divisors)[0]) != 0.5)))


def _emit_layer(builder: Builder, group: _Mean | _Rescaling) -> Value:
    x = group.x
    if isinstance(group, _Mean):
        means = builder.add(GlobalMean(group.divisor), [x], (x.shape[0], 1, 1, x.shape[-1]))
        return builder.reshape(means, group.nodes[-1].output.shape)

    def vector(step: Step | None, kind: str) -> Value | None:
        """The step's operand, for the kernel to apply as `kind`."""
        if step is None:
            return None
        flat = builder.reshape(step.operand, (step.operand.size,))
        flat = flat if step.kind == kind else builder.arithmetic(lax.neg, flat)
        return builder.broadcast(flat, x.shape[-1:])

    if [step.kind for step in group.scalings] == ["mul"]:
        scale = vector(group.scalings[0], "mul")
    elif scale := scale_and_bias(builder, group.scalings)[0]:
        scale = builder.broadcast(scale, x.shape[-1:])
    centre, shift = vector(group.centring, "sub"), vector(group.shifting, "add")
    activation, written = group.activation or (None, None)
    parts = {
        "gate": group.gate,
        "scale": scale,
        "bias": centre or shift,
        "residual": group.residual,
    }
    absorbed = [name for name, part in parts.items() if part]
    absorbed += [familiar_name(activation)] if activation else []
    layer = Rescale(tuple(absorbed), group.gate is not None, activation, written)
    operands = x, centre, group.gate or scale, shift, group.residual
    return builder.add(layer, (*operands, *(written.inputs[1:] if written else ())), x.shape)


def join_rescalings(graph: Graph) -> Graph:
    """Makes each `Rescale` part of the convolution before or after it, if one kernel does both."""
    makers, users = graph.producers(), graph.users()
    after = {
        convolution: node
        for node in graph.nodes
        if isinstance(node.op, Rescale) and not node.op.is_gate
        if node.inputs[1] is None and node.inputs[2] is not None
        if (convolution := _open_convolution(node.operands[0], makers, users))
    }
    taken = set(after.values())
    layers: dict[Node, RescaledConvolution] = {}
    for node in filter(_is_plain_convolution, graph.nodes):
        before = _rescaling_before(node, makers, users, taken)
        if before or node in after:
            layers[after.get(node, node)] = RescaledConvolution(node, before, after.get(node))
    taken = {member for layer in layers.values() for member in layer.members}

    builder = Builder()
    for node in builder.visit(graph):
        if layer := layers.get(node):
            x = (layer.before or layer.convolution).inputs[0]
            inputs = (x, *(value for member in layer.members for value in member.inputs[1:]))
            note = "" if layer.after else node.note
            builder.keep(
                layer.convolution.replace(op=layer, inputs=inputs, outputs=node.outputs, note=note)
            )
        elif node not in taken:
            builder.keep(node)
    return builder.finish(graph.inputs, graph.outputs)


def _is_plain_convolution(node: Node) -> bool:
    """Whether its kernel reads `x` itself, which one with a channel multiplier does not."""
    if type(node.op) is not Convolution or node.op.geometry.rank != 2:
        return False
    groups, channels = node.op.geometry.groups, node.operands[0].shape[-1]
    return not 1 < groups == channels < node.output.shape[-1]


def _open_convolution(x: Value, makers: _Makers, users: _Users) -> Node | None:
    """The convolution that makes `x` for one user, if it adds at most a bias to its sums."""
    node = makers.get(x)
    if node is None or not _is_plain_convolution(node) or len(users[x]) > 1:
        return None
    return None if node.inputs[3] or node.op_as(Convolution).activation else node


def _rescaling_before(
    convolution: Node, makers: _Makers, users: _Users, taken: Collection[Node]
) -> Node | None:
    x, layer = convolution.operands[0], convolution.op_as(Convolution)
    node = makers.get(x)
    if node is None or node in taken or not isinstance(node.op, Rescale) or len(users[x]) > 1:
        return None
    is_read_once = layer.geometry.reads_single_pixels(layer.window)
    return node if is_read_once and node.inputs[4] is None else None
