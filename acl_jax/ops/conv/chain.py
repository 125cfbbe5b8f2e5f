"""Up to three convolutions in a row as one primitive, so that a kernel can keep them in cache."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax

from acl_jax.core.axes import Batch
from acl_jax.core.choice import Choice
from acl_jax.core.derivatives import jvp_where_given
from acl_jax.core.geometry import Geometry
from acl_jax.core.operator import Operator
from acl_jax.ops.activation import Activation
from acl_jax.ops.conv.convolution import convolve
from acl_jax.tensor.view import as_array

Links = tuple[tuple[Geometry, Activation | None], ...]


def convolve_chain(
    x: Any, residual: Any, weights: Sequence[Any], links: Links, backend: str | Choice | None
) -> jax.Array:
    """Runs one convolution for each link, each on the result of the one before.

    `weights` holds a `w` and a `bias` for each, and the last adds `residual`. Everything is
    float32, every activation is one of `FUSED_ACTIVATIONS`, and there is no input dilation.
    """
    x, residual = (array if array is None else as_array("x", array) for array in (x, residual))
    result: jax.Array = _chain.bind(x, residual, *weights, backend=backend, links=links)
    return result


def _convolve_each(x: Any, residual: Any, *weights: Any, links: Links, backend: Any = "xla") -> Any:
    for index, (geometry, activation) in enumerate(links):
        w, bias = weights[2 * index : 2 * index + 2]
        addend = residual if index == len(links) - 1 else None
        x = convolve(x, w, bias, addend, geometry=geometry, activation=activation, backend=backend)
    return x


def _shape(*operands: Any, links: Links) -> Any:
    return jax.eval_shape(lambda *arrays: _convolve_each(*arrays, links=links), *operands)


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], backend: Choice, links: Links) -> Any:
    function = functools.partial(_convolve_each, links=links, backend=backend.lenient())
    return jvp_where_given(function, operands, tangents)


_chain = Operator("conv2d_chain", _shape, _convolve_each, Batch("*,*,,,,,,->*"), jvp=_jvp)
