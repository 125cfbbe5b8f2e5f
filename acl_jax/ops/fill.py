"""The constant that an operator writes where it has no input."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from acl_jax.errors import ValidationError
from acl_jax.ops.quantized.quantize import quantize_values
from acl_jax.tensor.arguments import is_traced
from acl_jax.tensor.arrays import AnyArray
from acl_jax.tensor.quantization import QuantizationInfo, parameters
from acl_jax.tensor.view import Parts


def fill_scalar(fill: bytes, dtype: DTypeLike) -> np.ndarray:
    """The value of a `fill` option, which is kept as bytes so that no float ever carries it."""
    return np.frombuffer(fill, dtype).reshape(()) if fill else np.zeros((), dtype)


def as_fill(stored: AnyArray) -> bytes | None:
    """Packs stored values as a `fill` option, or gives None if they are traced or differ.

    A value whose bits are all zero is the empty string.
    """
    if is_traced(stored):
        return None
    distinct = {value.tobytes() for value in np.asarray(stored).reshape(-1)} or {b""}
    if len(distinct) > 1:
        return None
    fill = distinct.pop()
    return fill if any(fill) else b""


def zero_fill(quantization: QuantizationInfo | None) -> bytes:
    """The `fill` option that stands for real zero."""
    if quantization is None:
        return b""
    fill = as_fill(parameters(quantization)[1].astype(quantization.dtype))
    if fill is None:
        raise ValidationError("x has a zero point per channel; this operator needs a single one")
    return fill


def parse_constants(value: object) -> AnyArray:
    """`constant_values` as a NumPy array, or as a JAX array if it is traced."""
    try:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
        raise ValidationError(f"constant_values must be numbers, got {value!r}")
    return array


def encode_constant(value: Any, x: Parts) -> AnyArray:
    """Converts a real constant to what `x` stores: a scalar, or a value for each channel."""
    if is_traced(value):
        return quantize_values(value, x.quantization) if x.quantization else value.astype(x.dtype)
    if np.iscomplexobj(value) and not jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ValidationError(f"constant_values is complex, but x is {x.dtype}")
    if x.quantization is not None:
        return _quantize_constant(np.float32(value), x.quantization)
    if jnp.issubdtype(x.dtype, jnp.integer):
        limits = jnp.iinfo(x.dtype)
        if not limits.min - 1 < value.item() < limits.max + 1:
            raise ValidationError(
                f"constant_values {value} does not fit in {x.dtype}, "
                f"which holds {limits.min} to {limits.max}"
            )
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(x.dtype)


def _quantize_constant(value: np.float32, quantization: QuantizationInfo) -> np.ndarray:
    with jax.ensure_compile_time_eval(), jax.default_device(jax.local_devices()[0]):
        return np.asarray(quantize_values(jnp.asarray(value), quantization))
