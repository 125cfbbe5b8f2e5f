"""Plans the activation of an 8-bit tensor, which is a table."""

from __future__ import annotations

import dataclasses

import numpy as np

from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch, Launches
from acl_jax.backends.cpu.temporaries import count_uses
from acl_jax.core.call import Call
from acl_jax.core.job import Job

_LAYERS = "int8_conv", "int8_depthwise", "int8_winograd"  # their buffers end in result and table


@CPU.implements("lookup", views="none")
def plan_lookup(call: Call) -> Launches:
    plan = {"count": call.result.size, "table": call.options["table"]}
    return [Launch("lookup", plan, [call.operands[0], call.result])]


@CPU.refines_jobs
def fuse_tables(job: Job) -> Job:
    """Makes each table part of the layer before it, if nothing else uses that layer's result."""
    uses, launches = count_uses(job), list[Launch]()
    for launch in job.launches:
        if launch.kernel == "lookup" and launches and _is_open_layer(layer := launches[-1]):
            source, target = launch.buffers
            if layer.buffers[-2] is source and uses[id(source)] == 2:
                table = np.frombuffer(launch.plan["table"], np.uint8)
                launches[-1] = layer.replace(buffers=[*layer.buffers[:-2], target, table])
                continue
        launches.append(launch)
    return dataclasses.replace(job, launches=launches)


def _is_open_layer(launch: object) -> bool:
    return isinstance(launch, Launch) and launch.kernel in _LAYERS and launch.buffers[-1] is None
