"""`storage="float16"`: runs an operator on float16 images and weights.

The conversions on either side are glue. Between two operators they cancel.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from acl_jax.core.backend import Implementation
from acl_jax.core.invocation import Constant, Invocation, Options, Runner, Struct
from acl_jax.core.labels import argument_labels
from acl_jax.core.lowering import abstract_call


def run_in_float16(
    implementation: Implementation, run: Runner, invocation: Invocation, args: Sequence[jax.Array]
) -> list[jax.Array]:
    """`run(invocation, args)`, through float16 where the kernel has that."""
    narrow = _narrow(invocation) if _applies(implementation, invocation, args) else None
    if narrow is None:
        return run(invocation, args)
    labels = argument_labels(invocation, len(args))
    is_image = [i in (0, invocation.parent) or label == "*" for i, label in enumerate(labels)]
    dtypes = [np.float16 if image else arg.dtype for arg, image in zip(args, is_image, strict=True)]
    types = [Struct(arg.shape, dtype) for arg, dtype in zip(args, dtypes, strict=True)]
    if implementation.why_unsupported(abstract_call(narrow, types)):
        return run(invocation, args)
    (result,) = run(narrow, [arg.astype(dtype) for arg, dtype in zip(args, dtypes, strict=True)])
    return [result.astype(np.float32)]


def _applies(
    implementation: Implementation, invocation: Invocation, args: Sequence[jax.Array]
) -> bool:
    return (
        implementation.float16_storage
        and not implementation.widen
        and invocation.slots[0] == 0
        and args[0].dtype == np.float32
        and invocation.options.get("packing") is None  # `prepare` has settled the weights' dtype
    )


def _narrow(invocation: Invocation) -> Invocation | None:
    """The invocation with float16 weights and fill, or None if they are too large for that."""
    slots, options = list(invocation.slots), dict(invocation.options)
    for index, slot in enumerate(slots):
        if isinstance(slot, Constant) and slot.ndim >= 4:
            if (weights := _to_float16(np.asarray(slot.load()))) is None:
                return None
            slots[index] = Constant.of(weights)
    if options.get("fill"):
        if (fill := _to_float16(np.frombuffer(options["fill"], np.float32))) is None:
            return None
        options["fill"] = fill.tobytes()
    return invocation.replace(slots=tuple(slots), options=Options(options))


def _to_float16(values: np.ndarray) -> np.ndarray | None:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return None if np.any(np.isinf(halves) & np.isfinite(values)) else halves
