"""ACL's output stages, from int32 sums to narrow integers, in 32-bit `lax` that XLA fuses."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.errors import ValidationError
from acl_jax.ops.operands import parse_int32
from acl_jax.ops.rounding import multiply_unfused
from acl_jax.regions.plain import plain_lax
from acl_jax.tensor.arguments import data_type, entry_point, integer, integers, is_traced, one_of
from acl_jax.tensor.arrays import AnyArray
from acl_jax.tensor.output_stage import OutputStage

_INT32 = np.iinfo(np.int32)
_STAGES = ("fixed_point", "integer")
_ALIASES = {"quantize_down_fixedpoint": "fixed_point", "quantize_down": "integer"}
_RESULTS = ("int8", "uint8", "int16", "uint16")


@entry_point
@plain_lax
def requantize(
    acc: Any,
    multiplier: Any,
    shift: Any,
    *,
    bias: Any = None,
    zero_point: int = 0,
    dtype: Any = jnp.int8,
    bounds: tuple[int, int] | None = None,
    stage: str = "fixed_point",
    backend: str | None = None,
) -> jax.Array:
    """Scales int32 sums down to `dtype`, as ACL does, and clips them to `bounds`.

    With `v = acc + bias`, the stages are:

        fixed_point   v * multiplier / 2**31, with ties rounded up; that over 2**shift, with ties
                      rounded away from zero; plus zero_point. A negative shift moves v left first.
        integer       ((v + zero_point) * multiplier) >> shift, in int32

    `multiplier` and `shift` are single integers, or like `bias` have one entry for each channel
    of the last axis. Known shifts lie in [-31, 62], or [0, 31] for the integer stage.
    """
    sums, result = jnp.asarray(parse_int32("acc", acc)), data_type("dtype", dtype)
    is_fixed_point = one_of("stage", stage, _STAGES, _ALIASES) == "fixed_point"
    if result.name not in _RESULTS:
        raise ValidationError(f"dtype must be one of {', '.join(_RESULTS)}; got {result}")
    low, high = _parse_bounds(bounds, result)
    offset = integer("zero_point", zero_point)
    if abs(offset) > (1 << 30 if is_fixed_point else _INT32.max):
        raise ValidationError(f"zero_point is too large for 32-bit arithmetic, got {offset}")

    factors = _parse_per_channel("multiplier", multiplier, sums.shape)
    shifts = _parse_per_channel("shift", shift, sums.shape)
    least, most = (-31, 62) if is_fixed_point else (0, 31)
    if not is_traced(shifts) and np.any((np.asarray(shifts) < least) | (np.asarray(shifts) > most)):
        raise ValidationError(f"shift must lie in [{least}, {most}] for this stage, got {shift}")
    factors, shifts = (jnp.broadcast_to(values, sums.shape) for values in (factors, shifts))
    if bias is not None:
        sums += jnp.broadcast_to(_parse_per_channel("bias", bias, sums.shape), sums.shape)
    if not is_fixed_point:
        return jnp.clip((sums + offset) * factors >> shifts, low, high).astype(result)
    steps = _scale_fixed_point(sums, factors, shifts)
    return (jnp.clip(steps, low - offset, high - offset) + offset).astype(result)


def apply_stage(stage: OutputStage, sums: jax.Array, residual: jax.Array | None) -> jax.Array:
    """Turns int32 sums into a layer's result, by the formulas in `OutputStage`."""
    if stage.kind == "sums":
        return sums
    if stage.kind == "fixed_point":
        numbers = (jnp.broadcast_to(n, sums.shape) for n in stage.multipliers_and_shifts())
        steps = jnp.clip(_scale_fixed_point(sums, *numbers), stage.low, stage.high)
        return (steps + stage.zero_point).astype(stage.dtype)
    real = multiply_unfused(sums, stage.scales)
    if residual is not None:
        centred = residual.astype(jnp.int32) - stage.residual_zero_point
        real += multiply_unfused(centred, stage.residual_scale)
    real = jnp.clip(real, stage.low, stage.high)
    return (
        real if stage.kind == "real" else (jnp.round(real) + stage.zero_point).astype(stage.dtype)
    )


def _scale_fixed_point(sums: jax.Array, multipliers: jax.Array, shifts: jax.Array) -> jax.Array:
    """Scales by `multipliers * 2**(-31 - shifts)`, with ACL's two roundings."""
    scaled = _doubled_high_half(sums << jnp.maximum(-shifts, 0), multipliers)
    right = jnp.maximum(shifts, 0).astype(jnp.uint32)
    half = jnp.uint32(1) << right >> 1
    size = ((jnp.abs(scaled).astype(jnp.uint32) + half) >> right).astype(jnp.int32)
    return jnp.where(scaled < 0, -size, size)


def _doubled_high_half(a: jax.Array, b: jax.Array) -> jax.Array:
    """`(a * b + 2**30) >> 31`, saturated. It is built from 16-bit digits, for want of int64."""
    (a_high, a_low), (b_high, b_low) = ((v >> 16, v & 0xFFFF) for v in (a, b))
    first = a_high * b_low + jax.lax.shift_right_logical(a_low * b_low, jnp.int32(16))
    second = a_low * b_high + (first & 0xFFFF)
    high = a_high * b_high + (first >> 16) + (second >> 16)
    rounded = 2 * high + (((second & 0xFFFF) + (1 << 14)) >> 15)
    return jnp.where((a == _INT32.min) & (b == _INT32.min), _INT32.max, rounded)


def _parse_per_channel(name: str, value: object, shape: tuple[int, ...]) -> AnyArray:
    values = parse_int32(name, value)
    if values.shape not in ((), shape[-1:]):
        raise ValidationError(
            f"{name} must be one integer or have shape {shape[-1:]}, the last axis of acc; "
            f"got shape {values.shape}"
        )
    return values


def _parse_bounds(bounds: object, dtype: np.dtype) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    given = (limits.min, limits.max) if bounds is None else integers("bounds", bounds)
    if len(given) != 2 or given[0] > given[1]:
        raise ValidationError(f"bounds must be (lowest, highest), got {bounds!r}")
    low, high = (min(max(bound, limits.min), limits.max) for bound in given)
    return low, high
