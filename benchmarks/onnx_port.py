"""Ports an ONNX model to plain JAX, operator by operator, as one would port it from PyTorch.

Every contender then runs the same model with the same weights. Images stay channels-first, and
norms, softmax and attention are written out. Whatever does not depend on the input is a constant.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


def _sides(pads: list[int] | None, rank: int) -> list[tuple[int, int]]:
    pads = pads or [0] * 2 * rank
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _per_channel(vector: Any, x: Any) -> Any:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _conv(x, w, b=None, *, strides, dilations, group, pads=None, **_):
    y = lax.conv_general_dilated(
        x, w, strides, _sides(pads, x.ndim - 2), None, dilations, None, group
    )
    return y if b is None else y + _per_channel(b, y)


def _conv_transpose(x, w, b=None, *, strides, kernel_shape, pads=None, **_):
    sides = zip(kernel_shape, _sides(pads, x.ndim - 2), strict=True)
    padding = [(k - 1 - before, k - 1 - after) for k, (before, after) in sides]
    flipped = np.flip(w, range(2, x.ndim)).swapaxes(0, 1)
    y = lax.conv_general_dilated(x, flipped, [1] * (x.ndim - 2), padding, strides)
    return y if b is None else y + _per_channel(b, y)


def _pool(start, reduce, x, *, kernel_shape, strides, pads=None, **_):
    padding = [(0, 0), (0, 0), *_sides(pads, x.ndim - 2)]
    return lax.reduce_window(x, start, reduce, (1, 1, *kernel_shape), (1, 1, *strides), padding)


def _standardize(x, axes, epsilon):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(x.var(axes, keepdims=True) + epsilon)


def _instance_norm(x, gamma, beta, *, epsilon):
    normal = _standardize(x, tuple(range(2, x.ndim)), epsilon)
    if np.all(gamma == 1) and not np.any(beta):  # the exporter's spelling of a group norm
        return normal
    return normal * _per_channel(gamma, x) + _per_channel(beta, x)


def _batch_norm(x, gamma, beta, mean, variance, *, epsilon, **_):
    scale = gamma / np.sqrt(variance + epsilon)
    return (x - _per_channel(mean, x)) * _per_channel(scale, x) + _per_channel(beta, x)


def _slice(x, starts, ends, axes=None, steps=None):
    box = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        box[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(box)]


def _gather(x, indices, axis=0):
    return (
        lax.index_in_dim(x, int(indices), axis, False)
        if indices.ndim == 0
        else jnp.take(x, indices, axis)
    )


def _resize(x, _, scales, sizes=None, *, mode, **__):
    shape = sizes if sizes is not None else np.multiply(x.shape, scales).astype(int)
    return jax.image.resize(x, tuple(map(int, shape)), mode.decode())


def _pad(x, pads, value=None, **_):
    widths = _sides(pads.tolist(), x.ndim)
    return jnp.pad(x, widths, constant_values=0 if value is None else value) if np.any(pads) else x


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "MatMul": jnp.matmul,
    "Identity": lambda x: x,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "Tanh": jnp.tanh,
    "Erf": lax.erf,
    "IsNaN": jnp.isnan,
    "Where": jnp.where,
    "Clip": jnp.clip,
    "HardSwish": jax.nn.hard_swish,
    "HardSigmoid": lambda x, **_: jax.nn.hard_sigmoid(x),
    "LeakyRelu": lambda x, alpha: jax.nn.leaky_relu(x, alpha),
    "Softmax": jax.nn.softmax,
    "Cast": lambda x, to: x.astype(helper.tensor_dtype_to_np_dtype(to)),
    "Gemm": lambda x, w, b, transB=0, **_: x @ (w.T if transB else w) + b,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": functools.partial(_pool, -np.inf, lax.max),
    "AveragePool": lambda x, **k: _pool(0.0, lax.add, x, **k) / math.prod(k["kernel_shape"]),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "ReduceMean": lambda x, axes, keepdims: x.mean(axes, keepdims=bool(keepdims)),
    "LayerNormalization": lambda x, g, b, epsilon, axis: _standardize(x, axis, epsilon) * g + b,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Flatten": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), -1),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, axes.tolist()),
    "Squeeze": lambda x, axes: jnp.squeeze(x, axes.tolist()),
    "Expand": lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Concat": lambda *parts, axis: jnp.concatenate(parts, axis),
    "Split": lambda x, sizes, axis: jnp.split(x, np.cumsum(sizes)[:-1], axis),
    "Slice": _slice,
    "Gather": _gather,
    "Resize": _resize,
    "Pad": _pad,
}


def port(serialized: bytes) -> Callable[[jax.Array], jax.Array]:
    """The function from the model's one input to its first output."""
    model = onnx.load_from_string(serialized)
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    opsets = {each.domain: each.version for each in model.opset_import}

    def run(x: jax.Array) -> jax.Array:
        values = {"": None, model.graph.input[0].name: x}
        for node in model.graph.node:
            if node.output[0] in constants:
                continue
            operands = [
                constants[name] if name in constants else values[name] for name in node.input
            ]
            if node.op_type == "Shape":
                constants[node.output[0]] = np.array(operands[0].shape, np.int64)
            elif all(name in constants or not name for name in node.input):
                given = dict(zip(node.input, operands, strict=True))
                results = ReferenceEvaluator(node, opsets=opsets).run(None, given)
                constants.update(zip(node.output, results, strict=True))
            else:
                options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
                results = _OPERATORS[node.op_type](*operands, **options)
                values.update(zip(node.output, jax.tree.leaves(results), strict=True))
        return values[model.graph.output[0].name]

    return run
