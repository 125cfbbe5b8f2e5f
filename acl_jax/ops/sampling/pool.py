"""`pool2d`: the maximum, sum, mean or root mean square of each window."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.geometry import Geometry, span
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops import compaction
from acl_jax.ops.operands import (
    accumulator_dtype,
    parse_out,
    require_real,
    require_scales_on_channels,
    wrap_result,
    write_out,
)
from acl_jax.ops.quantized.quantize import convert_quantization, image_quantization, quantize_steps
from acl_jax.ops.rounding import root_of_mean, square_root
from acl_jax.ops.sampling.dilated import dilated_pool
from acl_jax.ops.sampling.indexed import find_maxima
from acl_jax.ops.sampling.integer_mean import Mean, exact_mean
from acl_jax.ops.sampling.resample import round_and_saturate
from acl_jax.ops.sliding import parse_padding, require_geometry_in_range, require_window_fits
from acl_jax.tensor.arguments import flag, one_of, per_axis
from acl_jax.tensor.layout import (
    hwc,
    in_layout,
    over_pixels,
    parse_layout,
    require_image,
    spatial_axes,
)
from acl_jax.tensor.limits import (
    LONGEST_TABLE,
    require_at_most,
    require_room_before_tables,
)
from acl_jax.tensor.quantization import QuantizationInfo, parameters
from acl_jax.tensor.sweep import Sweep, Windows
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Parts, SubTensor, unpack


@tensor_operator
def pool2d(
    x: Any,
    kind: str,
    window: Any = None,
    *,
    stride: Any = None,
    padding: Any = "VALID",
    ceil_mode: bool = False,
    exclude_padding: bool = False,
    dilation: Any = 1,
    return_indices: bool = False,
    layout: str = "NHWC",
    out: SubTensor | None = None,
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Any:
    """Reduces each `window` to its `"max"`, `"sum"`, `"avg"`, or root mean square, `"l2"`.

    No `window` means the whole image, and `stride` defaults to the window. `ceil_mode` adds a last
    window that hangs over the edge, if it holds a pixel.

    Padding never wins a maximum, and a NaN always does; the gradient goes to the first maximum.
    Means count padding as real zero unless `exclude_padding`, and never count the overhang. The
    mean of integers is exact, with halves rounded away from zero. A window of nothing but padding
    has the dtype's lowest value as its maximum, and zero as its mean. Sums of integers are int32,
    and wrap around; a `QTensor` has none.

    A window's pixels are `dilation` apart; only `"max"` then takes integers. With `return_indices`,
    `"max"` also gives each maximum's `y * width + x` in int32, or -1 for nothing but padding.
    """
    source, layout = unpack("x", x), parse_layout(layout)
    require_image(source.shape, layout)
    require_real("x", source.dtype)
    require_scales_on_channels(source, layout)
    kind = one_of("kind", kind, ("max", "avg", "l2", "sum"), {"average": "avg", "mean": "avg"})
    size = hwc(source.shape, layout)[:2]
    gaps = per_axis("dilation", dilation, 2)
    rows, columns = parse_sweeps(size, window, stride, padding, flag("ceil_mode", ceil_mode), gaps)
    if flag("return_indices", return_indices) and kind != "max":
        raise ValidationError(f'return_indices is for the kind "max", not "{kind}"')
    divisors = (
        []
        if kind in ("max", "sum")
        else [_sweep_for_counts(sweep).outputs for sweep in (rows, columns)]
    )
    require_at_most("a padded side of the result", divisors, LONGEST_TABLE)
    exclude_padding = flag("exclude_padding", exclude_padding)
    options: dict[str, Any] = {
        "backend": backend,
        "rows": rows,
        "columns": columns,
        "layout": layout,
    }
    result = pooled_shape(
        Struct(source.shape, source.dtype), rows=rows, columns=columns, layout=layout
    )
    require_room_before_tables("pool2d", divisors, result.shape, result.dtype)
    target = image_quantization(source, out_quantization, layout)
    into = parse_out(out, target)

    if kind == "max" and (return_indices or max(gaps) > 1):
        down, across = (
            Windows(*s[:2], s, gap) for s, gap in zip((rows, columns), gaps, strict=True)
        )
        values, indices = find_maxima(source.dense(), down, across, layout, backend)
        values = convert_quantization(values, source.quantization, target) if target else values
        pooled = wrap_result(write_out(values, into), target, into)
        return (pooled, indices) if return_indices else pooled
    if max(gaps) > 1:
        values = write_out(dilated_pool(source, kind, gaps, exclude_padding, options), into)
    elif kind == "max" and (target is None or target == source.quantization):
        values = _max_pool.bind(source, out=into, **options)
    elif kind == "max" and target is not None:
        maxima = _max_pool.bind(source, **options)
        values = write_out(convert_quantization(maxima, source.quantization, target), into)
    elif kind == "sum" and jnp.issubdtype(source.dtype, jnp.integer):
        values = write_out(_integer_sum(source, options), into)
    elif kind == "sum":
        values = _window_sum.bind(source, out=into, **options)
    elif jnp.issubdtype(source.dtype, jnp.integer):
        pool = _integer_average if kind == "avg" else _integer_l2
        values = write_out(pool(source, target, exclude_padding, options), into)
    elif kind == "avg":
        values = _avg_pool.bind(source, out=into, exclude_padding=exclude_padding, **options)
    else:
        squares = jnp.square(source.dense().astype(accumulator_dtype(source.dtype)))
        mean = _avg_pool.bind(squares, exclude_padding=exclude_padding, **options)
        values = write_out(root_of_mean(mean).astype(source.dtype), into)
    return wrap_result(values, target, into)


def parse_sweeps(
    size: Sequence[int],
    window: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    dilation: Sequence[int] = (1, 1, 1),
) -> list[Sweep]:
    """Each one's window is what its pixels span."""
    rank = len(size)
    if window is None and 0 in size:
        names = "depth, " * (rank - 2) + "height and width"
        raise ValidationError(f"x has no pixels to pool: its {names} are {tuple(size)}")
    window = tuple(size) if window is None else per_axis("window", window, rank)
    stride = window if stride is None else per_axis("stride", stride, rank)
    window = tuple(map(span, window, dilation))
    padding = parse_padding(padding, size, window, stride)
    require_geometry_in_range(padding, window=window, stride=stride)
    padded = tuple(
        (before, after + (_overhang(n, k, step, before, after) if ceil_mode else 0))
        for n, k, step, (before, after) in zip(size, window, stride, padding, strict=True)
    )
    geometry = Geometry(stride, padded, (1,) * rank, (1,) * rank)
    require_window_fits(size, window, geometry)
    counts = geometry.output_size(size, window)
    return [Sweep(size[i], counts[i], window[i], stride[i], *padding[i]) for i in range(rank)]


