"""The `cuda` back end: the OpenCL sources, compiled by NVRTC and launched on XLA's stream."""

from acl_jax.backends.cuda.backend import CUDA

__all__ = ["CUDA"]
