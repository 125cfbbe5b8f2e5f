"""Plans `space_to_depth`, `depth_to_space` and `channel_shuffle` as gathers."""

from __future__ import annotations

from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launches
from acl_jax.backends.cpu.movement.gather import plan_gather, whole_axis
from acl_jax.backends.shapes.permutations import RESHUFFLES
from acl_jax.backends.shapes.refusals import unless_whole_bytes
from acl_jax.core.call import Call


@CPU.implements(*RESHUFFLES, why_unsupported=unless_whole_bytes)
def plan_reshuffle(call: Call) -> Launches:
    """Nests the loops so that the result is written in order."""
    loops = sorted(RESHUFFLES[call.name](call), key=lambda loop: -loop[1])
    return [plan_gather(call, [whole_axis(*loop) for loop in loops])]
