"""Activations of 8-bit tensors: a table of 256 results, made while tracing."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.ops.activation import Activation, apply_activation
from acl_jax.ops.quantized.quantize import dequantize_values, quantize_values
from acl_jax.tensor.quantization import QuantizationInfo


def activate_quantized(
    values: jax.Array,
    function: Activation | None,
    source: QuantizationInfo,
    target: QuantizationInfo,
    backend: str | Choice | None,
) -> jax.Array:
    """Computes `quantize(function(dequantize(values)))`.

    It is a lookup in a table of 256 bytes if both sides are 8-bit with a single scale.
    """
    if any(q.axis is not None or q.dtype.itemsize > 1 for q in (source, target)):
        return _compute(values, function, source, target)
    table = _build_table(function, source, target)
    result: jax.Array = _lookup.bind(values, backend=backend, table=table, dtype=target.dtype)
    return result


def _compute(
    values: jax.Array,
    function: Activation | None,
    source: QuantizationInfo,
    target: QuantizationInfo,
) -> jax.Array:
    return quantize_values(apply_activation(dequantize_values(values, source), function), target)


@functools.lru_cache(maxsize=256)
def _build_table(
    function: Activation | None, source: QuantizationInfo, target: QuantizationInfo
) -> bytes:
    """The result for each of the 256 bit patterns of an input."""
    patterns = np.arange(256, dtype=np.uint8).view(source.dtype)
    compute = jax.jit(lambda values: _compute(values, function, source, target))
    with jax.core.eval_context():
        return np.asarray(compute(patterns)).tobytes()


def _definition(x: jax.Array, *, table: bytes, dtype: np.dtype) -> jax.Array:
    return jnp.asarray(np.frombuffer(table, dtype))[x.astype(jnp.int32) & 0xFF]


_lookup = Operator(
    "lookup", lambda x, *, table, dtype: Struct(x.shape, dtype), _definition, Batch("*->*", 0)
)
