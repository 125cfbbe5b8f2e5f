"""ACL's tensor descriptors: where each element of a padded buffer, or of a view of one, lies."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import (
    Sides,
    data_type,
    dimensions,
    flag,
    integer,
    integers,
    one_of,
    sides,
)
from acl_jax.tensor.cutout import Cutout
from acl_jax.tensor.layout import parse_layout
from acl_jax.tensor.quantization import (
    QuantizationInfo,
    fit_to_shape,
    require_quantization,
    select_channels,
)

# ACL's formats: the dtype, and the number of channels interleaved in one element.
_FORMATS: dict[str, tuple[DTypeLike, int]] = {
    "U8": (np.uint8, 1),
    "U16": (np.uint16, 1),
    "S16": (np.int16, 1),
    "U32": (np.uint32, 1),
    "S32": (np.int32, 1),
    "BFLOAT16": (jnp.bfloat16, 1),
    "F16": (np.float16, 1),
    "F32": (np.float32, 1),
    "UV88": (np.uint8, 2),
    "YUYV422": (np.uint8, 2),
    "UYVY422": (np.uint8, 2),
    "RGB888": (np.uint8, 3),
    "RGBA8888": (np.uint8, 4),
}
_PLANAR_FORMATS = ("NV12", "NV21", "IYUV", "YUV444")


class ValidRegion(NamedTuple):
    """The box of elements that hold meaningful values."""

    anchor: tuple[int, ...]
    shape: tuple[int, ...]


class _Descriptor:
    """The methods that `TensorInfo` and `SubTensorInfo` share."""

    shape: tuple[int, ...]
    valid_region: ValidRegion

    @property
    def strides_in_bytes(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def offset_first_element_in_bytes(self) -> int:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def offset_element_in_bytes(self, index: Sequence[int]) -> int:
        """The element's offset from the buffer's start. Negative indices reach into the padding."""
        position = integers("index", index)
        if len(position) != self.ndim:
            raise ValidationError(f"index {position} needs one entry per axis of {self.shape}")
        terms = zip(position, self.strides_in_bytes, strict=True)
        return self.offset_first_element_in_bytes + sum(i * stride for i, stride in terms)

    def with_valid_region(self, anchor: Sequence[int], shape: Sequence[int]) -> Self:
        valid = ValidRegion(integers("anchor", anchor), dimensions("shape", shape))
        Cutout.inside(self.shape, *valid)
        return self._with(valid_region=valid)

    def _with(self, **changes: object) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def _all_valid(shape: tuple[int, ...]) -> ValidRegion:
    return ValidRegion((0,) * len(shape), shape)


@dataclasses.dataclass(frozen=True, init=False)
class TensorInfo(_Descriptor):
    """Describes a tensor without holding its values. Immutable: methods return new ones.

    `padding` surrounds each plane of the last two axes and describes a foreign buffer; JAX's own
    arrays are dense. `num_channels` counts components inside one element, not the C axis.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    layout: str | None
    quantization: QuantizationInfo | None
    padding: Sides
    num_channels: int
    format: str | None
    valid_region: ValidRegion

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        *,
        layout: str | None = None,
        quantization: QuantizationInfo | None = None,
        padding: Any = 0,
        num_channels: int = 1,
    ) -> None:
        sizes, storage = dimensions("shape", shape), data_type("dtype", dtype)
        if quantization is not None:
            quantization = fit_to_shape(require_quantization("quantization", quantization), sizes)
            if quantization.dtype != storage:
                raise ValidationError(
                    f"dtype is {storage}, but the quantization is for {quantization.dtype}"
                )
        vars(self).update(
            shape=sizes,
            dtype=storage,
            layout=None if layout is None else parse_layout(layout),
            quantization=quantization,
            padding=sides("padding", padding),
            num_channels=integer("num_channels", num_channels, 1),
            format=None,
            valid_region=_all_valid(sizes),
        )

    @classmethod
    def from_format(cls, shape: Sequence[int], format: str, *, padding: Any = 0) -> TensorInfo:
        """Describes an image in one of ACL's formats, such as `"RGB888"` or `"F32"`."""
        if isinstance(format, str) and format.upper() in _PLANAR_FORMATS:
            raise ValidationError(
                f"format {format} has several planes; describe each with a TensorInfo of its own"
            )
        name = one_of("format", format, tuple(_FORMATS))
        dtype, channels = _FORMATS[name]
        return cls(shape, dtype, padding=padding, num_channels=channels)._with(format=name)

    @property
    def element_size(self) -> int:
        return self.dtype.itemsize * self.num_channels

    @property
    def has_padding(self) -> bool:
        return self.padding != ((0, 0), (0, 0))

    @property
    def fixed_point_position(self) -> int | None:
        return None if self.quantization is None else self.quantization.fixed_point_position

    @property
    def _buffer_shape(self) -> tuple[int, ...]:
        *planes, height, width = (1,) * (2 - self.ndim) + self.shape
        return (*planes, height + sum(self.padding[0]), width + sum(self.padding[1]))

    @property
    def strides_in_bytes(self) -> tuple[int, ...]:
        buffer = self._buffer_shape
        axes = range(len(buffer) - self.ndim, len(buffer))
        return tuple(self.element_size * math.prod(buffer[axis + 1 :]) for axis in axes)

    @property
    def offset_first_element_in_bytes(self) -> int:
        (top, _), (left, _) = self.padding
        return (top * self._buffer_shape[-1] + left) * self.element_size

    @property
    def total_size(self) -> int:
        """Bytes in the buffer, padding included."""
        return 0 if 0 in self.shape else math.prod(self._buffer_shape) * self.element_size

    def extend_padding(self, padding: Any) -> TensorInfo:
        """Gives each side the larger of its present and its requested padding."""
        larger = np.maximum(self.padding, sides("padding", padding))
        return self._with(padding=sides("padding", larger))

    def auto_padding(self) -> TensorInfo:
        """Pads as ACL does to suit any kernel: 4 on each side, and 32 more on the right."""
        rows = 4 if self.ndim > 1 else 0
        return self.extend_padding(((rows, rows), (4, 36)))

    def reset_padding(self) -> TensorInfo:
        return self._with(padding=((0, 0), (0, 0)))

    def with_shape(self, shape: Sequence[int]) -> TensorInfo:
        """Keeps the padding and makes the whole of the new shape valid."""
        sizes = dimensions("shape", shape)
        if self.quantization is not None:
            fit_to_shape(self.quantization, sizes)
        return self._with(shape=sizes, valid_region=_all_valid(sizes))


