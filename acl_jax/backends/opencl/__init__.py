"""The `opencl` back end: plans for the kernels in `kernels/opencl`. One module per family."""

from acl_jax.backends.opencl import pad, roi_pool, space_batch

__all__ = ["pad", "roi_pool", "space_batch"]
