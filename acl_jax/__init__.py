"""The Arm Compute Library's vision operators as JAX primitives, on CPU SIMD and OpenCL kernels."""

from acl_jax import compat as _compat  # noqa: F401  (refuses a JAX that is too old)

# isort: split
from acl_jax import _moved  # noqa: F401
from acl_jax import backends as _backends  # noqa: F401  (registers them; opens no device)
from acl_jax.core.backend import Device, devices, use_backend
from acl_jax.core.validate import Status, validate
from acl_jax.device.plugin import jax_device
from acl_jax.errors import BackendError, FallbackWarning, ValidationError
from acl_jax.graph.accelerate import accelerate
from acl_jax.graph.explain import explain
from acl_jax.graph.explain.profile import profile
from acl_jax.graph.int8.calibrate import calibrate
from acl_jax.graph.int8.calibration import Calibration
from acl_jax.graph.keras import accelerate_keras
from acl_jax.graph.tune import tune
from acl_jax.ops.activation import Activation
from acl_jax.ops.conv.layers import conv2d, conv2d_transpose, depthwise_conv2d, fully_connected
from acl_jax.ops.conv.prepare import prepare
from acl_jax.ops.conv.volumes import conv3d, conv3d_transpose
from acl_jax.ops.detection.boxes import all_anchors, box_transform
from acl_jax.ops.detection.nms import nms
from acl_jax.ops.detection.proposals import generate_proposals
from acl_jax.ops.detection.roi_align import multiscale_roi_align, roi_align
from acl_jax.ops.detection.roi_pool import roi_pool
from acl_jax.ops.detection.ssd import detection_post_process, prior_boxes
from acl_jax.ops.elementwise import activation, add, batch_norm, softmax
from acl_jax.ops.matmul.attention import attention
from acl_jax.ops.matmul.matmul import matmul
from acl_jax.ops.movement.pad import fill_border, pad
from acl_jax.ops.movement.reshuffle import channel_shuffle, depth_to_space, space_to_depth
from acl_jax.ops.movement.space_batch import batch_to_space, space_to_batch
from acl_jax.ops.norm.response_norm import local_response_norm
from acl_jax.ops.norm.standardize import group_norm, instance_norm, layer_norm, rms_norm
from acl_jax.ops.quantized.gemmlowp import gemmlowp
from acl_jax.ops.quantized.quantize import dequantize, quantize
from acl_jax.ops.quantized.requantize import requantize
from acl_jax.ops.sampling.adaptive import adaptive_pool2d
from acl_jax.ops.sampling.indexed import max_unpool2d
from acl_jax.ops.sampling.pool import pool2d
from acl_jax.ops.sampling.pool3d import pool3d
from acl_jax.ops.sampling.resize import resize
from acl_jax.ops.sampling.warp import crop_and_resize, grid_sample
from acl_jax.tensor.info import SubTensorInfo, TensorInfo
from acl_jax.tensor.quantization import QTensor, QuantizationInfo
from acl_jax.tensor.view import SubTensor, sub_tensor

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "BackendError",
    "Calibration",
    "Device",
    "FallbackWarning",
    "QTensor",
    "QuantizationInfo",
    "Status",
    "SubTensor",
    "SubTensorInfo",
    "TensorInfo",
    "ValidationError",
    "accelerate",
    "accelerate_keras",
    "activation",
    "adaptive_pool2d",
    "add",
    "all_anchors",
    "attention",
    "batch_norm",
    "batch_to_space",
    "box_transform",
    "calibrate",
    "channel_shuffle",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "crop_and_resize",
    "depth_to_space",
    "depthwise_conv2d",
    "dequantize",
    "detection_post_process",
    "devices",
    "explain",
    "fill_border",
    "fully_connected",
    "gemmlowp",
    "generate_proposals",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "jax_device",
    "layer_norm",
    "local_response_norm",
    "matmul",
    "max_unpool2d",
    "multiscale_roi_align",
    "nms",
    "pad",
    "pool2d",
    "pool3d",
    "prepare",
    "prior_boxes",
    "profile",
    "quantize",
    "requantize",
    "resize",
    "rms_norm",
    "roi_align",
    "roi_pool",
    "softmax",
    "space_to_batch",
    "space_to_depth",
    "sub_tensor",
    "tune",
    "use_backend",
    "validate",
]
