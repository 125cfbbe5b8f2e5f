"""Turns convolutions and dense layers into NHWC layers between transposes.

The layout pass then cancels the transposes. Zero padding in front of a convolution is folded here.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from acl_jax.core.geometry import Geometry
from acl_jax.graph.axes import Axes, compose, rearrangement
from acl_jax.graph.builder import Builder, arranged_type, inverse
from acl_jax.graph.constants import known_scalar
from acl_jax.graph.layers import Convolution, Layer, Patches, Product, WeightGradient
from acl_jax.graph.nodes import Graph, Node, Shape, Value
from acl_jax.graph.passes.exactness import needs_exact_sums
from acl_jax.graph.passes.limits import has_own_algorithm, why_unsupported
from acl_jax.graph.passes.patches import find_patch_order
from acl_jax.graph.passes.precision import stated_precision
from acl_jax.ops.movement.patches import Patching

_PRODUCTS = ("conv_general_dilated", "dot_general")
# Of two traced matrices, one counts as weights if it is this large and the other this short.
_LARGE_WEIGHTS, _FEW_ROWS = 1 << 16, 32


class Scope(enum.Enum):
    """Which layers are worth taking from XLA."""

    ALL = enum.auto()  # in a region, even the products at which XLA is as fast
    MOST = enum.auto()  # those that a calibration of version 1 knows, as plain convolutions
    CALIBRATED = enum.auto()  # those, and a transformer's
    CPU = enum.auto()  # those, and the special cases that the CPU has kernels for
    DEPTHWISE = enum.auto()  # an NVIDIA GPU's tensor cores run the rest, at the user's precision


class _Unsupported(Exception):
    """The equation stays in XLA, for this reason."""


def find_convolutions(graph: Graph, scope: Scope) -> Graph:
    builder, producers = Builder(), graph.producers()
    for node in builder.visit(graph):
        try:
            if scope is Scope.DEPTHWISE and node.kind in _PRODUCTS and not _is_depthwise(node):
                raise _Unsupported("XLA's is faster on this device")
            if node.kind == "conv_general_dilated":
                builder.replace(node.output, _convolution(builder, node, producers, scope))
            elif node.kind == "dot_general" and not node.output.known:
                builder.replace(node.output, _dense(builder, node, producers, scope))
            else:
                builder.keep(node)
        except _Unsupported as reason:
            builder.keep(node.replace(note=str(reason)))
    return builder.finish(graph.inputs, graph.outputs)


def _is_depthwise(node: Node) -> bool:
    """Whether it is a float32, channels-last depthwise convolution, which needs no conversion."""
    if node.kind != "conv_general_dilated" or node.output.dtype != jnp.float32:
        return False
    x, params = node.operands[0], node.params
    channels = [spec[1] for spec in params["dimension_numbers"][::2]]
    groups = params["feature_group_count"]
    return channels == [x.ndim - 1] * 2 and 1 < groups == x.shape[-1] == node.output.shape[-1]


def _require_plain_floats(node: Node) -> None:
    for value in (*node.operands, node.output):
        if reason := why_unsupported(value):
            raise _Unsupported(reason)
    if has_own_algorithm(node):
        raise _Unsupported("it asks for a particular algorithm")


def _require_sharding(node: Node, *batch_axes: int | None) -> None:
    """Requires that the operands and result are all sharded on these batch axes, or none is."""
    found = [value.sharded for value in (*node.operands, node.output)]
    if any(found) and found != [() if axis is None else (axis,) for axis in batch_axes]:
        raise _Unsupported("it is explicitly sharded along an axis other than the batch")


def _with_rows(items: Sequence[Any], first: Any) -> tuple[Any, ...]:
    """Entries for two or three axes. A 1-D convolution has a single row, which gets `first`."""
    return (first, items[0]) if len(items) == 1 else tuple(items)


def _image_axes(batch: int, channels: int, *spatial: int) -> Axes:
    return (batch, *_with_rows(spatial, None), channels)


def _weight_axes(outputs: int, inputs: int, *spatial: int) -> Axes:
    return (*_with_rows(spatial, None), inputs, outputs)


def _add_layer(
    builder: Builder, layer: Layer, operands: Sequence[Value | None], result: Value, axes: Axes
) -> Value:
    """Runs `layer` in float32. `axes` arrange the user's `result` as the layer gives it."""
    wide = [operand and builder.convert(operand, jnp.float32) for operand in operands]
    shape, sharded = arranged_type(result, axes)
    computed = builder.convert(builder.add(layer, wide, shape, sharded=sharded), result.dtype)
    return builder.arrange(computed, inverse(axes, result.ndim))


