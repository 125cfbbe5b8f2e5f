"""`adaptive_pool2d`: pooling to a given size."""

from __future__ import annotations

from typing import Any

from acl_jax.errors import ValidationError
from acl_jax.ops.operands import require_real, require_scales_on_channels
from acl_jax.ops.sampling.indexed import find_maxima
from acl_jax.ops.sampling.pool import pool2d
from acl_jax.ops.sampling.resize import resize
from acl_jax.tensor.arguments import one_of, pair
from acl_jax.tensor.layout import hwc, parse_layout, require_image
from acl_jax.tensor.sweep import Windows
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Tensor, unpack, with_quantization


@tensor_operator
def adaptive_pool2d(
    x: Any, kind: str, size: Any, *, layout: str = "NHWC", backend: str | None = None
) -> Tensor:
    """Pools each image to `size` by `"max"` or `"avg"`, with PyTorch's windows.

    Along an axis, output `i` covers the pixels from `floor(i * in / out)` up to
    `ceil((i + 1) * in / out)`. Integers are rounded as by `pool2d` if the sizes divide evenly, and
    otherwise as by `resize`.
    """
    source, layout, size = unpack("x", x), parse_layout(layout), pair("size", size)
    require_image(source.shape, layout)
    require_real("x", source.dtype)
    require_scales_on_channels(source, layout)
    kind = one_of("kind", kind, ("max", "avg"), {"average": "avg", "mean": "avg"})
    rows, columns = map(Windows, hwc(source.shape, layout), size)
    if 0 in (rows.inputs, columns.inputs):
        raise ValidationError(f"x has no pixels to pool: its shape is {source.shape}")
    if rows.inputs % rows.outputs == columns.inputs % columns.outputs == 0:
        window = rows.inputs // rows.outputs, columns.inputs // columns.outputs
        return pool2d(x, kind, window, layout=layout, backend=backend)
    if kind == "avg":
        return resize(x, size, "area", layout=layout, backend=backend)
    maxima, _ = find_maxima(source.dense(), rows, columns, layout, backend)
    return with_quantization(maxima, source.quantization)
