"""Quantized tensors: integers that stand for `scale * (stored - zero_point)`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import data_type, integer, is_sequence, real, require_static

_STORAGE = ("int8", "uint8", "int16", "uint16", "int32")
_FLOAT32 = np.finfo(np.float32)


def _parse_scale(value: object) -> float:
    scale = real("scale", value, positive=True)
    if not float(_FLOAT32.tiny) <= scale <= float(_FLOAT32.max):
        raise ValidationError(f"scale must be a normal float32 number, got {scale}")
    return float(np.float32(scale))


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class QuantizationInfo:
    """How stored integers map to real values. Static and hashable.

    With `axis`, `scale` holds one entry per channel along it, and `zero_point` may too. A
    `QTensor` keeps the axis counted from the end, so that adding batch axes does not move it.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    dtype: np.dtype
    axis: int | None

    def __init__(
        self, scale: Any, zero_point: Any = 0, dtype: Any = jnp.int8, axis: int | None = None
    ) -> None:
        storage = data_type("dtype", dtype)
        if storage.name not in _STORAGE:
            raise ValidationError(f"dtype must be one of {', '.join(_STORAGE)}; got {storage}")
        require_static("scale", scale)
        require_static("zero_point", zero_point)
        if is_sequence(scale) != (axis is not None):
            raise ValidationError(
                "per-channel quantization takes a sequence of scales and an axis, per-tensor "
                f"quantization one scale and no axis; got scale={scale!r}, axis={axis!r}"
            )
        scales = tuple(map(_parse_scale, _entries(scale)))
        zeros = tuple(integer("zero_point", zero) for zero in _entries(zero_point))
        if len(zeros) not in (1, len(scales)):
            raise ValidationError(f"got {len(zeros)} zero points for {len(scales)} scales")
        limits = np.iinfo(storage)
        if any(not limits.min <= zero <= limits.max for zero in zeros):
            raise ValidationError(
                f"zero_point must lie in [{limits.min}, {limits.max}] for {storage}, "
                f"got {zero_point!r}"
            )
        vars(self).update(
            scale=scales[0] if axis is None else scales,
            zero_point=zeros[0] if len(set(zeros)) == 1 else zeros,
            dtype=storage,
            axis=None if axis is None else integer("axis", axis),
        )

    @classmethod
    def fixed_point(cls, position: int, dtype: Any = jnp.int8) -> QuantizationInfo:
        """ACL's QS8 (int8) and QS16 (int16): the real value is `stored / 2**position`."""
        storage = data_type("dtype", dtype)
        if storage.name not in ("int8", "int16"):
            raise ValidationError(f"fixed point needs dtype int8 or int16, got {storage}")
        bits = 8 * storage.itemsize
        if not 0 <= integer("position", position) < bits:
            raise ValidationError(
                f"position must lie in [0, {bits - 1}] for {storage}, got {position}"
            )
        return cls(2.0 ** -int(position), 0, storage)

    @property
    def fixed_point_position(self) -> int | None:
        """The `position` that `fixed_point` would take to make this, if there is one."""
        if self.dtype.name in ("int8", "int16") and self.zero_point == 0:
            for position in range(8 * self.dtype.itemsize):
                if self.scale == 2.0**-position:
                    return position
        return None

    def __repr__(self) -> str:
        if not isinstance(self.scale, tuple):
            return f"QuantizationInfo({self.scale:.9g}, {self.zero_point}, {self.dtype})"
        return f"QuantizationInfo(<{len(self.scale)} scales>, {self.dtype}, axis={self.axis})"


def _entries(value: Any) -> Sequence[Any]:
    if not is_sequence(value):
        return [value]
    return value if isinstance(value, (tuple, list)) else np.asarray(value).tolist()


def require_quantization(name: str, value: object) -> QuantizationInfo:
    if not isinstance(value, QuantizationInfo):
        raise ValidationError(f"{name} must be an acl.QuantizationInfo, got {value!r}")
    return value


def fit_to_shape(quantization: QuantizationInfo, shape: Sequence[int]) -> QuantizationInfo:
    """Checks per-channel scales against `shape`, and counts their axis from the end."""
    axis, scale = quantization.axis, quantization.scale
    if axis is None or not isinstance(scale, tuple):
        return quantization
    if not -len(shape) <= axis < len(shape):
        raise ValidationError(f"quantization axis {axis} is outside shape {tuple(shape)}")
    if shape[axis] != len(scale):
        raise ValidationError(
            f"quantization has {len(scale)} scales, but axis {axis} of shape {tuple(shape)} "
            f"has {shape[axis]} channels"
        )
    return quantization if axis < 0 else with_axis(quantization, axis - len(shape))


def with_axis(quantization: QuantizationInfo, axis: int) -> QuantizationInfo:
    return QuantizationInfo(quantization.scale, quantization.zero_point, quantization.dtype, axis)


def select_channels(
    quantization: QuantizationInfo, channels: slice | np.ndarray
) -> QuantizationInfo:
    """The per-channel quantization of the channels that a slice or an index array picks."""
    scale = np.asarray(quantization.scale)
    zero_point = np.broadcast_to(quantization.zero_point, scale.shape)
    return QuantizationInfo(
        scale[channels], zero_point[channels], quantization.dtype, quantization.axis
    )


def parameters(quantization: QuantizationInfo) -> tuple[np.ndarray, np.ndarray]:
    """Float32 scales and int32 zero points that broadcast, once `fit_to_shape` has run."""
    scale = np.asarray(quantization.scale, np.float32)
    zero_point = np.asarray(quantization.zero_point, np.int32)
    if quantization.axis is None:
        return scale, zero_point
    shape = (-1,) + (1,) * (-quantization.axis - 1)
    return scale.reshape(shape), zero_point.reshape(shape if zero_point.ndim else ())


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class QTensor:
    """Stored integers with their quantization. A pytree whose one leaf is `values`."""

    values: Any
    quantization: QuantizationInfo

    def __init__(self, values: Any, quantization: QuantizationInfo) -> None:
        require_quantization("quantization", quantization)
        if not hasattr(values, "dtype"):
            values = _parse_integers(values, quantization.dtype)
        if values.dtype != quantization.dtype:
            raise ValidationError(
                f"QTensor: values are {values.dtype}, but the quantization is for "
                f"{quantization.dtype}; acl.quantize converts real values"
            )
        vars(self).update(values=values, quantization=fit_to_shape(quantization, values.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.quantization.dtype

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a QTensor is not an array; take its .values, or acl.dequantize it")

    def tree_flatten(self) -> tuple[tuple[Any], QuantizationInfo]:
        return (self.values,), self.quantization

    @classmethod
    def tree_unflatten(cls, quantization: QuantizationInfo, leaves: tuple[Any]) -> QTensor:
        tensor = object.__new__(cls)  # JAX also puts placeholders in the leaves
        vars(tensor).update(values=leaves[0], quantization=quantization)
        return tensor


def _parse_integers(values: object, dtype: np.dtype) -> jax.Array:
    given = np.asarray(values)
    if given.dtype.kind not in "iu" or np.any(given != given.astype(dtype)):
        raise ValidationError(f"QTensor: values must be integers that fit in {dtype}")
    return jnp.asarray(given.astype(dtype))
