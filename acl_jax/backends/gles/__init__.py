"""The `gles` back end: plans for the compute shaders in `kernels/gles`."""

from acl_jax.backends.gles import pad

__all__ = ["pad"]
