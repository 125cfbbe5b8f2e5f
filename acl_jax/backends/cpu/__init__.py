"""The `cpu` back end: plans for the SIMD kernels in `kernels/cpu`. One module per family."""

from acl_jax.backends.cpu import pad, reshuffle, roi_pool, space_batch

__all__ = ["pad", "reshuffle", "roi_pool", "space_batch"]
