"""The `cpu` back end: plans for the SIMD kernels in `kernels/cpu`. One module per family."""

from acl_jax.backends.cpu import (  # noqa: F401  (each registers its planners)
    conv,
    conv_weight_adjoint,
    int8_conv,
    nms,
    normalize,
    pad,
    pool,
    resample,
    reshuffle,
    response_norm,
    roi_align,
    roi_pool,
    space_batch,
)

__all__ = [
    "conv",
    "conv_weight_adjoint",
    "int8_conv",
    "nms",
    "normalize",
    "pad",
    "pool",
    "resample",
    "reshuffle",
    "response_norm",
    "roi_align",
    "roi_pool",
    "space_batch",
]
