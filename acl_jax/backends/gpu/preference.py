"""Values for a planner's `beats_xla`, which says what `auto` gives to our CUDA kernels.

Each planner's was measured against XLA on an H200. A tie goes to XLA, which can fuse its version
with the neighbours.
"""

from __future__ import annotations

from acl_jax.core.call import Call

_MEDIUM_BYTES, _LARGE_BYTES = 24 << 20, 384 << 20  # in a call's largest array


def always(call: Call) -> bool:
    return True


def if_medium(call: Call) -> bool:
    return _largest_bytes(call) >= _MEDIUM_BYTES


def if_large(call: Call) -> bool:
    return _largest_bytes(call) >= _LARGE_BYTES


def _largest_bytes(call: Call) -> int:
    return max(array.nbytes for array in (*call.operands, *call.results) if array is not None)