def _overhang(length: int, window: int, stride: int, before: int, after: int) -> int:
    """How far past the padding `ceil_mode`'s last window reaches; zero if it holds no pixel."""
    room = before + length + after - window
    start = -(-room // stride) * stride
    return start - room if 0 <= start < before + length else 0


def _sweep_for_counts(sweep: Sweep) -> Sweep:
    """The sweep whose windows need a divisor each. Without padding, one window stands for all."""
    return sweep._replace(outputs=1) if sweep.padding == (0, 0) else sweep


def _integer_sum(x: Parts, options: dict[str, Any]) -> jax.Array:
    """Kernels sum bytes, so a wider integer is summed a byte at a time."""
    if x.quantization is not None or x.dtype.itemsize > 4:
        got = "a QTensor" if x.quantization else x.dtype
        raise ValidationError(f'kind "sum" takes floats, or integers of up to 32 bits; got {got}')
    if x.dtype.itemsize == 1:
        return jnp.asarray(_sum_pool.bind(x, **options))
    *low, top = range(0, 8 * x.dtype.itemsize, 8)
    values, signed = x.dense(), jnp.issubdtype(x.dtype, jnp.signedinteger)
    total = _sum_pool.bind((values >> top).astype(jnp.int8 if signed else jnp.uint8), **options)
    for shift in reversed(low):
        total = (total << 8) + _sum_pool.bind((values >> shift).astype(jnp.uint8), **options)
    return jnp.asarray(total)


def _integer_mean(
    x: Parts | jax.Array,
    padding_value: int | np.ndarray,
    exclude_padding: bool,
    options: dict[str, Any],
) -> Mean:
    sweeps = _sweep_for_counts(options["rows"]), _sweep_for_counts(options["columns"])

    def per_pixel(rows: np.ndarray, columns: np.ndarray) -> jax.Array:
        # A single divisor lets XLA divide once.
        uniform = [counts[:1] if np.ptp(counts) == 0 else counts for counts in (rows, columns)]
        return over_pixels((jnp.asarray(n, jnp.int32) for n in uniform), options["layout"])

    divisors = [sweep.divisors(exclude_padding) for sweep in sweeps]
    largest = int(divisors[0].max()) * int(divisors[1].max())
    count, inside = per_pixel(*divisors), per_pixel(*(sweep.counts(True) for sweep in sweeps))
    window_sums = functools.partial(_sum_pool.bind, **options)
    return exact_mean(unpack("x", x), window_sums, count, largest, count - inside, padding_value)


def _integer_average(
    x: Parts, target: QuantizationInfo | None, exclude_padding: bool, options: dict[str, Any]
) -> jax.Array:
    zero_point = parameters(x.quantization)[1] if x.quantization else 0
    mean = _integer_mean(x, zero_point, exclude_padding, options)
    if x.quantization is None or target is None or target == x.quantization:
        return mean.round().astype(x.dtype)
    return quantize_steps(mean.subtract(zero_point), x.quantization, target)


def _integer_l2(
    x: Parts, target: QuantizationInfo | None, exclude_padding: bool, options: dict[str, Any]
) -> jax.Array:
    if x.dtype.itemsize > 2:
        raise ValidationError(f'kind "l2" takes integers of 8 or 16 bits, or floats; got {x.dtype}')
    steps = x.dense().astype(jnp.int32) - (parameters(x.quantization)[1] if x.quantization else 0)
    squares = jnp.square(jnp.abs(steps).astype(jnp.uint16 if x.dtype.itemsize == 1 else jnp.uint32))
    root = square_root(_integer_mean(squares, 0, exclude_padding, options).subtract(0))
    if x.quantization is None or target is None:
        return round_and_saturate(root, x.dtype)
    return quantize_steps(root, x.quantization, target)


def pooled_shape(
    x: Struct, *_: Struct, rows: Sweep, columns: Sweep, layout: str, **__: object
) -> Struct:
    image = in_layout(rows.outputs, columns.outputs, hwc(x.shape, layout)[2], layout)
    return Struct((*x.shape[:-3], *image), x.dtype)


def _reduce_windows(
    x: jax.Array,
    start: float,
    reduce: Callable[..., jax.Array],
    *,
    rows: Sweep,
    columns: Sweep,
    layout: str,
) -> jax.Array:
    fill, (vertical, horizontal) = np.asarray(start, x.dtype).item(), spatial_axes(layout)
    x, rows = compaction.compact_pooling(x, vertical, rows, fill)
    x, columns = compaction.compact_pooling(x, horizontal, columns, fill)

    def per_axis(field: str, elsewhere: Any) -> tuple[Any, ...]:
        image = in_layout(getattr(rows, field), getattr(columns, field), elsewhere, layout)
        return (elsewhere,) * (x.ndim - 3) + image

    geometry = per_axis("window", 1), per_axis("stride", 1), per_axis("padding", (0, 0))
    return lax.reduce_window(x, np.asarray(start, x.dtype), reduce, *geometry)


def window_maxima(x: jax.Array, **options: Any) -> jax.Array:
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    return _reduce_windows(x, lowest, lax.max, **options)


def _take_at_maxima(x: jax.Array, values: jax.Array, **options: Any) -> jax.Array:
    """`values`, which is shaped like `x`, at the first maximum of `x` in each window."""
    wide = accumulator_dtype(x.dtype)
    # JAX's own rule lets a later pixel beat a NaN, and padding beat minus infinity.
    keys = jnp.where(x != x, jnp.inf, jnp.maximum(x.astype(wide), jnp.finfo(wide).min))
    rows, columns = options["rows"], options["columns"]

    def in_two_passes(keys: jax.Array) -> jax.Array:
        across = window_maxima(keys, **options | {"rows": Sweep(rows.inputs, rows.inputs, 1, 1)})
        return window_maxima(
            across, **options | {"columns": Sweep(columns.outputs, columns.outputs, 1, 1)}
        )

    # XLA's forward mode breaks ties column by column. Its reverse mode is right in a single pass.
    @jax.custom_vjp
    def select(keys: jax.Array, values: jax.Array) -> jax.Array:
        return jax.jvp(in_two_passes, (keys,), (values,))[1]

    select.defvjp(
        lambda keys, values: (select(keys, values), keys),
        lambda keys, g: (None, *jax.vjp(functools.partial(window_maxima, **options), keys)[1](g)),
    )
    return select(keys, values.astype(wide)).astype(values.dtype)


def _max_jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], backend: Choice, **options: Any
) -> tuple[jax.Array, jax.Array]:
    change = _max_tangent.bind(*operands, *tangents, backend=backend.lenient(), **options)
    return _max_pool.bind(*operands, backend=backend, **options), change


