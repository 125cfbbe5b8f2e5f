"""Values for a planner's `beats_xla`, which says what `auto` gives to our CUDA kernels.

Each planner's was measured against XLA on an H200. A tie goes to XLA, which can fuse its version
with the neighbours.
"""

from __future__ import annotations

from acl_jax.core.call import Call


def always(call: Call) -> bool:
    return True


def if_medium(call: Call) -> bool:
    """From 24 MiB in the largest array."""
    return _largest_bytes(call) >= 24 << 20


def if_large(call: Call) -> bool:
    """From 384 MiB in the largest array."""
    return _largest_bytes(call) >= 384 << 20


def _largest_bytes(call: Call) -> int:
    return max(array.nbytes for array in (*call.operands, *call.results) if array is not None)
