"""Plans `normalize`, the image-sized half of batch norm in training, and its adjoint."""

from __future__ import annotations

import math

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.launch import Argument, Launch
from acl_jax.backends.gpu.preference import if_large
from acl_jax.backends.gpu.program import divisor, program
from acl_jax.backends.gpu.sampling.separable import AxisTaps, Images, Separable
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.walk import LANES, enough_items
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.tensor.taps import Taps

_STEPS = 2  # rows for an item of `normalize`
_FEWEST_ROWS = 4  # for an item of the adjoint, which writes two rows of sums


def _lanes(call: Call) -> int:
    return 1 if call.operands[0].shape[-1] % LANES else LANES


def _launch(call: Call, kernel: str, runs: int, result: Argument) -> Launch:
    """A launch with items for the first `runs` rows. Each then takes every `runs`-th row."""
    x, lanes, clamp = call.operands[0], _lanes(call), call.options["clamp"]
    channels = x.shape[-1] // lanes
    low, high = clamp.bounds if clamp else (-math.inf, math.inf)
    plan = {
        "items": runs * channels,
        "size": x.size // lanes,
        "channels": divisor(channels),
        "has_optional": None not in call.operands,
        "low": low,
        "high": high,
    }
    source = program(call, "normalize", LANES=lanes, PACKED=lanes > 1, STEPS=_STEPS)
    buffers = [*(operand or x for operand in call.operands), result]
    return Launch(source, kernel, runs * channels, buffers, plan)


@implements("normalize", why_unsupported=unless_dtype("float32"), views="none")
def plan_normalize(call: Call, target: Target) -> list[Launch]:
    runs = ceil_div(math.prod(call.result.shape[:-1]), _STEPS)
    return [_launch(call, "normalize_rows", runs, call.result)]


@implements(
    "normalize_adjoint", why_unsupported=unless_dtype("float32"), views="none", beats_xla=if_large
)
def plan_adjoint(call: Call, target: Target) -> list[Launch]:
    *pixels, channels = call.operands[0].shape
    wanted = ceil_div(enough_items(target) * _lanes(call), channels)
    runs = min(wanted, ceil_div(math.prod(pixels), _FEWEST_ROWS))
    partial = Images.scratch((1, runs, 1, 2 * channels), np.float32, "NHWC")
    as_pixel = Image.of(Operand.fresh((1, 1, 2 * channels), np.float32))
    all_rows = AxisTaps.of(Taps.from_matrix(np.ones((1, runs))))
    result = Images(call.result, call.result.dtype, as_pixel)
    total = Separable(call, "SUM", partial, result, all_rows, all_rows.identity(1))
    return [_launch(call, "normalize_adjoint", runs, partial.buffer), *total.launches(target)]
