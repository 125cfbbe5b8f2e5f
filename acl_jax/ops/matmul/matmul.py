"""The matrix product of two traced operands.

The primitive is named `matmul` and computes `activation(a @ b + bias + residual)`.

    operands  a, b      of one float dtype. `b` may be a `Constant` in the "dense" form
              bias      None, or one value for each column
              residual  None, or of the result's shape; its batch axes broadcast if "batched"
    options   factors     a `Factors`: the form, and which operands are stored transposed
              activation  None, or an `Activation` among `FUSED_ACTIVATIONS`

Its gradients are the same primitive with other `Factors`, so no operand is ever transposed or
broadcast in memory. `backends/shapes/matmul.py` reduces every form to sizes and strides.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from acl_jax.core.axes import Batch
from acl_jax.core.backend import with_precision
from acl_jax.core.choice import Choice
from acl_jax.core.invocation import Invocation, Struct, materialize
from acl_jax.core.operator import Operator
from acl_jax.errors import ValidationError
from acl_jax.ops.activation import (
    Activation,
    apply_activation,
    parse_activation,
    zero_where_clamped,
)
from acl_jax.ops.conv.convolution import FUSED_ACTIVATIONS
from acl_jax.ops.conv.weights import Weights, parse_weights, rearrange, with_dtype
from acl_jax.ops.matmul.quantized import multiply_quantized
from acl_jax.ops.operands import accumulator_dtype, parse_floats
from acl_jax.tensor.arguments import entry_point
from acl_jax.tensor.arrays import Shaped
from acl_jax.tensor.factors import Factors
from acl_jax.tensor.quantization import QTensor, QuantizationInfo


@entry_point
def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | Activation | None = None,
    out_quantization: QuantizationInfo | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> Any:
    """`activation(a @ b + bias)`, with the shapes of `jnp.matmul`.

    The last two axes are matrices and the others broadcast; a vector is one row of `a` or one
    column of `b`. `bias` broadcasts to the result. Sums are float32 for float16 and bfloat16 too.
    A single matrix `b` that is known while tracing is packed once. `precision` is as in `conv2d`.

    Two 8-bit `QTensor`s are summed exactly, and the rest is as in `fully_connected`.
    """
    choice = with_precision(backend, precision)
    if isinstance(a, QTensor) and isinstance(b, QTensor):
        ending = {"activation": activation, "out_quantization": out_quantization}
        return multiply_quantized(
            a, b, bias, _product_shape(a.shape, b.shape), **ending, backend=backend
        )
    if isinstance(a, QTensor) or isinstance(b, QTensor) or out_quantization is not None:
        raise ValidationError(
            "a and b must both be QTensors, or be floats with no out_quantization"
        )
    left, right = parse_weights("a", a), parse_weights("b", b)
    shape = _product_shape(left.shape, right.shape)
    addend = None if bias is None else _parse_bias(bias, shape)
    if right.ndim == 1 and left.ndim == 2:  # this way round, a `vmap` of vectors makes rows
        left, right, factors = right, left, Factors("dense", transpose_b=True)
    elif right.ndim <= 2:
        right, factors = (
            rearrange(right, _as_column) if right.ndim == 1 else right,
            Factors("dense"),
        )
    else:
        rank, factors = max(left.ndim, right.ndim), Factors()
        left, right = (jnp.expand_dims(materialize(x), range(rank - x.ndim)) for x in (left, right))

    full = _shape(left, right, None, None, factors=factors).shape
    row, residual = None, None
    if addend is not None and addend.shape == shape[-1:] == full[-1:]:
        row = addend
    elif addend is not None:
        residual = jnp.broadcast_to(addend, shape).reshape(full)
    options: dict[str, Any] = {"activation": parse_activation(activation), "backend": choice}
    return multiply(materialize(left), right, row, residual, factors=factors, **options).reshape(
        shape
    )


def multiply(
    a: jax.Array,
    b: Weights,
    bias: Weights | None = None,
    residual: jax.Array | None = None,
    *,
    factors: Factors,
    activation: Activation | None = None,
    backend: str | Choice | None,
) -> jax.Array:
    """The general form: the primitive, with mixed dtypes and any activation."""
    dtype = jnp.promote_types(a.dtype, b.dtype)
    is_fused = activation is None or activation.name in FUSED_ACTIVATIONS
    values: jax.Array = _matmul.bind(
        *(None if x is None else with_dtype(x, dtype) for x in (a, b, bias, residual)),
        backend=backend,
        factors=factors,
        activation=activation if is_fused else None,
    )
    return values if is_fused else apply_activation(values, activation)


def _as_column(vector: jax.Array) -> jax.Array:
    return vector[:, None]


def _product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of `jnp.matmul`'s result."""
    if not a or not b:
        raise ValidationError(f"a and b must have at least one axis; got shapes {a} and {b}")
    if a[-1] != (depth := b[-min(2, len(b))]):
        raise ValidationError(
            f"a has {a[-1]} columns, but b has {depth} rows; their shapes are {a} and {b}"
        )
    try:
        batch = jnp.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValidationError(
            f"the batch axes of a and b do not broadcast together; their shapes are {a} and {b}"
        ) from None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _parse_bias(bias: object, shape: tuple[int, ...]) -> jax.Array:
    values = parse_floats("bias", bias).dense()
    sizes = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValidationError(
            f"bias must broadcast to the result's shape, {shape}; got shape {values.shape}"
        )
    return values


