"""Checks of tensor arguments, and the handling of `out=`, that several operators share."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import is_traced
from acl_jax.tensor.arrays import AnyArray
from acl_jax.tensor.layout import channel_axis
from acl_jax.tensor.quantization import QuantizationInfo
from acl_jax.tensor.view import Parts, SubTensor, Tensor, unpack, with_quantization


def parse_out(out: object, quantization: QuantizationInfo | None) -> Parts | None:
    """Checks that `out` is None or a view with the result's `quantization`, and unpacks it."""
    if out is None:
        return None
    if not isinstance(out, SubTensor):
        raise ValidationError(f"out must be a view from acl.sub_tensor, got {type(out).__name__}")
    parts = unpack("out", out)
    if parts.quantization != quantization:
        raise ValidationError(
            f"out has quantization {parts.quantization}, but the result has {quantization}"
        )
    return parts


def wrap_result(
    values: jax.Array, quantization: QuantizationInfo | None, out: Parts | None
) -> Tensor:
    """Attaches the quantization to `values`, which with `out` are the whole of its parent."""
    return out.as_parent(values) if out else with_quantization(values, quantization)


def write_out(values: jax.Array, out: Parts | None) -> jax.Array:
    """Copies `values` into the view `out` and returns its parent, as `Operator.bind` does.

    Without `out`, it returns `values`.
    """
    if out is None:
        return values
    out.require_room_for(values)
    return out.cutout.write(out.array, values) if out.cutout else values


def require_real(name: str, dtype: np.dtype) -> None:
    if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise ValidationError(f"{name} must be floats or integers, got {dtype}")


def require_scales_on_channels(x: Parts, layout: str) -> None:
    if x.quantization is not None and x.quantization.axis not in (None, channel_axis(layout)):
        raise ValidationError(
            f"x has scales along axis {x.quantization.axis}, but the channels of an {layout} "
            f"image are axis {channel_axis(layout)}"
        )


def parse_floats(name: str, value: object) -> Parts:
    """Unpacks a tensor argument that must hold floats."""
    parts = unpack(name, value)
    if not jnp.issubdtype(parts.dtype, jnp.floating):
        kind = "a QTensor of " * (parts.quantization is not None)
        raise ValidationError(f"{name} must hold floats, got {kind}{parts.dtype}")
    return parts


def accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def parse_int32(name: str, value: object) -> AnyArray:
    """Integers as int32: a NumPy array unless they came as a JAX array or a view."""
    if isinstance(value, (int, list, tuple, np.ndarray, np.generic)) and not is_traced(value):
        given = np.asarray(value)
        if given.dtype.kind not in "iu" or np.any(given != given.astype(np.int32)):
            raise ValidationError(
                f"{name} must hold integers that fit in int32, got {given.dtype} values"
            )
        return given.astype(np.int32)
    values = unpack(name, value).dense()
    if not jnp.issubdtype(values.dtype, jnp.signedinteger):
        raise ValidationError(f"{name} must hold int32 values, got {values.dtype}")
    return values if values.dtype == np.int32 else values.astype(np.int32)
