"""Each StableHLO operation that has no body, in `lax`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from acl_jax.device.module import attribute, type_of

Function = Callable[..., Any]

_SAME_NAME = (
    *("abs", "cbrt", "ceil", "floor", "imag", "is_finite", "log", "log2", "logistic", "real"),
    *("rsqrt", "sign", "sqrt", "tan", "tanh", "exp2"),
)
# These may be given operands that have not been broadcast yet.
BROADCASTING: dict[str, Function] = {
    **{name: getattr(lax, name) for name in _SAME_NAME if hasattr(lax, name)},
    "add": lambda a, b: lax.bitwise_or(a, b) if a.dtype == bool else lax.add(a, b),
    "multiply": lambda a, b: lax.bitwise_and(a, b) if a.dtype == bool else lax.mul(a, b),
    **{"subtract": lax.sub, "divide": lax.div, "remainder": lax.rem, "power": lax.pow},
    **{"maximum": lax.max, "minimum": lax.min, "negate": lax.neg, "atan2": lax.atan2},
    **{"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor},
    **{"not": lax.bitwise_not, "popcnt": lax.population_count, "count_leading_zeros": lax.clz},
    **{"shift_left": lax.shift_left, "shift_right_logical": lax.shift_right_logical},
    **{"shift_right_arithmetic": lax.shift_right_arithmetic, "complex": lax.complex},
    **{"exponential": lax.exp, "exponential_minus_one": lax.expm1, "log_plus_one": lax.log1p},
    **{"cosine": lax.cos, "sine": lax.sin, "round_nearest_afz": lax.round},
    "round_nearest_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
}
# On one device, these give back their operands.
_IDENTITIES = (
    *("optimization_barrier", "sharding_constraint", "reshard", "unrealized_conversion_cast"),
    *("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_broadcast"),
)


def _shape(op: ir.Operation) -> tuple[int, ...]:
    return type_of(op.results[0]).shape


def _dtype(op: ir.Operation) -> np.dtype:
    return type_of(op.results[0]).dtype


def zeros(op: ir.Operation, *_: jax.Array) -> jax.Array:
    return lax.broadcast(np.zeros((), _dtype(op)), _shape(op))


def compare(op: ir.Operation, a: jax.Array, b: jax.Array) -> jax.Array:
    if "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"]):
        a, b = _in_total_order(a), _in_total_order(b)
    direction = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value
    result: jax.Array = getattr(lax, direction.lower())(a, b)
    return result


def _in_total_order(x: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _reduce_precision(op: ir.Operation, x: jax.Array) -> jax.Array:
    """Rounds to nearest even, and then overflows to infinity and underflows to zero."""
    exponent, mantissa = attribute(op, "exponent_bits"), attribute(op, "mantissa_bits")
    own = jnp.finfo(x.dtype)
    if x.dtype.itemsize not in (2, 4):
        return lax.reduce_precision(x, exponent, mantissa)
    bits = lax.bitcast_convert_type(x, f"u{x.dtype.itemsize}")
    number, sign = bits.dtype.type, bits & bits.dtype.type(1 << own.bits - 1)
    if (dropped := own.nmant - mantissa) > 0:
        bits += number((1 << dropped - 1) - 1) + (bits >> number(dropped) & number(1))
        bits &= ~number((1 << dropped) - 1)
    if exponent < own.nexp:
        field, bias = number((1 << own.nexp) - 1 << own.nmant), (1 << own.nexp - 1) - 1
        reach = (1 << exponent - 1) - 1
        is_small = bits & field <= number(bias - reach << own.nmant)
        bits = jnp.where(bits & field > number(bias + reach << own.nmant), sign | field, bits)
        bits = jnp.where(is_small, sign, bits)
    return jnp.where(jnp.isnan(x), x, lax.bitcast_convert_type(bits, x.dtype))


def _slice(op: ir.Operation, x: jax.Array) -> jax.Array:
    start, limit, steps = (attribute(op, n) for n in ("start_indices", "limit_indices", "strides"))
    return lax.slice(x, start, limit, steps if set(steps) - {1} else None)


def _pad(op: ir.Operation, x: jax.Array, fill: jax.Array) -> jax.Array:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    if not x.size:
        return lax.broadcast(fill, _shape(op))
    return lax.pad(x, fill, list(zip(*(attribute(op, name) for name in names), strict=True)))


def _gather(op: ir.Operation, x: jax.Array, indices: jax.Array) -> jax.Array:
    if not x.size:
        return zeros(op)
    given = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    numbers = lax.GatherDimensionNumbers(
        *(tuple(getattr(given, name)) for name in lax.GatherDimensionNumbers._fields)
    )
    indices = with_indices_last(indices, given.index_vector_dim)
    return lax.gather(x, indices, numbers, attribute(op, "slice_sizes"), mode="promise_in_bounds")


def with_indices_last(indices: jax.Array, axis: int) -> jax.Array:
    return indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)


def _product(op: ir.Operation, a: jax.Array, b: jax.Array) -> jax.Array:
    if not a.size:
        return zeros(op)
    given = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    summed = given.lhs_contracting_dimensions, given.rhs_contracting_dimensions
    batch = given.lhs_batching_dimensions, given.rhs_batching_dimensions
    return lax.dot_general(a, b, (summed, batch), preferred_element_type=_dtype(op))


def _convolution(op: ir.Operation, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if not (x.size and kernel.size):
        return zeros(op)
    at = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    features = at.kernel_output_feature_dimension, at.kernel_input_feature_dimension
    numbers = lax.ConvDimensionNumbers(
        (at.input_batch_dimension, at.input_feature_dimension, *at.input_spatial_dimensions),
        (*features, *at.kernel_spatial_dimensions),
        (at.output_batch_dimension, at.output_feature_dimension, *at.output_spatial_dimensions),
    )
    flips = zip(at.kernel_spatial_dimensions, attribute(op, "window_reversal", ()), strict=False)
    ones = (1,) * (x.ndim - 2)
    return lax.conv_general_dilated(
        x,
        lax.rev(kernel, [axis for axis, is_flipped in flips if is_flipped]),
        attribute(op, "window_strides", ones),
        attribute(op, "padding", ((0, 0),) * len(ones)),
        attribute(op, "lhs_dilation", ones),
        attribute(op, "rhs_dilation", ones),
        numbers,
        attribute(op, "feature_group_count"),
        attribute(op, "batch_group_count"),
        preferred_element_type=None if _dtype(op) == x.dtype else _dtype(op),
    )


def _fused(op: ir.Operation, a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    result: jax.Array = getattr(lax, "fma")(a, b, c)  # noqa: B009  (older JAX has none, nor emits it)
    return result


_as_given = {"allow_negative_indices": False}  # JAX has wrapped them already

# Each takes the operation and its operands.
OPERATIONS: dict[str, Function] = {
    **dict.fromkeys(_IDENTITIES, lambda op, *operands: operands),
    **dict.fromkeys(("partition_id", "replica_id"), zeros),
    "collective_permute": lambda op, x: x if attribute(op, "source_target_pairs") else zeros(op),
    "select": lambda op, *operands: lax.select(*operands),
    "clamp": lambda op, *operands: lax.clamp(*operands),
    "fma": _fused,
    "bitcast_convert": lambda op, x: lax.bitcast_convert_type(x, _dtype(op)),
    "reduce_precision": _reduce_precision,
    "iota": lambda op: lax.broadcasted_iota(
        _dtype(op), _shape(op), attribute(op, "iota_dimension")
    ),
    "reshape": lambda op, x: lax.reshape(x, _shape(op)),
    "transpose": lambda op, x: lax.transpose(x, attribute(op, "permutation")),
    "reverse": lambda op, x: lax.rev(x, attribute(op, "dimensions")),
    "concatenate": lambda op, *parts: lax.concatenate(
        [x for x in parts if x.size], attribute(op, "dimension")
    ),
    "slice": _slice,
    "pad": _pad,
    "dynamic_slice": lambda op, x, *at: lax.dynamic_slice(x, at, _shape(op), **_as_given),
    "dynamic_update_slice": lambda op, x, new, *at: (
        lax.dynamic_update_slice(x, new, at, **_as_given) if new.size else x
    ),
    "gather": _gather,
    "dot_general": _product,
    "convolution": _convolution,
}


def broadcasting(name: str, op: ir.Operation) -> Function | None:
    """The operation as a function of its operands alone, if it is one that broadcasts them."""
    if name == "convert":
        return functools.partial(lax.convert_element_type, new_dtype=_dtype(op))
    return functools.partial(compare, op) if name == "compare" else BROADCASTING.get(name)
