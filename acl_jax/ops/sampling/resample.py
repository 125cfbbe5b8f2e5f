"""`resample`: any separable weighted sum of pixels whose weights are known while tracing."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.operands import accumulator_dtype, parse_out, require_real, wrap_result
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.layout import hwc, in_layout, require_image, spatial_axes
from acl_jax.tensor.taps import FRACTION_BITS, Taps
from acl_jax.tensor.view import Parts, SubTensor, Tensor, unpack

SUM_BITS = 2 * FRACTION_BITS
_UNROLLED_TAPS = 8


def resample(
    x: object,
    rows: Taps,
    columns: Taps,
    *,
    layout: str,
    backend: str | Choice | None,
    out: SubTensor | None = None,
) -> Tensor:
    """Applies the taps `rows` along each image's height, and `columns` along its width.

    Taps that only pick pixels take any dtype. Otherwise integers are rounded and saturated; 8-bit
    ones are summed in fixed point, which gives the same bits everywhere.
    """
    source = unpack("x", x)
    require_image(source.shape, layout)
    into = parse_out(out, source.quantization)
    operator = _pick_pixels if rows.only_picks and columns.only_picks else _resample
    values = operator.bind(
        source, backend=backend, out=into, rows=rows, columns=columns, layout=layout
    )
    return wrap_result(values, source.quantization, into)


def fixed_point_sums(
    x: Parts, rows: Taps, columns: Taps, *, layout: str, backend: str | None
) -> jax.Array:
    """`resample` of an 8-bit image before it is rounded: int32, with `SUM_BITS` after the point."""
    return _sums.bind(x, backend=backend, rows=rows, columns=columns, layout=layout)


def round_sums(sums: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds `fixed_point_sums` to `dtype`. Halves go up, so a zero point makes no difference."""
    limits = jnp.iinfo(dtype)
    whole = (sums + (1 << SUM_BITS - 1)) >> SUM_BITS
    return jnp.clip(whole, limits.min, limits.max).astype(dtype)


def round_and_saturate(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Converts floats to `dtype`. XLA's conversion to an integer saturates by itself."""
    return (jnp.round(values) if jnp.issubdtype(dtype, jnp.integer) else values).astype(dtype)


def _shape(x: Shaped, *, rows: Taps, columns: Taps, layout: str) -> Struct:
    height, width, channels = hwc(x.shape, layout)
    if (height, width) != (rows.inputs, columns.inputs):
        raise ValidationError(
            f"the taps are for {rows.inputs}x{columns.inputs} images, but x is {height}x{width}"
        )
    if not (rows.only_picks and columns.only_picks):
        require_real("x", x.dtype)
    image = in_layout(rows.outputs, columns.outputs, channels, layout)
    return Struct((*x.shape[:-3], *image), x.dtype)


def _gather(x: jax.Array, indices: np.ndarray, axis: int) -> jax.Array:
    return jnp.take(x, indices.astype(np.int32), axis, mode="clip")


def _reduce_axis(x: jax.Array, taps: Taps, axis: int) -> jax.Array:
    weights = taps.fixed_point() if x.dtype == jnp.int32 else taps.weights.astype(x.dtype)
    offsets = np.arange(taps.width)

    def terms(tap: int | np.ndarray) -> jax.Array:
        def spread(table: np.ndarray) -> np.ndarray:
            return table.reshape(table.shape + (1,) * (-axis - 1))

        pixels = _gather(x, np.add.outer(taps.first, tap), axis)
        used = np.greater.outer(taps.count, tap)
        return jnp.where(spread(used), pixels, 0) * spread(weights[:, tap])

    if taps.width > _UNROLLED_TAPS:
        return terms(offsets).sum(axis, dtype=x.dtype)
    return sum(map(terms, offsets[1:]), terms(0))


def _weighted_sums(x: jax.Array, *, rows: Taps, columns: Taps, layout: str) -> jax.Array:
    """The sums before rounding: fixed-point int32 for 8-bit integers, and otherwise floats."""
    is_fixed_point = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize == 1
    x = x.astype(jnp.int32 if is_fixed_point else accumulator_dtype(x.dtype))
    if 0 in (rows.inputs, columns.inputs):
        return jnp.zeros(_shape(x, rows=rows, columns=columns, layout=layout).shape, x.dtype)
    vertical, horizontal = spatial_axes(layout)
    return _reduce_axis(_reduce_axis(x, rows, vertical), columns, horizontal)


def _pick(x: jax.Array, *, rows: Taps, columns: Taps, layout: str) -> jax.Array:
    vertical, horizontal = spatial_axes(layout)
    # A gradient adds up the copies of a pixel, which sixteen bits cannot do.
    wide = x.astype(jnp.float32) if x.dtype in (jnp.float16, jnp.bfloat16) else x
    return _gather(_gather(wide, rows.first, vertical), columns.first, horizontal).astype(x.dtype)


def _definition(x: jax.Array, *, rows: Taps, columns: Taps, layout: str) -> jax.Array:
    sums = _weighted_sums(x, rows=rows, columns=columns, layout=layout)
    return (
        round_sums(sums, x.dtype) if sums.dtype == jnp.int32 else round_and_saturate(sums, x.dtype)
    )


_resample = Operator("resample", _shape, _definition, Batch("*->*"), linear={0: "resample_adjoint"})
_pick_pixels = Operator(
    "pick_pixels", _shape, _pick, Batch("*->*"), linear={0: "pick_pixels_adjoint"}
)
_sums = Operator(
    "resample_sums",
    lambda x, **options: Struct(_shape(x, **options).shape, jnp.int32),
    _weighted_sums,
    Batch("*->*"),
)
