"""Plans pooling and its derivatives."""

from __future__ import annotations

import math

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, isa_of, threads
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.sampling.resample import plan_weighted_sums
from acl_jax.backends.cpu.sampling.separable import plan_separable
from acl_jax.backends.shapes import sampling
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand

_BAND_BYTES = 128 << 10  # of the image, in one piece of work
_SMALL_PLANE = 4096  # pixels; larger ones are as fast row by row, and round less that way
_STAGING_LIMIT = 8 << 20  # bytes of the image in a thread's scratch
_ROWS_PER_REPEAT = 8  # a band's own rows, for each one that it computes again
# The least that is worth a piece of a mean, each of which writes a row of sums.
_SUMMED_PIXELS, _SUMMED_ELEMENTS = 24, 16 << 10
_BLOCK_CHANNELS = 64  # threads share out channels in multiples of this


@CPU.implements(
    "max_pool",
    "lax_max_pool",
    why_unsupported=sampling.unless_poolable(*FLOATS, *sampling.MAX_POOL_INTEGERS),
    widen=True,
)
def plan_max_pool(call: Call) -> Launches:
    if _is_global(call):
        return _plan_global(call, weight=None)
    taps = [sweep.taps() for sweep in sampling.sweeps(call)]
    launch = plan_separable(call, "max_pool", taps, None, call.options["layout"])
    if call.result.dtype != np.float32 or dict(launch.plan)["method"] != "channels":
        return [launch]
    # Rounding keeps the order of numbers, so it may as well come first.
    halves = {0: "source_type", len(launch.buffers) - 1: "result_type"}
    return [launch.replace(halves=halves, keeps_type=True)]


@CPU.implements(
    "avg_pool",
    "avg_pool_adjoint",
    *sampling.WINDOW_SUMS,
    why_unsupported=sampling.unless_poolable(*FLOATS),
    widen=True,
)
def plan_avg_pool(call: Call) -> Launches:
    taps = sampling.pooling_taps(call)
    if call.name in ("avg_pool", "window_sum") and _is_global(call):
        return _plan_global(call, weight=math.prod(float(each.weights[0, 0]) for each in taps))
    return plan_weighted_sums(call, taps, call.options["layout"])


def _is_global(call: Call) -> bool:
    """Whether one window covers each plane, and the planes are small and follow one another."""
    x, sweeps = call.operands[0], sampling.sweeps(call)
    return (
        call.options["layout"] == "NCHW"
        and x.dtype == np.float32
        and x.shape[-2] * x.shape[-1] <= _SMALL_PLANE
        and x.is_whole
        and call.result.is_whole
        and all(s.outputs == 1 and s.taps().count[0] == s.inputs for s in sweeps)
    )


def _plan_global(call: Call, weight: float | None) -> Launches:
    """A mean with this `weight` for each pixel, or without one the maximum."""
    x = call.operands[0]
    size = x.shape[-2] * x.shape[-1]
    plan = {
        "planes": call.result.size,
        "plane_size": size,
        "planes_per_item": round_up(ceil_div(_BAND_BYTES, 4 * size), isa_of(call).lanes),
        "is_max": weight is None,
        "weight": weight or 0.0,
    }
    return [Launch("global_pool", plan, [x, call.result])]


@CPU.implements("channel_means", why_unsupported=unless_dtype("float32"), views="none")
def plan_channel_means(call: Call) -> Launches:
    x = call.operands[0]
    image = Image.of(x)
    pixels = image.h * image.w
    pieces = min(ceil_div(pixels, _SUMMED_PIXELS), ceil_div(pixels * image.c, _SUMMED_ELEMENTS))
    plan = {
        "images": image.n,
        "pixels": pixels,
        "channels": image.c,
        "pieces": pieces,
        "divisor": call.options["divisor"],
    }
    sums = Operand.fresh((image.n, pieces, image.c), np.float32) if pieces > 1 else None
    return [Launch("channel_means", plan, [x, sums, call.result])]


@CPU.implements("sum_pool", why_unsupported=sampling.unless_poolable("int8", "uint8"))
def plan_sum_pool(call: Call) -> Launches:
    taps = [sweep.taps() for sweep in sampling.sweeps(call)]
    ones = [each.weights.astype(np.int32) for each in taps]
    return plan_weighted_sums(call, taps, call.options["layout"], ones)


@CPU.implements(
    "max_pool_tangent",
    "max_pool_adjoint",
    "max_pool_scatter",
    why_unsupported=unless_dtype(*FLOATS),
    views="none",
    widen=True,
)
def plan_max_pool_derivative(call: Call) -> Launches:
    (x, change), (rows, columns), isa = call.operands, sampling.sweeps(call), isa_of(call)
    image = Image.of(x, call.options["layout"])
    images, channels = (
        (image.n, image.c) if call.options["layout"] == "NHWC" else (image.n * image.c, 1)
    )
    shared = rows.window // rows.stride  # output rows that a band may repeat from the one before

    def band(pixel_bytes: int) -> tuple[int, int]:
        wanted = _BAND_BYTES // (rows.stride * columns.inputs * pixel_bytes)
        count = min(
            rows.outputs, max(wanted, 1, _ROWS_PER_REPEAT * ((rows.window - 1) // rows.stride))
        )
        reach = (count + shared + 1) * rows.stride + rows.window
        return count, min(rows.inputs, reach)

    staging_bytes = band(isa.vector_bytes)[1] * columns.inputs * isa.vector_bytes
    staged = channels == 1 and images > 1 and staging_bytes <= _STAGING_LIMIT
    staged = staged and shared * columns.outputs * isa.vector_bytes <= _STAGING_LIMIT
    band_rows, band_inputs = band(isa.vector_bytes if staged else 4 * channels)
    blocks = ceil_div(threads(), images * ceil_div(rows.outputs, band_rows))
    plan = {
        "images": images,
        "channels": channels,
        "rows": rows,
        "columns": columns,
        "staged": staged,
        "band_rows": band_rows,
        "band_inputs": band_inputs,
        "block_channels": round_up(ceil_div(channels, blocks), _BLOCK_CHANNELS),
    }
    return [Launch(call.name, plan, [x, change, call.result])]
