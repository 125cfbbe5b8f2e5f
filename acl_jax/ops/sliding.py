"""Parses and checks the arguments that place a window on an image, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

import jax

from acl_jax.core.geometry import Geometry, span
from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import Pair, Sides, one_of, sides
from acl_jax.tensor.limits import LONGEST_EXTENT, require_at_most


def parse_padding(
    padding: object, size: Sequence[int], window: Pair, stride: Pair, dilation: Pair = (1, 1)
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
    """Refuses a padding, or any of the named pairs, that is too large for 64-bit offsets."""
    for name, values in (*pairs.items(), ("padding", sum(padding, ()))):
        require_at_most(name, values, LONGEST_EXTENT)


def require_window_fits(size: Sequence[int], window: Sequence[int], geometry: Geometry) -> None:
    """Refuses a window that is larger than the padded image."""
    for axis, outputs in enumerate(geometry.output_size(size, window)):
        if not jax.export.is_symbolic_dim(outputs) and outputs < 1:
            length, padding = geometry.spread(size)[axis], geometry.padding[axis]
            raise ValidationError(
                f"the window spans {span(window[axis], geometry.dilation[axis])} pixels, but the "
                f"{('height', 'width')[axis]} of x is {length}, or {length + sum(padding)} with "
                f"padding {padding}"
            )
