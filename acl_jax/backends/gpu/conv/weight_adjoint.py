"""Plans the gradient of a convolution in its weights."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Argument, Launch
from acl_jax.backends.gpu.matmul.matrices import Matrices
from acl_jax.backends.gpu.matmul.product import Patches, Products, Sweep, plan_products
from acl_jax.backends.gpu.matmul.tiles import choose_cut
from acl_jax.backends.gpu.program import WIDE_FROM, Program, divisor, divisors, largest_buffer
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, dense_strides
from acl_jax.core.job import Buffer

_NARROWEST_GROUP = 16  # channels or filters; fewer would leave most of a tile empty
_MOST_TAPS = 7  # in a row, for the depthwise kernel, which keeps their sums in registers
_ADDED_SLABS = 96  # by one item
_SMALLEST_SLAB = 32  # pixels; smaller slabs would cost more to add up than to sum


@implements(
    "conv2d_weight_adjoint",
    "conv3d_weight_adjoint",
    why_unsupported=unless_dtype(*FLOATS),
    views="none",
    widen=True,
)
def plan_weight_adjoint(call: Call, target: Target) -> list[Launch]:
    geometry, (*_, channels, columns) = call.options["geometry"], call.result.shape
    is_narrow = geometry.groups > 1 and min(channels, columns // geometry.groups) < _NARROWEST_GROUP
    if not is_narrow and max(geometry.input_dilation) == 1 and _reach(call) < WIDE_FROM:
        products = _as_products(call)
        if (cut := choose_cut(products.sizes, target, is_along_depth=False)).tile.slice:
            factors = dataclasses.replace(
                call, operands=(*call.operands[:2], None, None), options={}
            )
            return plan_products(factors, products, cut)
    return _plan_slabs(call, target)


def _reach(call: Call) -> int:
    """How far from the input's first pixel a tap can be."""
    geometry = call.options["geometry"]
    spread: int = max(geometry.spread(geometry.size_of(call.operands[0].shape)))
    return spread + sum(abs(n) for sides in geometry.padding for n in sides)


def _as_products(call: Call) -> Products:
    """For each group, the input's patches times the cotangent, summed over the pixels."""
    (x, cotangent), geometry = call.operands[:2], call.options["geometry"]
    *window, channels, columns = call.result.shape
    filters, rank, strides = columns // geometry.groups, geometry.rank, dense_strides(x.shape)
    sweeps = [
        Sweep(
            divisor(geometry.size_of(cotangent.shape)[axis]),
            divisor(window[axis]),
            -geometry.padding[axis][0],
            geometry.stride[axis],
            geometry.dilation[axis],
            geometry.size_of(x.shape)[axis],
            strides[axis - rank - 1],
        )
        for axis in reversed(range(rank))
    ]
    patches = Patches(tuple(sweeps), divisor(channels), math.prod(x.shape[-rank - 1 :]))
    sizes = math.prod(window) * channels, filters, cotangent.size // columns
    rows = Matrices(0, (filters,), columns, 1)  # of the cotangent, and of the result
    is_pointwise = math.prod(window) == 1 == max(geometry.stride) and not np.any(geometry.padding)
    inputs = Matrices(0, (channels,), *((1, x.shape[-1]) if is_pointwise else (0, 0)))
    return Products(
        (geometry.groups,),
        *sizes,
        inputs,
        rows.transposed(),
        rows,
        rows,
        None if is_pointwise else patches,
    )


def _plan_slabs(call: Call, target: Target) -> list[Launch]:
    operands, geometry, weights = call.operands[:2], call.options["geometry"], call.result.size
    x, cotangent = map(Image.of, operands)
    bank = FilterBank.of(call.result.shape, geometry.groups)
    depths = [(1, *geometry.size_of(each.shape))[-3] for each in operands]
    axes = {
        "filter_quads": ceil_div(bank.filters, 4),
        "groups": bank.groups,
        "channel_quads": ceil_div(bank.channels, 4),
        "taps_x": bank.w,
        "taps_y": call.result.shape[-4],
        "taps_z": bank.h // call.result.shape[-4],
    }
    is_depthwise = bank.channels == bank.filters == 1 and bank.groups % 4 == 0
    taps = bank.w if is_depthwise and bank.w <= _MOST_TAPS else 0
    axes |= {"groups": bank.groups // 4, "taps_x": 1} if taps else {}
    pixels, blocks = cotangent.n * cotangent.h * cotangent.w, math.prod(axes.values())
    wanted = ceil_div(target.resident_items, blocks)
    slab_pixels = max(_SMALLEST_SLAB, ceil_div(pixels, wanted))
    slabs = ceil_div(pixels, slab_pixels)
    *deep, down, across = (
        {
            "first": -geometry.padding[axis][0],
            "stride": geometry.stride[axis],
            "dilation": geometry.dilation[axis],
            "spacing": divisor(geometry.input_dilation[axis]),
        }
        for axis in range(geometry.rank)
    )
    plan = {
        "x": x,
        "cotangent": cotangent,
        "deep": deep[0]
        if deep
        else {"first": 0, "stride": 1, "dilation": 1, "spacing": divisor(1)},
        "x_planes": depths[0],
        "down": down,
        "across": across,
        **divisors(width=cotangent.w, height=cotangent.h, planes=depths[1], **axes),
        "channels": bank.channels,
        "filters": bank.filters,
        "weights": weights,
        "pixels": pixels,
        "slabs": slabs,
        "slab_pixels": slab_pixels,
    }
    largest = max(largest_buffer(call), slabs * weights, _reach(call))
    source = Program.of("conv_weight_adjoint", largest, DEPTHWISE_TAPS=taps)
    kernel, items = "sum_depthwise_slabs" if taps else "sum_slabs", slabs * blocks
    launches, read = [], list[Argument](operands)
    while True:
        sums = Buffer(slabs * call.result.nbytes) if slabs > 1 else call.result
        launches.append(Launch(source, kernel, items, [*read, sums], plan))
        if slabs == 1:
            return launches
        plan = plan | {"slabs": slabs, "slab_pixels": _ADDED_SLABS}
        kernel, read, slabs = "add_slabs", [sums], ceil_div(slabs, _ADDED_SLABS)
        items = slabs * weights
