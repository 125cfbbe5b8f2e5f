"""Parses and checks the arguments that place a window on an image, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

import jax

from acl_jax.core.geometry import Geometry, span
from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import AXIS_NAMES, Pair, integer, margins, one_of, per_axis
from acl_jax.tensor.limits import LONGEST_EXTENT, MOST_PARTS, require_at_most


def parse_padding(
    padding: object,
    size: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] = (1, 1, 1),
) -> tuple[Pair, ...]:
    """Explicit padding. `"SAME"` gives `ceil(size / stride)` outputs; an odd pixel goes last."""
    if not isinstance(padding, str):
        return margins("padding", padding, len(size))
    if one_of("padding", padding, ("SAME", "VALID")) == "VALID":
        return ((0, 0),) * len(size)
    totals = (
        max(0, (-(-n // step) - 1) * step + span(k, gap) - n)
        for n, k, step, gap in zip(size, window, stride, dilation, strict=False)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def parse_geometry(
    size: Sequence[int],
    window: Sequence[int],
    stride: object,
    padding: object,
    dilation: object,
    groups: int,
) -> Geometry:
    """That of a convolution."""
    strides, dilations = (
        per_axis("stride", stride, len(size)),
        per_axis("dilation", dilation, len(size)),
    )
    padded = parse_padding(padding, size, window, strides, dilations)
    require_geometry_in_range(padded, stride=strides, dilation=dilations)
    return Geometry(strides, padded, dilations, (1,) * len(size), integer("groups", groups))


def parse_transposed_geometry(
    size: Sequence[int],
    window: Sequence[int],
    stride: object,
    padding: object,
    output_padding: object,
    dilation: object,
    groups: int,
) -> Geometry:
    """That of the convolution, with a flipped window, which a transposed one is."""
    rank = len(size)
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    extra = per_axis("output_padding", output_padding, rank, 0)
    spans = [span(k, gap) for k, gap in zip(window, dilations, strict=True)]
    if not isinstance(padding, str):
        crops = list(margins("padding", padding, rank))
    elif one_of("padding", padding, ("SAME", "VALID")) == "SAME":
        excess = [n - stride for n, stride in zip(spans, strides, strict=True)]
        crops = [(max(n, 0) // 2, n - max(n, 0) // 2) for n in excess]
    else:
        crops = [(0, 0)] * rank
    require_geometry_in_range(crops, stride=strides, dilation=dilations)
    for axis, length in enumerate(size):
        full = (length - 1) * strides[axis] + spans[axis] + extra[axis]
        if strides[axis] > MOST_PARTS and full > MOST_PARTS:
            raise ValidationError(f"stride must be at most {MOST_PARTS}, got {strides[axis]}")
        if extra[axis] >= max(strides[axis], dilations[axis]):
            raise ValidationError(
                f"output_padding {extra} must be less than stride {strides} or dilation {dilations}"
            )
        if length == 0 or sum(crops[axis]) >= full:
            raise ValidationError(f"padding {crops[axis]} leaves nothing of {full} output pixels")
    padded = tuple(
        (n - 1 - before, n - 1 - after + more)
        for n, (before, after), more in zip(spans, crops, extra, strict=True)
    )
    return Geometry((1,) * rank, padded, dilations, strides, integer("groups", groups))


def require_geometry_in_range(padding: Sequence[Pair], **steps: Sequence[int]) -> None:
    """Refuses a padding, or any of the named steps, that is too large for 64-bit offsets."""
    for name, values in (*steps.items(), ("padding", sum(padding, ()))):
        require_at_most(name, values, LONGEST_EXTENT)


def require_window_fits(size: Sequence[int], window: Sequence[int], geometry: Geometry) -> None:
    """Refuses a window that is larger than the padded image."""
    for axis, outputs in enumerate(geometry.output_size(size, window)):
        if not jax.export.is_symbolic_dim(outputs) and outputs < 1:
            length, padding = geometry.spread(size)[axis], geometry.padding[axis]
            raise ValidationError(
                f"the window spans {span(window[axis], geometry.dilation[axis])} pixels, but the "
                f"{AXIS_NAMES[axis - len(size)]} of x is {length}, or {length + sum(padding)} with "
                f"padding {padding}"
            )
