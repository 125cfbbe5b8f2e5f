"""What the planners of the norms and of softmax share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from acl_jax.core.call import Call, Operand


def wanted_gradients(call: Call, slots: int) -> Sequence[Operand | None]:
    """For each of a joint adjoint's first operands: the result that is its gradient, if any."""
    found = dict(zip(call.options["wanted"], call.results, strict=True))
    return [found.get(slot) for slot in range(slots)]


def around_axis(call: Call) -> tuple[int, int, int]:
    """The sizes of the result before the option `axis`, along it and after it."""
    shape = call.result.shape
    axis = len(shape) + call.options["axis"]
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