def _sums(x: jax.Array, **options: Any) -> jax.Array:
    sums = _reduce_windows(x.astype(accumulator_dtype(x.dtype)), 0, lax.add, **options)
    return sums.astype(x.dtype)


def _means(x: jax.Array, *, exclude_padding: bool, **options: Any) -> jax.Array:
    sums = _sums(x.astype(accumulator_dtype(x.dtype)), **options)
    divisors = (
        _sweep_for_counts(options[axis]).divisors(exclude_padding) for axis in ("rows", "columns")
    )
    counts = over_pixels((jnp.asarray(n, sums.dtype) for n in divisors), options["layout"])
    return (sums / counts).astype(x.dtype)


_max_pool = Operator("max_pool", pooled_shape, window_maxima, Batch("*->*"), jvp=_max_jvp)
_max_tangent = Operator(
    "max_pool_tangent",
    pooled_shape,
    _take_at_maxima,
    Batch("*,*->*"),
    linear={1: "max_pool_adjoint"},
)
_avg_pool = Operator(
    "avg_pool", pooled_shape, _means, Batch("*->*"), linear={0: "avg_pool_adjoint"}
)
_window_sum = Operator(
    "window_sum", pooled_shape, _sums, Batch("*->*"), linear={0: "window_sum_adjoint"}
)
_sum_pool = Operator(
    "sum_pool",
    lambda x, **options: Struct(pooled_shape(x, **options).shape, jnp.int32),
    lambda x, **options: _reduce_windows(x.astype(jnp.int32), 0, lax.add, **options),
    Batch("*->*"),
)
