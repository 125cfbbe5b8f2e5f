"""The back ends. Each turns an operator and its shapes into a plan for native code."""

from acl_jax.backends import cpu, cuda, gles, opencl

__all__ = ["cpu", "cuda", "gles", "opencl"]
