"""Makes a kernel go one byte too far in a temporary that lies among others."""

import jax
import numpy as np

from acl_jax.backends.cpu import isa
from acl_jax.backends.cpu.backend import CPU
from acl_jax.backends.cpu.launch import Launch
from acl_jax.core.job import Buffer, Job

buffers = [Buffer(100) for _ in range(4)]
launches = [
    Launch("lookup", {"count": count, "table": bytes(256)}, buffers[i : i + 2])
    for i, count in enumerate([100, 101, 100])
]
job = Job(launches, buffers[:1], buffers[-1:])
run = jax.jit(lambda x: CPU.emit(isa.allowed()[-1], job, [x], [x], None))
jax.block_until_ready(run(np.ones(100, "u1")))
