"""Rearranges the weights of each layer as those of the one general convolution."""

from __future__ import annotations

from acl_jax.errors import ValidationError
from acl_jax.ops.conv.weights import (
    Prepared,
    Weights,
    parse_quantized_weights,
    parse_weights,
    rearrange,
)
from acl_jax.tensor.arguments import integer
from acl_jax.tensor.arrays import AnyArray
from acl_jax.tensor.quantization import QTensor


def as_hwio(
    operator: str, w: object, groups: int
) -> tuple[Prepared | Weights | QTensor, Weights | QTensor]:
    """Checks the weights of the layer named `operator`, and rearranges them as HWIO.

    Returns what to pass to `convolve`, and the plain HWIO weights. They differ only for `Prepared`
    ones.
    """
    groups = integer("groups", groups, 1)
    if isinstance(w, Prepared):
        if (w.operator, w.groups) != (operator, groups):
            raise ValidationError(
                f"w was prepared for {w.operator} with groups={w.groups}; "
                f"prepare it with op=acl.{operator} and this call's options"
            )
        return w, w.weights
    weights = parse_quantized_weights("w", w) if is_quantized(w) else parse_weights("w", w)
    window = "kd, kh, kw" if "3d" in operator else "kh, kw"
    if operator in ("conv2d", "conv3d"):
        _require_rank(weights, f"{window}, C / groups, filters")
    elif operator == "fully_connected":
        _require_rank(weights, "inputs, outputs")
        weights = rearrange(weights, lambda w: w[None, None])
    elif operator == "depthwise_conv2d":
        _require_rank(weights, "kh, kw, filters", "kh, kw, 1, filters")
        if weights.ndim == 4 and weights.shape[2] != 1:
            raise ValidationError(
                f"w must be [kh, kw, 1, C * multiplier], got {weights.shape}; "
                "reshape TensorFlow's [kh, kw, C, multiplier] to that"
            )
        weights = rearrange(weights, lambda w: w.reshape(*w.shape[:2], 1, w.shape[-1]))
    else:
        _require_rank(weights, f"{window}, C, filters / groups")
        if weights.shape[-2] % groups:
            raise ValidationError(
                f"w takes {weights.shape[-2]} channels, which groups={groups} does not divide"
            )
        weights = rearrange(weights, lambda w: _flip_and_regroup(w, groups))
    return weights, weights


def _flip_and_regroup(w: AnyArray, groups: int) -> AnyArray:
    """Turns a transposed convolution's weights into those of the equivalent convolution."""
    *window, channels, filters = w.shape
    flipped = w[(slice(None, None, -1),) * len(window)]
    split = flipped.reshape(*window, groups, channels // groups, filters)
    return split.swapaxes(-3, -2).reshape(*window, channels // groups, groups * filters)


def is_quantized(w: object) -> bool:
    return getattr(w.weights if isinstance(w, Prepared) else w, "quantization", None) is not None


def _require_rank(weights: Weights | QTensor, *shapes: str) -> None:
    if weights.ndim not in [shape.count(",") + 1 for shape in shapes]:
        wanted = " or ".join(f"[{shape}]" for shape in shapes)
        raise ValidationError(f"w must have shape {wanted}, got {weights.shape}")
