"""Plans `space_to_batch` and `batch_to_space`, static and traced."""

from __future__ import annotations

import math

import numpy as np

from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.job import Launch
from acl_jax.backends.gpu.program import program, widest_unit
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.plan import Image, fill_pattern
from acl_jax.backends.refusals import unless_whole_bytes
from acl_jax.core.call import Call

_TO_BATCH = ("space_to_batch", "batch_to_space_adjoint")
_TO_SPACE = ("batch_to_space", "space_to_batch_adjoint")


@implements(
    *[prefix + name for prefix in ("", "traced_") for name in _TO_BATCH + _TO_SPACE],
    refuses=unless_whole_bytes,
)
def plan_space_batch(call: Call, target: Target) -> list[Launch]:
    source, layout = call.operands[0], call.options["layout"]
    images, size = [Image.of(source, layout), Image.of(call.result, layout)], source.dtype.itemsize
    if all(image.c_stride == 1 for image in images):
        scaled = ("offset", "c", "n_stride", "h_stride", "w_stride")
        n = widest_unit(size, [getattr(image, name) for image in images for name in scaled])
        images = [i._replace(**{name: getattr(i, name) // n for name in scaled}) for i in images]
        size *= n
    to_batch = call.name.removeprefix("traced_") in _TO_BATCH
    space, blocks = images if to_batch else images[::-1]
    if len(call.operands) == 2:
        geometry = call.operands[1]
    else:
        geometry = np.array([call.options["block"], *call.options["margins"]], np.int32)
    plan = {
        "space": space,
        "blocks": blocks,
        "block_area": blocks.n // space.n,
        "fill": fill_pattern(call.options["fill"]),
    }
    return [
        Launch(
            program(call, "space_batch", UNIT_BYTES=size),
            "space_to_batch" if to_batch else "batch_to_space",
            math.prod(images[1][1:5]),
            [source, geometry, call.result],
            plan,
        )
    ]
