"""Makes a kernel go one byte too far in a buffer that XLA has packed among others."""

import jax
import numpy as np

from acl_jax.backends.cpu import isa
from acl_jax.backends.cpu.backend import launch
from acl_jax.core.call import Call, Operand


def look_up(x, count):
    call = Call("lookup", (), (Operand.fresh(x.shape, x.dtype),), {}, isa.allowed()[-1])
    return launch(call, "lookup", {"count": count, "table": bytes(256)}, [x])


jax.jit(lambda x: look_up(look_up(look_up(x, 100), 101), 100))(
    np.ones(100, "u1")
).block_until_ready()
