"""The `cpu` back end: plans for the SIMD kernels in `kernels/cpu`. One module per family."""

from acl_jax.backends.cpu import (
    conv,
    conv_weight_adjoint,
    normalize,
    int8_conv,
    pad,
    reshuffle,
    roi_pool,
    space_batch,
)

__all__ = ["conv", "conv_weight_adjoint", "pad", "reshuffle", "roi_pool", "space_batch"]
from acl_jax.backends.cpu import nms, roi_align

__all__ = ["nms", "pad", "reshuffle", "roi_align", "roi_pool", "space_batch"]
__all__ = [
    "conv",
    "conv_weight_adjoint",
    "normalize",
__all__ = [
    "conv",
    "conv_weight_adjoint",
    "int8_conv",
    "pad",
    "reshuffle",
    "roi_pool",
    "space_batch",
]
from acl_jax.backends.cpu import (
    pool,
    resample,
    response_norm,
)

__all__ = ["pad", "pool", "resample", "reshuffle", "response_norm", "roi_pool", "space_batch"]