@dataclasses.dataclass(frozen=True, init=False)
class SubTensorInfo(_Descriptor):
    """Describes the box of `shape` at `coords` in a parent, whose buffer and strides it shares.

    With `extend_parent`, `parent` grows until the box fits, as for a concatenation.
    """

    parent: TensorInfo | SubTensorInfo
    shape: tuple[int, ...]
    coords: tuple[int, ...]
    extend_parent: bool
    valid_region: ValidRegion

    def __init__(
        self,
        parent_info: TensorInfo | SubTensorInfo,
        shape: Sequence[int],
        coords: Sequence[int],
        extend_parent: bool = False,
    ) -> None:
        if not isinstance(parent_info, (TensorInfo, SubTensorInfo)):
            raise ValidationError(f"parent_info must be an acl.TensorInfo, got {parent_info!r}")
        sizes, start = dimensions("shape", shape), integers("coords", coords)
        extend_parent = flag("extend_parent", extend_parent)
        if extend_parent and parent_info.ndim == len(sizes) == len(start):
            axes = zip(parent_info.shape, start, sizes, strict=True)
            needed = tuple(max(length, a + n) for length, a, n in axes)
            if needed != parent_info.shape:
                parent_info = parent_info.with_shape(needed)
        Cutout.inside(parent_info.shape, start, sizes)
        vars(self).update(
            parent=parent_info,
            shape=sizes,
            coords=start,
            extend_parent=extend_parent,
            valid_region=_all_valid(sizes),
        )

    @property
    def dtype(self) -> np.dtype:
        return self.parent.dtype

    @property
    def layout(self) -> str | None:
        return self.parent.layout

    @property
    def quantization(self) -> QuantizationInfo | None:
        return quantization_of_box(self.parent.quantization, self.coords, self.shape)

    @property
    def fixed_point_position(self) -> int | None:
        return self.parent.fixed_point_position

    @property
    def padding(self) -> Sides:
        return self.parent.padding

    @property
    def has_padding(self) -> bool:
        return self.parent.has_padding

    @property
    def num_channels(self) -> int:
        return self.parent.num_channels

    @property
    def format(self) -> str | None:
        return self.parent.format

    @property
    def element_size(self) -> int:
        return self.parent.element_size

    @property
    def strides_in_bytes(self) -> tuple[int, ...]:
        return self.parent.strides_in_bytes

    @property
    def offset_first_element_in_bytes(self) -> int:
        return self.parent.offset_element_in_bytes(self.coords)

    @property
    def total_size(self) -> int:
        return self.parent.total_size

    def extend_padding(self, padding: Any) -> SubTensorInfo:
        """Pads the parent, along axes that the view spans: elsewhere its neighbours hold data."""
        for axis, amounts in zip((-2, -1), sides("padding", padding), strict=True):
            spans = self.ndim < -axis or self.shape[axis] == self.parent.shape[axis]
            if any(amounts) and not (spans or self.extend_parent):
                raise ValidationError(
                    f"padding on axis {axis} needs a view that spans that axis, or extend_parent; "
                    f"the view has {self.shape[axis]} of its {self.parent.shape[axis]} elements"
                )
        return self._with(parent=self.parent.extend_padding(padding))

    def auto_padding(self) -> SubTensorInfo:
        return self._with(parent=self.parent.auto_padding())

    def reset_padding(self) -> SubTensorInfo:
        return self._with(parent=self.parent.reset_padding())

    def with_shape(self, shape: Sequence[int]) -> SubTensorInfo:
        return SubTensorInfo(self.parent, shape, self.coords, self.extend_parent)


def quantization_of_box(
    parent: QuantizationInfo | None, coords: Sequence[int], shape: Sequence[int]
) -> QuantizationInfo | None:
    """The quantization of a view: its parent's, with only the scales of the channels it covers."""
    if parent is None or parent.axis is None:
        return parent
    first = coords[parent.axis]
    return select_channels(parent, slice(first, first + shape[parent.axis]))
