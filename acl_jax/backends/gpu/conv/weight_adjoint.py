"""Plans the gradient of a convolution in its weights."""

from __future__ import annotations

import math

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.program import Program, divisor, largest_buffer
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call
from acl_jax.core.job import Buffer

_ITEMS_PER_UNIT = 2048
_SMALLEST_SLAB = 32  # pixels


@implements(
    "conv2d_weight_adjoint", why_unsupported=unless_dtype(*FLOATS), views="none", widen=True
)
def plan_weight_adjoint(call: Call, target: Target) -> list[Launch]:
    operands, geometry, weights = call.operands[:2], call.options["geometry"], call.result.size
    x, cotangent = map(Image.of, operands)
    filter = FilterBank.of(call.result.shape, geometry.groups)
    axes = (
        ceil_div(filter.filters, 4),
        filter.groups,
        ceil_div(filter.channels, 4),
        filter.w,
        filter.h,
    )
    pixels, blocks = cotangent.n * cotangent.h * cotangent.w, math.prod(axes)
    wanted = ceil_div(_ITEMS_PER_UNIT * target.units, blocks)
    slab_pixels = max(_SMALLEST_SLAB, ceil_div(pixels, wanted))
    slabs = ceil_div(pixels, slab_pixels)
    walks = zip(
        geometry.padding, geometry.stride, geometry.dilation, geometry.input_dilation, strict=True
    )
    plan = {
        "images": [x, cotangent],
        "walks": [
            (-sides[0], stride, dilation, divisor(gap)) for sides, stride, dilation, gap in walks
        ],
        "lengths": list(map(divisor, (cotangent.w, cotangent.h, *axes))),
        "sizes": [filter.channels, filter.filters, weights, pixels, slabs, slab_pixels],
    }
    reach = max(geometry.spread((x.h, x.w))) + sum(
        abs(n) for sides in geometry.padding for n in sides
    )
    source = Program.of("conv_weight_adjoint", max(largest_buffer(call), slabs * weights, reach))
    sums = Buffer(4 * slabs * weights)
    return [
        Launch(source, "sum_slabs", slabs * blocks, [*operands, sums], plan),
        Launch(source, "add_slabs", weights, [sums, call.result], plan),
    ]
