"""Plans a convolution with per-channel arithmetic before or after it.

The usual kernels do that arithmetic as they read or store. For the others it is one more launch.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.conv.forward import plan_conv
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.norm.rescale import describe_rescaling, launch_rescale
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call, Operand

_SCALING_KERNELS = ("conv", "conv_bfloat16", "winograd", "depthwise")  # those that scale their sums


@CPU.implements("conv2d_rescaled", why_unsupported=unless_dtype("float32"))
def plan_rescaled(call: Call) -> Launches:
    (x, w, _, _, _, _, *before), options = call.operands, call.options
    activation, geometry = options["input_activation"], options["geometry"]
    if activation is None and not any(before):
        return _plan_with_scale(call, x)
    if geometry.reads_single_pixels(w.shape[:2]):
        *packing, last = _plan_with_scale(call, x)
        if isinstance(last, Launch) and last.kernel == "conv":
            rescaling = describe_rescaling(call.result, activation, options["is_gate"])
            plan = dict(last.plan, rescales_input=True, rescaling=rescaling)
            return [*packing, Launch("conv", plan, [*last.buffers, *before])]
    rescaled = Operand.fresh(x.shape, x.dtype)
    rescaling = describe_rescaling(x, activation, options["is_gate"])
    first = launch_rescale(x, [*before, None], rescaled, rescaling)
    return [first, *_plan_with_scale(call, rescaled)]


def _plan_with_scale(call: Call, x: Operand) -> Launches:
    """The launches that convolve `x` as it is, and then do all that follows the sums."""
    (_, w, bias, residual, scale, shift, *_), activation = call.operands, call.options["activation"]

    def plan(addend: Operand | None, function: Any) -> Launches:
        options = {**call.options, "activation": function, "packing": None}
        operands = x, w, bias, addend, None
        return plan_conv(
            dataclasses.replace(call, name="conv2d", operands=operands, options=options)
        )

    *packing, last = plan(residual, activation)
    if scale is None or last.kernel in _SCALING_KERNELS:
        shift = scale and (shift or no_shift(scale.size, activation))
        return [*packing, last.replace(buffers=[*last.buffers, scale, shift])]
    rescaling = describe_rescaling(call.result, activation, is_gate=False)
    ending = launch_rescale(call.result, [None, scale, shift, residual], call.result, rescaling)
    return [*plan(None, None), ending]


def no_shift(filters: int, activation: Any) -> np.ndarray:
    """Minus zeros, which change nothing, or plus zeros, which a maximum with zero makes of them."""
    is_rectified = activation and activation.bounds and activation.bounds[0] == 0
    return np.full(filters, 0.0 if is_rectified else -0.0, np.float32)
