"""Pooling that gives what a model's `lax.reduce_window` gives, for `accelerate`.

It differs from `pool2d` in two ways. A mean is a sum and then a division, so that of equal whole
numbers is exact. The derivative of a maximum is JAX's own, even at ties and beside a NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.derivatives import jvp_where_given
from acl_jax.core.operator import Operator
from acl_jax.ops.movement.pad import copy_into
from acl_jax.ops.sampling.pool import parse_sweeps, pool2d, pooled_shape, window_maxima
from acl_jax.tensor.arguments import Pair
from acl_jax.tensor.layout import hwc, over_pixels
from acl_jax.tensor.view import SubTensor


def pool_as_lax(
    x: jax.Array,
    kind: str,
    *,
    window: Pair,
    stride: Pair,
    padding: tuple[Pair, Pair],
    exclude_padding: bool,
    layout: str,
    backend: Choice,
    out: SubTensor | None = None,
) -> jax.Array:
    """`pool2d` of the kind "max", "sum" or "avg". With `out`, it has `pool2d`'s derivative."""
    pool = functools.partial(
        pool2d, x, window=window, stride=stride, padding=padding, layout=layout, backend=backend
    )
    rows, columns = parse_sweeps(hwc(x.shape, layout)[:2], window, stride, padding, False)
    if kind == "max" and out is None and jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.asarray(
            _maxima.bind(x, rows=rows, columns=columns, layout=layout, backend=backend)
        )
    # Kernels weigh each pixel. That is exact for a power of two, or once rounded to a half float.
    is_exact = x.dtype != np.float32 or (math.prod(window).bit_count() == 1 and not exclude_padding)
    if kind != "avg" or is_exact:
        return jnp.asarray(pool(kind, exclude_padding=exclude_padding, out=out))
    counts: jax.Array | int = math.prod(window)
    if exclude_padding:
        counts = over_pixels(
            (jnp.asarray(s.divisors(True), x.dtype) for s in (rows, columns)), layout
        )
    means = jnp.asarray(pool("sum")) / counts
    return means if out is None else copy_into(means, out, backend=backend)


def _maxima_jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], backend: Choice, **options: Any
) -> tuple[jax.Array, jax.Array]:
    change = _gather.bind(*operands, *tangents, backend=backend.lenient(), **options)
    return _maxima.bind(*operands, backend=backend, **options), change


def _gather_definition(x: jax.Array, change: jax.Array, **options: Any) -> jax.Array:
    return jnp.asarray(
        jvp_where_given(functools.partial(window_maxima, **options), [x], [change])[1]
    )


_maxima = Operator("lax_max_pool", pooled_shape, window_maxima, Batch("*->*"), jvp=_maxima_jvp)
# No kernel runs this: the order in which forward mode breaks ties is XLA's own.
_gather = Operator(
    "max_pool_gather",
    pooled_shape,
    _gather_definition,
    Batch("*,*->*"),
    linear={1: "max_pool_scatter"},
)
