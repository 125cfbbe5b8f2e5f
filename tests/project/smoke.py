"""Uses an installed acl_jax, with only its own dependencies. check_install.sh runs this."""

import os
import sys
from pathlib import Path

import jax
import numpy as np
from jax import lax

import acl_jax as acl

assert Path(acl.__file__).is_relative_to(sys.prefix), f"{acl.__file__} is not the installed copy"
rng = np.random.default_rng(0)
images = rng.standard_normal((2, 12, 12, 8), np.float32)
weights = rng.standard_normal((3, 3, 8, 16), np.float32)
backends = [device.backend for device in acl.devices()]


def model(x):
    x = lax.conv_general_dilated(x, weights, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    return lax.reduce_window(jax.nn.relu(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def with_gradient(function):
    return jax.jit(lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x)))


required = {"cpu", "opencl", "gles"} if os.environ.get("ACL_JAX_TEST_REQUIRE_DEVICES") else {"cpu"}
assert required <= {name.partition(":")[0] for name in backends}, backends
for name in backends:
    padded = acl.pad(images, 1, "reflect", backend=name)
    np.testing.assert_array_equal(padded, np.pad(images, 1, "reflect"), name)

want = with_gradient(model)(images)
for name in (name for name in backends if name.startswith("cpu")):
    program = with_gradient(acl.accelerate(model, backend=name)).lower(images).compile()
    assert program.as_text().count('custom_call_target="acl_cpu') >= 4, name
    for ours, theirs in zip(program(images), want, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max(), err_msg=name)

print(f"The wheel works on Python {sys.version.split()[0]}, JAX {jax.__version__}:", *backends)
