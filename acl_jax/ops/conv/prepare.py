"""`prepare`: packs weights that will be passed as arguments."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acl_jax.core.backend import default_platform, select, with_precision
from acl_jax.core.call import Call, Operand
from acl_jax.core.geometry import Geometry
from acl_jax.core.invocation import Constant, materialize
from acl_jax.errors import ValidationError
from acl_jax.ops.conv.convolution import allows_winograd
from acl_jax.ops.conv.designed import is_designed
from acl_jax.ops.conv.hwio import as_hwio
from acl_jax.ops.conv.layers import conv2d, conv2d_transpose, depthwise_conv2d, fully_connected
from acl_jax.ops.conv.weights import Prepared
from acl_jax.tensor.arguments import entry_point, integer, pair
from acl_jax.tensor.quantization import QTensor


@entry_point
def prepare(w: Any, op: Callable[..., Any] = conv2d, **options: Any) -> Any:
    """Packs weights that will be passed as arguments. `op` accepts the result as its `w`.

    `options` are the keywords that `op` will be called with. The result is an opaque pytree, for
    inference in this process; store and train the plain weights.
    """
    if op not in (conv2d, depthwise_conv2d, conv2d_transpose, fully_connected):
        raise ValidationError(
            f"op must be one of acl's convolutions or fully_connected, got {op!r}"
        )
    if unknown := set(options) - set(inspect.signature(op).parameters):
        raise ValidationError(f"{op.__name__} has no option {', '.join(sorted(unknown))}")
    groups = integer("groups", options.get("groups", 1), 1)
    _, hwio = as_hwio(op.__name__, w, groups)
    stored = hwio.values if isinstance(hwio, QTensor) else hwio
    prepared = Prepared(jax.tree.map(materialize, hwio), None, op.__name__, groups, None)
    if not isinstance(stored, Constant) or op is depthwise_conv2d or hwio.shape[3] % groups:
        return prepared

    stride, dilation = (pair(name, options.get(name, 1)) for name in ("stride", "dilation"))
    field = "input_dilation" if op is conv2d_transpose else "stride"
    geometry = Geometry(dilation=dilation, groups=groups)._replace(**{field: stride})  # type: ignore[arg-type]
    value = np.asarray(stored.load())
    if not isinstance(hwio, QTensor):
        prepared = dataclasses.replace(prepared, is_exact=is_designed(value))
    weights = dataclasses.replace(Operand.of(value), value=value)
    winograd = allows_winograd(options.get("winograd")) and not prepared.is_exact
    settings = {"geometry": geometry, "winograd": winograd}
    choice = with_precision(options.get("backend"), options.get("precision"))
    call = Call("conv2d", (weights, weights), (), settings, "", precision=choice.precision)
    if isinstance(hwio, QTensor):
        settings = {"geometry": geometry, "zero_points": (0, hwio.quantization.zero_point)}
        call = dataclasses.replace(call, name="quantized_conv2d", options=settings)
    selection = select(choice, call, default_platform())
    found = selection and selection.implementation.pack(
        dataclasses.replace(call, device=selection.device)
    )
    if not found:
        return prepared
    return dataclasses.replace(prepared, packing=found[0], packed=jnp.asarray(found[1]))
