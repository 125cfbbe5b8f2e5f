"""The geometry of a window that slides over an image, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from acl_jax.errors import ValidationError
from acl_jax.tensor.arguments import Pair, Sides, one_of, sides
from acl_jax.tensor.limits import LONGEST_STEP, require_at_most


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


def require_short_steps(padding: Sequence[Pair], **steps: Pair) -> None:
    for name, values in (*steps.items(), ("padding", sum(padding, ()))):
        require_at_most(name, values, LONGEST_STEP)


def output_size(
    size: Sequence[int], window: Pair, stride: Pair, padding: Sides, dilation: Pair = (1, 1)
) -> Pair:
    """How many whole windows fit along each axis. At least one must."""
    counts = []
    for axis, name in enumerate(("height", "width")):
        room, needed = size[axis] + sum(padding[axis]), span(window[axis], dilation[axis])
        if room < needed:
            raise ValidationError(
                f"the window spans {needed} pixels, but the {name} of x is {size[axis]}, "
                f"or {room} with padding {padding[axis]}"
            )
        counts.append((room - needed) // stride[axis] + 1)
    return counts[0], counts[1]
