"""`local_response_norm`: divides each value by a power of the energy around it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Struct
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.operands import accumulator_dtype
from acl_jax.ops.quantized.quantize import dequantize_values, output_quantization, quantize_values
from acl_jax.tensor.arguments import flag, integer, one_of, real
from acl_jax.tensor.layout import in_layout, parse_layout, require_image
from acl_jax.tensor.limits import LONGEST_EXTENT, require_at_most
from acl_jax.tensor.quantization import QTensor, QuantizationInfo, fit_to_shape
from acl_jax.tensor.typed import tensor_operator
from acl_jax.tensor.view import Tensor, unpack

_ALIASES = {"cross_map": "channels", "in_map_1d": "width", "in_map_2d": "space"}


@tensor_operator
def local_response_norm(
    x: Any,
    size: int = 5,
    *,
    alpha: float = 1e-4,
    beta: float = 0.5,
    kappa: float = 1.0,
    over: str = "channels",
    scaled: bool = True,
    layout: str = "NHWC",
    out_quantization: QuantizationInfo | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x / (kappa + alpha * sum(x**2))**beta`, summed over a window centred on each value.

    The window is `size` long, an odd number, over `"channels"`, `"width"`, or both axes of
    `"space"`. With `scaled`, `alpha` is divided by the whole window's area, at the edges too.
    PyTorch's default is `beta=0.75`; TensorFlow's is `size=2 * radius + 1, scaled=False`.
    A `QTensor` is normalized in float32.
    """
    source, layout = unpack("x", x), parse_layout(layout)
    require_image(source.shape, layout)
    if (size := integer("size", size, 1)) % 2 == 0:
        raise ValidationError(f"size must be odd, so that the window has a centre; got {size}")
    require_at_most("size", [size], LONGEST_EXTENT)
    over = one_of("over", over, ("channels", "width", "space"), _ALIASES)
    window = {"channels": (1, 1, size), "width": (1, size, 1), "space": (size, size, 1)}[over]
    area = window[0] * window[1] * window[2] if flag("scaled", scaled) else 1
    reach = zip(in_layout(*window, layout), source.shape[-3:], strict=True)
    target = output_quantization(source, out_quantization)
    values = _normalize.bind(
        dequantize_values(source.dense(), source.quantization) if source.quantization else source,
        backend=backend,
        radii=tuple(min(k // 2, n) if k > 1 else 0 for k, n in reach),
        alpha=real("alpha", alpha) / area,
        beta=real("beta", beta),
        kappa=real("kappa", kappa),
    )
    if target is None:
        return values
    target = fit_to_shape(target, values.shape)
    return QTensor(quantize_values(values, target), target)


def _shape(x: Struct, **_: object) -> Struct:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValidationError(f"x must be floats or a QTensor, got {x.dtype}")
    return Struct(x.shape, x.dtype)


def _window_sums(x: jax.Array, *, radii: tuple[int, ...]) -> jax.Array:
    padding = [(0, 0)] * (x.ndim - 3) + [(radius, radius) for radius in radii]
    window = [1 + sum(sides) for sides in padding]
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, window, [1] * x.ndim, padding)


def _inverse_power(base: jax.Array, beta: float) -> jax.Array:
    """`base**-beta`. The usual exponents need only square roots, which are much faster."""
    if beta == 0.5:
        return lax.rsqrt(base)
    if beta == 0.75:
        return lax.rsqrt(base) * jnp.sqrt(lax.rsqrt(base))
    return 1 / base if beta == 1 else base**-beta


def _definition(
    x: jax.Array, *, radii: tuple[int, ...], alpha: float, beta: float, kappa: float
) -> jax.Array:
    wide = x.astype(accumulator_dtype(x.dtype))
    energy = kappa + alpha * _window_sums(wide * wide, radii=radii)
    return (wide * _inverse_power(energy, beta)).astype(x.dtype)


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], backend: Choice, **options: Any
) -> tuple[jax.Array, jax.Array]:
    def sums(values: jax.Array) -> jax.Array:
        return _sums.bind(values, backend=backend.lenient(), radii=options["radii"])

    result = _normalize.bind(*operands, backend=backend, **options)
    x, change = (array.astype(accumulator_dtype(result.dtype)) for array in (*operands, *tangents))
    alpha, beta = options["alpha"], options["beta"]
    energy = options["kappa"] + alpha * sums(x * x)
    through_energy = (2 * alpha * beta * x / energy) * sums(x * change)
    return result, (_inverse_power(energy, beta) * (change - through_energy)).astype(result.dtype)


_normalize = Operator("local_response_norm", _shape, _definition, Batch("*->*"), jvp=_jvp)
_sums = Operator(
    "window_sums", _shape, _window_sums, Batch("*->*"), linear={0: "window_sums_adjoint"}
)
