"""`pool3d`: pools each plane of a volume, and then the results along the depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from acl_jax.errors import ValidationError
from acl_jax.ops.operands import accumulator_dtype, parse_out, require_real, wrap_result, write_out
from acl_jax.ops.sampling.pool import parse_sweeps, pool2d
from acl_jax.tensor.arguments import flag, one_of
from acl_jax.tensor.layout import VOLUME_LAYOUTS, require_image
from acl_jax.tensor.sweep import Sweep
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import SubTensor, Tensor, unpack


@tensor_operator
def pool3d(
    x: Any,
    kind: str,
    window: Any = None,
    *,
    stride: Any = None,
    padding: Any = "VALID",
    ceil_mode: bool = False,
    exclude_padding: bool = False,
    layout: str = "NDHWC",
    out: SubTensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`pool2d` for volumes, in `"NDHWC"` or `"NCDHW"`. Sizes are `(depth, height, width)`.

    Integers have only a `"max"` and a `"sum"`, and a `QTensor` with one scale only a `"max"`.
    """
    source, layout = unpack("x", x), one_of("layout", layout, VOLUME_LAYOUTS)
    require_image(source.shape, layout)
    require_real("x", source.dtype)
    kind = one_of("kind", kind, ("max", "avg", "l2", "sum"), {"average": "avg", "mean": "avg"})
    is_float, quantization = jnp.issubdtype(source.dtype, jnp.floating), source.quantization
    if not is_float and kind != "max" and (kind != "sum" or quantization):
        got = "a QTensor" if quantization else source.dtype
        raise ValidationError(f'kind "{kind}" takes floats, got {got}')
    if quantization and quantization.axis is not None:
        raise ValidationError(f"x must have one scale, got {quantization}")
    size = source.shape[-4:-1] if layout == "NDHWC" else source.shape[-3:]
    planes, *in_plane = parse_sweeps(size, window, stride, padding, flag("ceil_mode", ceil_mode))

    def pool(images: jax.Array, sweeps: Sequence[Sweep], layout: str) -> jax.Array:
        return pool2d(
            images,
            kind,
            [sweep.window for sweep in sweeps],
            stride=[sweep.stride for sweep in sweeps],
            padding=[(sweep.before, sweep.after) for sweep in sweeps],
            ceil_mode=ceil_mode,
            exclude_padding=exclude_padding,
            layout=layout,
            backend=backend,
        )

    values = source.dense()
    if is_float and kind != "max":  # so that halves are rounded once
        values = values.astype(accumulator_dtype(source.dtype))
    values = pool(values, in_plane, layout.replace("D", ""))
    # For the second pass, the depth takes the place of the height.
    if layout == "NDHWC":
        *batch, depth, height, width, channels = values.shape
        merged = values.reshape(*batch, depth, height * width, channels)
        shape = (*batch, planes.outputs, height, width, channels)
    else:
        *batch, depth, height, width = values.shape
        merged = values.reshape(*batch, depth, 1, height * width)
        shape = (*batch, planes.outputs, height, width)
    result = pool(merged, (planes, Sweep(1, 1, 1, 1)), "NHWC").reshape(shape)
    target = parse_out(out, quantization)
    result = result.astype(source.dtype) if is_float else result
    return wrap_result(write_out(result, target), quantization, target)