def _swap_if(is_transposed: bool, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape


def _shape(
    a: Shaped,
    b: Shaped,
    bias: Shaped | None,
    residual: Shaped | None,
    *,
    factors: Factors,
    **_: Any,
) -> Struct:
    shape: tuple[int, ...] = a.shape[-1], b.shape[-1]
    if factors.form != "summed":
        shape = _product_shape(
            _swap_if(factors.transpose_a, a.shape), _swap_if(factors.transpose_b, b.shape)
        )
    if residual is not None and factors.form == "batched":
        shape = jnp.broadcast_shapes(shape, residual.shape)
    return Struct(shape, a.dtype)


def _definition(
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    factors: Factors,
    activation: Activation | None,
) -> jax.Array:
    wide = accumulator_dtype(a.dtype)
    left, right = a.astype(wide), b.astype(wide)
    left, right = (
        left.mT if factors.transpose_a else left,
        right.mT if factors.transpose_b else right,
    )
    if factors.form == "summed":
        total = jnp.tensordot(
            left, right, [list(range(a.ndim - 1))] * 2, precision=lax.Precision.HIGHEST
        )
    elif factors.form == "dense":
        total = jnp.tensordot(left, right, 1, precision=lax.Precision.HIGHEST)
    else:
        total = jnp.matmul(left, right, precision=lax.Precision.HIGHEST)
    for addend in bias, residual:
        if addend is not None:
            total += jnp.expand_dims(addend.astype(wide), range(total.ndim - addend.ndim))
    return apply_activation(total, activation).astype(a.dtype)


def _bare_product(a: Weights, b: Weights, factors: Factors, backend: Choice) -> jax.Array:
    product: jax.Array = _matmul.bind(
        a, b, None, None, backend=backend, factors=factors, activation=None
    )
    return product


def _jvp(
    operands: Sequence[Any],
    tangents: Sequence[jax.Array | None],
    backend: Choice,
    *,
    factors: Factors,
    activation: Activation | None,
) -> tuple[jax.Array, jax.Array]:
    (a, b, *_), (da, db, dbias, dresidual) = operands, tangents
    clamp = activation if activation and activation.bounds else None  # its result shows its slope
    result = _matmul.bind(*operands, backend=backend, factors=factors, activation=clamp)
    terms = [
        _bare_product(left, right, factors, backend.lenient())
        for left, right in ((da, b), (a, db))
        if left is not None and right is not None
    ]
    terms += [x for x in (dbias, dresidual) if x is not None]
    sharding = jax.typeof(result).sharding
    spread = (jnp.broadcast_to(x, result.shape, out_sharding=sharding) for x in terms)
    change = functools.reduce(operator.add, spread)
    if activation is None or clamp:
        return result, zero_where_clamped(change, result, clamp)
    return jax.jvp(activation, (result,), (change,))


def _pull_back(
    operands: Sequence[Any],
    cotangents: Sequence[jax.Array],
    backend: Choice,
    *,
    factors: Factors,
    activation: None,
) -> dict[int, jax.Array]:
    """The cotangent of the operand that is None, in the order in which that is stored."""
    (a, b, *_), (g,), (form, flips_a, flips_b) = operands, cotangents, factors
    if a is None and b is None:
        raise TypeError("matmul is not linear in both operands together, so has no transpose")
    if form == "summed":
        product = (b, g, Factors("dense", False, True)) if a is None else (a, g, Factors("dense"))
    elif a is None and flips_a:
        product = b, g, Factors(form, flips_b, True)
    elif a is None:
        product = g, b, Factors(form, False, not flips_b)
    elif form == "dense":
        product = (g, a, Factors("summed")) if flips_b else (a, g, Factors("summed"))
    elif flips_b:
        product = g, a, Factors(form, True, flips_a)
    else:
        product = a, g, Factors(form, not flips_a, False)
    return {0 if a is None else 1: _bare_product(*product, backend)}


def _is_linear(invocation: Invocation) -> bool:
    return invocation.options["activation"] is None and invocation.slots[2:] == (None, None)


def _batch(options: Mapping[str, Any]) -> Batch:
    return _BATCHES[options["factors"].form]


_BATCHES = {
    "batched": Batch("*,*,,*->*", 2, broadcasts=True),
    "dense": Batch("*,,,*->*", 1),
    "summed": Batch("*,*,,->", 1),
}
_matmul = Operator(
    "matmul", _shape, _definition, _batch, jvp=_jvp, pull_back=_pull_back, is_linear=_is_linear
)