def _convolution(builder: Builder, node: Node, producers: dict[Value, Node], scope: Scope) -> Value:
    (x, w), params = node.operands, node.params
    if x.ndim not in (3, 4, 5):
        raise _Unsupported(f"it is {x.ndim - 2}-D; kernels take 1-D, 2-D and 3-D convolutions")
    if x.ndim == 5 and scope not in (Scope.ALL, Scope.CPU):
        raise _Unsupported("it is 3-D, which is replaced only in float models on cpu and opencl")
    _require_plain_floats(node)
    x_spec, w_spec, result_spec = params["dimension_numbers"]
    geometry = Geometry(
        _with_rows(params["window_strides"], 1),
        _with_rows([(int(before), int(after)) for before, after in params["padding"]], (0, 0)),
        _with_rows(params["rhs_dilation"], 1),
        _with_rows(params["lhs_dilation"], 1),
        params["feature_group_count"],
    )
    if _is_weight_gradient(node):
        return _weight_gradient(builder, node, geometry)

    _require_sharding(node, x_spec[0], None, result_spec[0])
    axes, absorbed = _image_axes(*x_spec), tuple[str, ...]()
    if unpadded := _without_padding(x, axes, geometry, producers):
        (x, axes, geometry), absorbed = unpadded, ("padding",)
    weights = builder.arrange(w, _weight_axes(*w_spec))
    window = weights.shape[:-2]
    if scope is Scope.CPU and geometry.rank == 2 and (order := find_patch_order(weights, geometry)):
        return _patches(builder, node, x, axes, window, geometry, order)
    is_exact = needs_exact_sums(params["precision"], weights)
    layer = Convolution(
        geometry,
        window,
        declared_dtype=node.output.dtype,
        absorbed=absorbed,
        is_exact=is_exact,
        precision=stated_precision(node),
    )
    operands = builder.arrange(x, axes), weights, None, None
    return _add_layer(builder, layer, operands, node.output, _image_axes(*result_spec))


def _is_weight_gradient(node: Node) -> bool:
    """Differentiating in the weights swaps the image's batch and channel axes.

    A model may itself keep its batch last. Its weights are then smaller than its result, and their
    axes are not in the image's order, as a cotangent's are.
    """
    w, (x_spec, w_spec, result_spec) = node.operands[1], node.params["dimension_numbers"]
    if node.params["batch_group_count"] > 1:
        return True
    if x_spec[0] < x_spec[1] or node.params["feature_group_count"] > 1 or w.known:
        return False
    taps = math.prod(w.shape[axis] for axis in w_spec[2:])
    return x_spec == w_spec or taps > math.prod(node.output.shape[axis] for axis in result_spec[2:])


def _patches(
    builder: Builder,
    node: Node,
    x: Value,
    axes: Axes,
    window: Shape,
    geometry: Geometry,
    order: str,
) -> Value:
    """Copies the windows of `x`, which `axes` make NHWC, in the layout that the result has."""
    result_spec = node.params["dimension_numbers"][2]
    letters, picks = ("chw", (0, 3, 1, 2)) if result_spec[1] == 1 else ("hwc", (0, 1, 2, 3))
    size, stride, dilation = ((a, b) for a, b in (window, geometry.stride, geometry.dilation))
    patching = Patching(size, stride, dilation, letters, order)
    widths = (0, 0), *geometry.padding, (0, 0)
    layer = Patches(patching, tuple(widths[axis] for axis in picks))
    image, result_axes = builder.arrange(x, compose(picks, axes)), _image_axes(*result_spec)
    return _add_layer(builder, layer, [image], node.output, compose(picks, result_axes))


def _without_padding(
    x: Value, axes: Axes, geometry: Geometry, producers: dict[Value, Node]
) -> tuple[Value, Axes, Geometry] | None:
    """If `x` is zero padding around an image: the image, and how to convolve that instead."""
    node = producers.get(x)
    while node and (step := rearrangement(node)) and node.operands[0].size == node.output.size:
        axes, node = compose(axes, step), producers.get(node.operands[0])
    if node is None or node.kind != "pad" or known_scalar(node.operands[1]) != 0:
        return None
    config = node.params["padding_config"]
    batch, *spatial, channels = ((0, 0, 0) if axis is None else config[axis] for axis in axes)
    if any((*batch, *channels)) or any(inner or min(ends) < 0 for *ends, inner in spatial):
        return None
    if any(any(entry) for axis, entry in enumerate(config) if axis not in axes):
        return None  # it shifts or crops an axis that is then dropped
    if max(geometry.input_dilation) > 1 or node.operands[0].size == 0:
        return None
    both = zip(geometry.padding, spatial, strict=True)
    padding = tuple((own[0] + added[0], own[1] + added[1]) for own, added in both)
    return node.operands[0], axes, geometry._replace(padding=padding)


