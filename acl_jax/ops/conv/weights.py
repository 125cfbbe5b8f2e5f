"""Weights: traced, known while tracing, or packed beforehand by `prepare`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from acl_jax.core.invocation import Constant
from acl_jax.errors import ValidationError
from acl_jax.ops.operands import parse_floats
from acl_jax.tensor.quantization import QTensor, select_channels
from acl_jax.tensor.view import unpack

Weights = jax.Array | Constant
NOT_AN_ARRAY = (
    "weights from acl.prepare are only for acl's own layers, such as acl.conv2d. For a Flax or any "
    "other model, close over the plain weights, which packs them once: "
    "acl.accelerate(lambda x: model.apply(variables, x))"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """What `prepare` returns. `weights` is HWIO, for back ends that cannot use `packed`."""

    weights: Any
    packed: Any
    operator: str = dataclasses.field(metadata={"static": True})
    groups: int = dataclasses.field(metadata={"static": True})
    packing: Hashable = dataclasses.field(metadata={"static": True})
    is_exact: bool = dataclasses.field(default=False, metadata={"static": True})  # no Winograd

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise ValidationError(NOT_AN_ARRAY)


def parse_weights(name: str, value: object) -> Weights:
    """Float weights: a `Constant` if they are known while tracing, so that they are packed once."""
    if isinstance(value, Constant):
        return value
    if isinstance(value, np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating):
        return Constant.of(np.asarray(value, jax.dtypes.canonicalize_dtype(value.dtype)))
    return constant_if_known(name, parse_floats(name, value))


def parse_quantized_weights(name: str, value: object) -> QTensor:
    """8-bit weights: a `QTensor` whose values are a `Constant` if they are known while tracing."""
    quantization = getattr(value, "quantization", None)
    if quantization is None:
        raise ValidationError(f"{name} must be a QTensor, since x is one; acl.quantize makes it")
    if quantization.dtype.itemsize != 1 or quantization.axis not in (None, -1):
        raise ValidationError(
            f"{name} must be quantized to int8 or uint8, with one scale or with one for each "
            f"filter along its last axis; got {quantization}"
        )
    return QTensor(constant_if_known(name, value), quantization)


def constant_if_known(name: str, value: object) -> Weights:
    """The stored values of any tensor, as a `Constant` if they are known while tracing."""
    stored = value.values if isinstance(value, QTensor) else value
    if isinstance(stored, Constant):
        return stored
    if isinstance(stored, np.ndarray):
        return Constant.of(stored)
    array = unpack(name, value).dense()
    at_hand = not isinstance(array, jax.core.Tracer) and array.is_fully_addressable
    return Constant.of(array) if at_hand else array


def rearrange(weights: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to the values of `weights`; for a `Constant`, only when it is loaded.

    `function` may use only methods common to NumPy and JAX. The last axis of a `QTensor` must stay
    last. If it grows, its scales repeat.
    """
    if isinstance(weights, QTensor):
        values, quantization = rearrange(weights.values, function), weights.quantization
        if quantization.axis is not None and values.shape[-1] != weights.shape[-1]:
            repeated = np.arange(values.shape[-1]) % weights.shape[-1]
            quantization = select_channels(quantization, repeated)
        return QTensor(values, quantization)
    if not isinstance(weights, Constant):
        return function(weights)
    result = jax.eval_shape(function, jax.ShapeDtypeStruct(weights.shape, weights.dtype))
    return Constant(result.shape, result.dtype, lambda: function(np.asarray(weights.load())))


def with_dtype(weights: Weights, dtype: DTypeLike) -> Weights:
    return weights if weights.dtype == dtype else rearrange(weights, lambda w: w.astype(dtype))
