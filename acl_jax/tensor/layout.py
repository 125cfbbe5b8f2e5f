"""Where the height, width and channel axes of an image lie."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax

from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import one_of

_T = TypeVar("_T")
IMAGE_LAYOUTS, VOLUME_LAYOUTS = ("NHWC", "NCHW"), ("NDHWC", "NCDHW")


def parse_layout(layout: object) -> str:
    return one_of("layout", layout, IMAGE_LAYOUTS)


def channel_axis(layout: str) -> int:
    return -1 if layout == "NHWC" else -3


def spatial_axes(layout: str) -> tuple[int, int]:
    return (-3, -2) if layout == "NHWC" else (-2, -1)


def hwc(per_axis: Sequence[_T], layout: str) -> tuple[_T, _T, _T]:
    """The height, width and channel entries of a shape, or of anything else given per axis."""
    a, b, c = per_axis[-3:]
    return (a, b, c) if layout == "NHWC" else (b, c, a)


def in_layout(height: _T, width: _T, channels: _T, layout: str) -> tuple[_T, _T, _T]:
    """Orders a height, width and channel entry as `layout` does. The inverse of `hwc`."""
    return (height, width, channels) if layout == "NHWC" else (channels, height, width)


def over_pixels(per_axis: Iterable[jax.Array], layout: str) -> jax.Array:
    """The product of a value per row and a value per column, shaped to broadcast over images."""
    rows, columns = per_axis
    product = rows[:, None] * columns
    return product[..., None] if layout == "NHWC" else product


def require_image(shape: Sequence[int], layout: str, *, one_batch_axis: bool = False) -> None:
    axes = ", ".join(layout[1:])
    if one_batch_axis and len(shape) != 4:
        raise ValidationError(f"x must have rank 4, [N, {axes}]; got shape {tuple(shape)}")
    if len(shape) < len(layout) - 1:
        raise ValidationError(
            f"x must have rank {len(layout) - 1} or more, [..., {axes}]; got shape {tuple(shape)}"
        )