def _weight_gradient(builder: Builder, node: Node, written: Geometry) -> Value:
    (x, cotangent), params = node.operands, node.params
    x_spec, cotangent_spec, result_spec = (
        (spec[1], spec[0], *spec[2:]) for spec in params["dimension_numbers"]
    )
    _require_sharding(node, x_spec[0], cotangent_spec[0], None)
    x = builder.arrange(x, _image_axes(*x_spec))
    cotangent = builder.arrange(cotangent, _image_axes(*cotangent_spec))
    axes = _weight_axes(*result_spec)
    window = arranged_type(node.output, axes)[0][:-2]

    # The forward convolution must reach exactly as far as the cotangent, so trim what is unused.
    padding = []
    for axis, spread in enumerate(written.spread(x.shape[1:-1])):
        reach = (window[axis] - 1) * written.stride[axis]
        reach += (cotangent.shape[1 + axis] - 1) * written.dilation[axis] + 1
        before = written.padding[axis][0]
        padding.append((before, reach - spread - before))
    geometry = written._replace(
        stride=written.dilation,
        dilation=written.stride,
        padding=tuple(padding),
        groups=params["batch_group_count"],
    )
    layer = WeightGradient(geometry, window, stated_precision(node))
    return _add_layer(builder, layer, (x, cotangent), node.output, axes)


def has_matrix(product: Node) -> bool:
    """Whether a `dot_general` multiplies rows by one matrix."""
    (contracted, _), (batched, _) = product.params["dimension_numbers"]
    return not batched and len(contracted) == 1 and any(x.ndim == 2 for x in product.operands)


def is_dense_layer(product: Node) -> bool:
    """Whether a `dot_general` has a name in calibrations, so that no other layer may take it."""
    pairs = product.operands, product.operands[::-1]
    return has_matrix(product) and any(w.ndim == 2 and (w.known or x.ndim > 2) for w, x in pairs)


def _swaps_two_axes(node: Node) -> bool:
    return node.kind == "transpose" and rearrangement(node) == (1, 0)


def _dense(builder: Builder, node: Node, producers: dict[Value, Node], scope: Scope) -> Value:
    contracted = node.params["dimension_numbers"][0]
    matrices = [side for side in (1, 0) if node.operands[side].ndim == 2]
    if not has_matrix(node):
        raise _Unsupported("it is not a product with one matrix of weights")
    _require_plain_floats(node)
    side = next((side for side in matrices if node.operands[side].known), matrices[0])
    are_traced_matrices = not node.operands[side].known and node.operands[1 - side].ndim <= 2
    if are_traced_matrices and scope is Scope.CPU:
        side = max(matrices, key=lambda side: node.operands[side].size)
    w, x = node.operands[side], node.operands[1 - side]
    (x_axis,), (w_axis,) = contracted[1 - side], contracted[side]
    has_few_rows = x.size <= _FEW_ROWS * x.shape[x_axis] and w.size >= _LARGE_WEIGHTS
    if are_traced_matrices and not (scope is Scope.ALL or (scope is Scope.CPU and has_few_rows)):
        raise _Unsupported("XLA is as fast unless the weights are closed over")

    rows = [axis for axis in range(x.ndim) if axis != x_axis]
    result_rows = [i + (side == 0) for i in range(len(rows))]
    first_rows = (rows[0], result_rows[0]) if rows else (None, None)
    batch_axes = (None, first_rows[0]) if side == 0 else (first_rows[0], None)
    _require_sharding(node, *batch_axes, first_rows[1])

    def as_pixels(axes: list[int], channels: int) -> Axes:
        return (*axes[:1], *[None] * (3 - len(axes)), *axes[1:], channels)

    pixels = builder.arrange(x, as_pixels(rows, x_axis))
    axes = as_pixels(result_rows, 0 if side == 0 else len(rows))
    while not w.known and (maker := producers.get(w)) and _swaps_two_axes(maker):
        w, w_axis = maker.operands[0], 1 - w_axis
    if scope is Scope.CPU and not w.known and (has_few_rows or w_axis == 1):
        # It keeps the name that a calibration would give it, if it would give one.
        product = Product(
            w_axis == 1, "product" if are_traced_matrices else "dense", stated_precision(node)
        )
        operands = pixels, builder.arrange(w, (None, None, 0, 1))
        return _add_layer(builder, product, operands, node.output, axes)
    weights = builder.arrange(w, (None, None, w_axis, 1 - w_axis))
    layer = Convolution(
        Geometry(),
        (1, 1),
        is_dense=True,
        declared_dtype=node.output.dtype,
        precision=stated_precision(node),
    )
    return _add_layer(builder, layer, (pixels, weights, None, None), node.output, axes)
