"""Plans the copying of windows into channels: one gather, whose reads overlap."""

from __future__ import annotations

import math

from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launches
from acl_jax.backends.cpu.movement.gather import plan_gather, whole_axis
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, dense_strides


@CPU.implements("patches", why_unsupported=unless_dtype(*FLOATS), views="none")
def plan_patches(call: Call) -> Launches:
    x, patching = call.operands[0], call.options["patching"]
    steps = dict(zip(patching.axes, x.strides[-3:], strict=True))
    for axis, tap, stride, gap in zip("hw", "yx", patching.stride, patching.dilation, strict=True):
        steps[axis], steps[tap] = stride * steps[axis], gap * steps[axis]
    lengths = patching.lengths(x.shape)
    shape = (math.prod(x.shape[:-3]), *(lengths[axis] for axis in patching.result_axes))
    sources = (math.prod(x.shape[-3:]), *(steps[axis] for axis in patching.result_axes))
    return [plan_gather(call, list(map(whole_axis, shape, dense_strides(shape), sources)))]
