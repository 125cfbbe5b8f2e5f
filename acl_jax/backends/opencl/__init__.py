"""The `opencl` back end: devices, programs, and the custom call that runs a job on host arrays."""

from acl_jax.backends.opencl.backend import OPENCL

__all__ = ["OPENCL"]
