"""Plans arithmetic with one number for each channel, and an activation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.epilogue import activation_fields, rescaling_fields
from acl_jax.backends.cpu.launch import Launch, Launches, Memory
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call, Operand, dense_strides

_ITEM_ELEMENTS = 8 << 10  # in one piece of work, which takes a few microseconds


@CPU.implements("rescale", why_unsupported=unless_dtype("float32"))
def plan_rescale(call: Call) -> Launches:
    x, *operands = call.operands
    rescaling = describe_rescaling(x, call.options["activation"], call.options["is_gate"])
    return [launch_rescale(x, operands, call.result, rescaling)]


@CPU.implements("activate", why_unsupported=unless_dtype("float32"), views="none")
def plan_activate(call: Call) -> Launches:
    rescaling = describe_rescaling(call.result, call.options["activation"], is_gate=False)
    return [launch_rescale(call.operands[0], [None] * 4, call.result, rescaling)]


@CPU.implements("times_slope", why_unsupported=unless_dtype("float32"), views="none")
def plan_times_slope(call: Call) -> Launches:
    activation = activation_fields(call.options["activation"])
    plan = {"count": call.result.size, "item_size": _ITEM_ELEMENTS, "activation": activation}
    return [Launch("times_slope", plan, [*call.operands, call.result])]


def describe_rescaling(images: Operand, activation: Any, is_gate: bool) -> Fields:
    return rescaling_fields(activation, math.prod(images.shape[-3 if is_gate else 0 : -1]))


def launch_rescale(
    x: Operand, operands: Sequence[Memory], result: Operand, rescaling: Fields
) -> Launch:
    """`operands` are the centre, scale, shift and residual."""
    if all(each.strides == dense_strides(each.shape) for each in (x, result)):
        row = Image.of(Operand.fresh((1, x.size // x.shape[-1], x.shape[-1]), x.dtype))
        source, target = (row._replace(offset=each.offset) for each in (x, result))
    else:
        source, target = Image.of(x), Image.of(result)
    plan = {
        "input": source,
        "output": target,
        "rescaling": rescaling,
        "pixels_per_item": ceil_div(_ITEM_ELEMENTS, x.shape[-1]),
    }
    return Launch("rescale", plan, [x, *operands, result])
