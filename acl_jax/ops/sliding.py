"""The geometry of a window that slides over an image, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from acl_jax.core.geometry import Geometry
from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import Pair, Sides, one_of, sides
from acl_jax.tensor.limits import LONGEST_EXTENT, require_at_most


def span(window: int, dilation: int) -> int:
    return (window - 1) * dilation + 1


def parse_padding(
    padding: Any, size: Sequence[int], window: Pair, stride: Pair, dilation: Pair = (1, 1)
) -> Sides:
    """Explicit padding. `"SAME"` gives `ceil(size / stride)` outputs; an odd pixel goes last."""
    if not isinstance(padding, str):
        return sides("padding", padding)
    if one_of("padding", padding, ("SAME", "VALID")) == "VALID":
        return (0, 0), (0, 0)
    rows, columns = (
        max(0, (-(-n // step) - 1) * step + span(k, gap) - n)
        for n, k, step, gap in zip(size, window, stride, dilation, strict=True)
    )
    return (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2)


def require_geometry_in_range(padding: Sequence[Pair], **pairs: Pair) -> None:
    for name, values in (*pairs.items(), ("padding", sum(padding, ()))):
        require_at_most(name, values, LONGEST_EXTENT)


def output_size(size: Sequence[int], window: Sequence[int], geometry: Geometry) -> list[int]:
    """How many whole windows fit along each axis. At least one must."""
    for axis, length in enumerate(geometry.spread(size)):
        padding, needed = geometry.padding[axis], span(window[axis], geometry.dilation[axis])
        room = length + sum(padding)
        if not jax.export.is_symbolic_dim(room - needed) and room < needed:
            raise ValidationError(
                f"the window spans {needed} pixels, but the {('height', 'width')[axis]} of x is "
                f"{length}, or {room} with padding {padding}"
            )
    return geometry.output_size(size, window)
