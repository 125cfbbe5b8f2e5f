"""The operations that run on our kernels."""

from acl_jax.graph.layers.attention import Attention, AttentionGradients
from acl_jax.graph.layers.concatenation import Concatenation
from acl_jax.graph.layers.convolution import Chain, Convolution, Patches, Product, WeightGradient
from acl_jax.graph.layers.images import MaximumFrom, Pad, Pool, PoolGradient, Resample
from acl_jax.graph.layers.layer import Layer, active_axes, has_layers
from acl_jax.graph.layers.matmul import Matmul
from acl_jax.graph.layers.normalization import Normalization
from acl_jax.graph.layers.rescaling import GlobalMean, Rescale, RescaledConvolution
from acl_jax.graph.layers.standardization import Softmax, Standardization, StandardizationGradients

__all__ = [
    "Attention",
    "AttentionGradients",
    "Chain",
    "Concatenation",
    "Convolution",
    "GlobalMean",
    "Layer",
    "Matmul",
    "MaximumFrom",
    "Normalization",
    "Pad",
    "Patches",
    "Pool",
    "PoolGradient",
    "Product",
    "Resample",
    "Rescale",
    "RescaledConvolution",
    "Softmax",
    "Standardization",
    "StandardizationGradients",
    "WeightGradient",
    "active_axes",
    "has_layers",
]
