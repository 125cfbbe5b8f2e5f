"""A random call of each operator. Some are invalid, and must then be refused."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from tests.fuzz.draw import EVERY_DTYPE, FLOATS, INTEGERS, QUANTIZED

_ACTIVATIONS = None, None, "relu", "relu6", "silu", "hard_swish", "gelu", "gelu_tanh", "tanh"


class Case(NamedTuple):
    operator: Callable
    tensors: dict  # the first may become a view, and the others constants
    options: dict
    is_exact: bool = False  # for floats; integers always are, unless they were computed in floats
    steps: int = 0  # by which integers may differ


def pad(draw):
    shape = [draw.pick(draw.number(1, 4), draw.side()) for _ in range(draw.number(1, 3))]
    shape = [draw.number(1, 2) for _ in range(draw.pick(0, 0, 1, 3))] + shape
    widths = [draw.pair(0, draw.pick(0, 1, 3, min(3 * n, 30))) for n in shape]
    mode = draw.pick("constant", "reflect", "symmetric", "edge", "wrap")
    options = {"pad_width": widths, "mode": mode, "constant_values": draw.pick(0, 1)}
    return Case(acl.pad, {"x": draw.tensor(shape, draw.pick(*EVERY_DTYPE))}, options, True)


def fill_border(draw):
    options = {"border": (draw.pair(0, 2), draw.pair(0, 2)), "mode": draw.pick("constant", "edge")}
    x = draw.image(draw.pick(*EVERY_DTYPE), size=(draw.side() + 3, draw.side() + 3))
    return Case(acl.fill_border, {"x": x}, options | {"layout": draw.layout}, True)


def space_batch(draw):
    block, blocks, images = draw.pair(1, 4), draw.pair(1, draw.pick(3, 12)), draw.number(1, 3)
    margins = [draw.pair(0, (n * step - 1) // 2) for n, step in zip(blocks, block, strict=True)]
    size = [n * step - sum(m) for n, step, m in zip(blocks, block, margins, strict=True)]
    dtype, channels = draw.pick(*EVERY_DTYPE), draw.channels()
    x = draw.image(dtype, (images,), size, channels)
    y = draw.image(dtype, (images * math.prod(block),), blocks, channels)
    operator, name = acl.space_to_batch, "paddings"
    if draw.chance():
        operator, name, x, y = acl.batch_to_space, "crops", y, x
    options = {"layout": draw.layout, "output_shape": y.shape}
    if draw.chance(0.6):
        return Case(operator, {"x": x}, options | {"block_shape": block, name: margins}, True)
    block = [draw.huge_or(n) * draw.pick(1, 1, 1, 1, -1 if draw.is_hostile else 1) for n in block]
    geometry = {"block_shape": jnp.int32(block), name: jnp.int32(margins)}
    return Case(operator, {"x": x, **geometry}, options, True)


def reshuffle(draw):
    dtype, block, options = draw.pick(*EVERY_DTYPE), draw.pair(1, 4), {"layout": draw.layout}
    if draw.chance(0.35):
        x = draw.image(dtype, size=[step * draw.number(1, 12) for step in block])
        return Case(acl.space_to_depth, {"x": x}, options | {"block_size": block}, True)
    x = draw.image(dtype, channels=math.prod(block) * draw.number(1, 9))
    if draw.chance():
        return Case(acl.depth_to_space, {"x": x}, options | {"block_size": block}, True)
    return Case(acl.channel_shuffle, {"x": x}, options | {"groups": block[0]}, True)


def _sliding(draw, size, spans):
    """Strides and padding. A huge padding comes with a stride that keeps the result small."""
    stride = [draw.huge_or(draw.pick(1, 1, 1, 2, 2, 3)) for _ in size]
    padding = []
    for length, span, step in zip(size, spans, stride, strict=True):
        before, after = draw.pair(0, draw.pick(0, 1, 3))
        before = max(before, draw.pick(0, step, step - 1) if step > 3 else 0)
        missing = max(0, span - length - before - after)
        padding.append((before + missing // 2, after + missing - missing // 2))
    return {"stride": stride, "padding": draw.pick("SAME", padding, padding), "layout": draw.layout}


def pool(draw):
    size, kind = (draw.side(), draw.side()), draw.pick("max", "max", "avg", "avg", "l2")
    x = draw.image(draw.pick(*FLOATS, *QUANTIZED, *INTEGERS), size=size)
    window = [draw.huge_or(n) for n in draw.pair(1, draw.pick(3, 3, 12))]
    options = _sliding(draw, size, window) | {"window": draw.pick(*[window] * 7, None)}
    options |= {"kind": kind, "ceil_mode": draw.chance(), "exclude_padding": draw.chance()}
    if options["window"] is None:
        options["padding"] = "VALID"
    return Case(acl.pool2d, {"x": x}, options, kind == "max")


def special_pool(draw):
    size, options = (draw.side(), draw.side()), {"layout": draw.layout}
    x, kind = draw.image(draw.pick(*FLOATS), size=size), draw.pick("max", "max", "avg")
    if draw.chance(0.3):
        options |= {"kind": kind, "size": (draw.side(), draw.side())}
        return Case(acl.adaptive_pool2d, {"x": x}, options, kind == "max")
    if draw.chance(0.3):
        indices = draw.rng.integers(-2, draw.huge_or(math.prod(size) + 2), x.shape, np.int32)
        return Case(acl.max_unpool2d, {"x": x, "indices": indices}, options | {"size": size}, True)
    window, dilation = draw.pair(1, 4), [draw.huge_or(n) for n in draw.pair(1, 3)]
    options |= _sliding(
        draw, size, [(k - 1) * n + 1 for k, n in zip(window, dilation, strict=True)]
    )
    options |= {"kind": kind, "window": window, "dilation": dilation, "ceil_mode": draw.chance()}
    return Case(acl.pool2d, {"x": x}, options, kind == "max")


def warp(draw):
    images, size = draw.number(1, 3), (draw.side(), draw.side())
    x = draw.image(draw.pick(*FLOATS, "uint8"), (images,))
    options = {"method": draw.pick("bilinear", "bilinear", "nearest"), "layout": draw.layout}
    if draw.chance(0.4):
        options |= {"size": size, "constant_values": draw.pick(0, 1)}
        return Case(acl.crop_and_resize, {"x": x, "rois": draw.rois(images, (1, 1), 1)}, options)
    options |= {"padding": draw.pick("zeros", "border", "reflection")}
    options |= {"align_corners": draw.chance()}
    grid = draw.spoiled(draw.tensor((images, *size, 2), "float32"))
    return Case(acl.grid_sample, {"x": x, "grid": grid}, options)


def resize(draw):
    method = draw.pick("nearest", "bilinear", "bilinear", "bicubic", "area")
    dtype = draw.pick(*EVERY_DTYPE if method == "nearest" else [*FLOATS, *QUANTIZED, "uint8"])
    options = {"size": (draw.side(), draw.side()), "method": method, "layout": draw.layout}
    if method != "area":
        options["coordinates"] = draw.pick("half_pixel", "align_corners", "asymmetric")
    if method.startswith("bi"):
        options |= {"antialias": draw.chance(0.3), "constant_values": draw.pick(None, None, 1)}
    return Case(acl.resize, {"x": draw.image(dtype)}, options, method == "nearest")


def response_norm(draw):
    dtype = draw.pick(*FLOATS, *QUANTIZED)
    options = {
        "size": draw.huge_or(draw.pick(1, 3, 5, 11)) | 1,
        "beta": draw.pick(0.5, 0.75, 1, 0.3),
    }
    options |= {
        "over": draw.pick("channels", "width", "space"),
        "alpha": 0.5,
        "layout": draw.layout,
    }
    return Case(acl.local_response_norm, {"x": draw.image(dtype)}, options, steps=1)


def _weights(draw, dtype, shape, filters):
    """The tensors besides `x`, and the options that go with them."""
    options = {"activation": draw.pick(*_ACTIVATIONS)}
    if dtype in FLOATS:
        w, bias = (draw.tensor(each, dtype, is_tame=True) for each in (shape, (filters,)))
        w = (w / math.sqrt(w.size / filters)).astype(w.dtype)
    else:
        w, bias = draw.tensor(shape, dtype), draw.tensor((filters,), "int16").astype(np.int32)
        if dtype.endswith(" int8") and shape[-1] == filters and draw.chance():
            scales = draw.rng.uniform(0.01, 0.1, filters)
            w = acl.QTensor(w.values, acl.QuantizationInfo(scales, axis=-1))
        scale = math.sqrt(w.values.size / filters)
        options["out_quantization"] = draw.pick(None, *[draw.quantization(w.dtype, scale)] * 3)
    return {"w": w, "bias": draw.pick(None, bias)}, options


def convolution(draw):
    dtype, size = draw.pick(*FLOATS, *QUANTIZED * 2), (draw.side(), draw.side())
    window = draw.pick((1, 1), (3, 3), (3, 3), draw.pair(1, 4), draw.pair(1, 7))
    is_depthwise, groups = draw.chance(0.3), draw.pick(1, 1, 1, 1, 2, 3)
    channels, filters = draw.channels(), draw.channels()
    if is_depthwise:
        groups, channels, filters = channels, 1, draw.pick(1, 1, 1, 2)
    elif draw.chance(0.15):
        groups, (channels, filters) = draw.channels(), draw.pair(1, 8)
    shape = (*window, channels, groups * filters)
    tensors, options = _weights(draw, dtype, shape, shape[-1])
    dilation = [draw.huge_or(draw.pick(1, 1, 1, 1, 2, 3)) for _ in size]
    spans = [(k - 1) * gap + 1 for k, gap in zip(window, dilation, strict=True)]
    if draw.chance(0.3):
        options |= {"padding": "SAME", "layout": draw.layout}
    else:
        options |= _sliding(draw, size, spans) | {"dilation": dilation}
    if not is_depthwise:
        options |= {"groups": groups, "winograd": not draw.is_hostile}
    tensors = {"x": draw.image(dtype, size=size, channels=groups * channels), **tensors}
    operator = acl.depthwise_conv2d if is_depthwise else acl.conv2d
    status = acl.validate(operator, **tensors, **options)
    if status and draw.chance(0.25):
        tensors["residual"] = draw.tensor(status.output.shape, dtype)
    return Case(operator, tensors, options)


def transposed_convolution(draw):
    dtype, groups = draw.pick(*FLOATS, *QUANTIZED), draw.pick(1, 1, 1, 2)
    channels, filters, stride = groups * draw.channels(), draw.channels(), draw.pair(1, 3)
    shape = (*draw.pair(1, 4), channels, filters)
    tensors, options = _weights(draw, dtype, shape, groups * filters)
    options |= {"stride": stride, "output_padding": [draw.number(0, n - 1) for n in stride]}
    options |= {"padding": draw.pick("SAME", "VALID", draw.pair(0, 1)), "dilation": draw.pair(1, 2)}
    options |= {"groups": groups, "layout": draw.layout, "winograd": not draw.is_hostile}
    x = draw.image(dtype, size=draw.pair(1, 12), channels=channels)
    return Case(acl.conv2d_transpose, {"x": x, **tensors}, options)


def product(draw):
    inputs, outputs = draw.channels() * draw.pick(1, 1, 9), draw.channels()
    rows = (*draw.batch(), draw.side(), inputs)
    if draw.chance(0.4):
        a, b = (draw.tensor(shape, draw.pick(*QUANTIZED)) for shape in (rows, (inputs, outputs)))
        return Case(acl.gemmlowp, {"a": a, "b": b}, {})
    dtype = draw.pick(*FLOATS, *QUANTIZED)
    tensors, options = _weights(draw, dtype, (inputs, outputs), outputs)
    return Case(acl.fully_connected, {"x": draw.tensor(rows, dtype), **tensors}, options)


def _broadcastable(draw, shape):
    return [draw.pick(1, size, size) for size in shape]


def matmul(draw):
    dtype, batch = draw.pick(*FLOATS), draw.batch()
    rows, depth, columns = draw.side(), draw.channels() * draw.pick(1, 1, 9), draw.channels()
    right = draw.pick(
        (depth,), (depth, columns), *[(*_broadcastable(draw, batch), depth, columns)] * 2
    )
    tensors = {
        "a": draw.tensor((*_broadcastable(draw, batch), rows, depth), dtype),
        "b": draw.tensor(right, dtype),
        "bias": draw.pick(None, draw.tensor(draw.pick((columns,), (rows, 1)), dtype)),
    }
    return Case(acl.matmul, tensors, {"activation": draw.pick(*_ACTIVATIONS)})


def attention(draw):
    """`k` and `v` stay finite, since a block of them that is wholly masked is not read."""
    dtype, batch, features = draw.pick(*FLOATS), draw.batch(), draw.channels()
    (queries, keys), (key_heads, served) = (draw.side(), draw.channels()), draw.pair(1, 3)
    scores = *batch, key_heads * served, queries, keys
    tensors = {
        "q": draw.tensor((*batch, queries, key_heads * served, features), dtype),
        "k": draw.tensor((*batch, keys, key_heads, features), dtype, is_tame=True),
        "v": draw.tensor((*batch, keys, key_heads, draw.channels()), dtype, is_tame=True),
        "bias": draw.pick(None, draw.tensor(_broadcastable(draw, scores), dtype)),
        "mask": draw.pick(None, draw.tensor(_broadcastable(draw, scores), "bool")),
    }
    tensors["v"] /= 4  # with one key, a gradient is the rounding error of a sum over `v`
    return Case(acl.attention, tensors, {"is_causal": draw.chance(0.3)})


def norm(draw):
    """Sides are at least three, since the gradient of fewer values is only rounding error."""
    dtype, groups, members = draw.pick(*FLOATS), draw.pick(1, 2, 3), draw.channels() + 2
    x = draw.image(dtype, channels=groups * members, size=(draw.side() + 2, draw.side() + 2))
    if draw.chance():
        vector = draw.tensor((groups * members,), dtype)
        tensors = {"x": x, "gamma": draw.pick(None, vector), "beta": draw.pick(None, vector)}
        options = {"activation": draw.pick(*_ACTIVATIONS), "layout": draw.layout}
        return Case(acl.group_norm, tensors, options | {"groups": draw.pick(groups, groups, 4)})
    axes = draw.pick((-1,), (-2, -1))
    tensors = {"x": x, "gamma": draw.pick(None, draw.tensor(x.shape[axes[0] :], dtype))}
    return Case(draw.pick(acl.layer_norm, acl.rms_norm), tensors, {"axis": axes})


def softmax(draw):
    options = {"axis": draw.number(-3, -1), "beta": draw.pick(1, 0.5), "log": draw.chance(0.3)}
    return Case(acl.softmax, {"x": draw.image(draw.pick(*FLOATS))}, options)


def volume(draw):
    dtype, groups = draw.pick(*FLOATS), draw.pick(1, 1, 2, 9)
    channels, filters = (draw.pick(1, 2, min(draw.channels(), 33)) for _ in range(2))
    size = [draw.number(1, draw.pick(3, 9)) for _ in range(3)]
    window = draw.pick((3, 3, 3), tuple(draw.number(1, 3) for _ in range(3)))
    x = draw.tensor((*draw.batch(), *size, channels * groups), dtype)
    options = {"stride": draw.pick(1, tuple(draw.number(1, 3) for _ in range(3)))}
    options["padding"] = draw.pick("SAME", 1, [draw.pair(0, 2) for _ in range(3)])
    if draw.chance(0.2):
        options |= {"kind": draw.pick("max", "avg"), "window": window, "ceil_mode": draw.chance()}
        return Case(acl.pool3d, {"x": x}, options)
    options |= {"groups": groups, "dilation": draw.pick(1, 1, (2, 1, 2))}
    options["activation"] = draw.pick(*_ACTIVATIONS)
    is_transposed = draw.chance(0.3)
    shape = (channels * groups, filters) if is_transposed else (channels, filters * groups)
    tensors = {"x": x, "w": draw.tensor((*window, *shape), dtype, is_tame=True)}
    return Case(acl.conv3d_transpose if is_transposed else acl.conv3d, tensors, options)


def regions(draw):
    images, size, channels = draw.number(1, 3), (draw.side(), draw.side()), draw.channels()
    dtype, scale = draw.pick(*FLOATS, *QUANTIZED), draw.pick(1.0, 0.25, 0.3)
    x, rois = draw.image(dtype, (images,), size, channels), draw.rois(images, size, scale)
    options = {"output_size": draw.pair(1, draw.pick(3, 7, 18)), "layout": draw.layout}
    if draw.chance(0.4):
        options |= {"spatial_scale": scale, "convention": draw.pick("acl", "torchvision")}
        return Case(acl.roi_pool, {"x": x, "rois": rois}, options, True)
    options |= {"sampling_ratio": draw.huge_or(draw.pick(0, 0, 1, 2, 3)), "aligned": draw.chance()}
    if draw.chance(0.7):
        return Case(acl.roi_align, {"x": x, "rois": rois}, options | {"spatial_scale": scale})
    levels = [x, draw.image(dtype, (images,), [n // 2 + 1 for n in size], channels)]
    options |= {"spatial_scales": (scale, scale / 2), "canonical_scale": 8, "canonical_level": 2}
    return Case(acl.multiscale_roi_align, {"levels": levels, "rois": rois}, options)


def nms(draw):
    shape = (*draw.pick((), (), (2,)), draw.pick(0, 1, 7, 63, 64, 65, 200, 700))
    corners, sides = draw.rng.integers(0, 40, (2, *shape, 2)) / draw.pick(1, 3)
    boxes = draw.spoiled(np.concatenate([corners, corners + sides - 1], -1).astype(np.float32))
    scores = draw.spoiled(draw.rng.integers(-9, draw.pick(9, 999), shape).astype(np.float32))
    classes = draw.pick(None, draw.rng.integers(-2, 3, shape, np.int32) * draw.pick(1, 256))
    options = {"iou_threshold": draw.pick(0, 0.3, 0.5, 1), "max_output": draw.pick(None, 1, 70)}
    options["score_threshold"] = draw.pick(None, 0)
    return Case(acl.nms, {"boxes": boxes, "scores": scores, "classes": classes}, options)


def activation(draw):
    x = draw.image(draw.pick("float32", *QUANTIZED))
    options = {"activation": draw.pick(*_ACTIVATIONS[2:])}
    if isinstance(x, acl.QTensor):
        options["out_quantization"] = draw.quantization(x.dtype)
    return Case(acl.activation, {"x": x}, options)


FAMILIES = [
    *(pad, fill_border, space_batch, reshuffle, resize, response_norm, nms, activation),
    *(transposed_convolution, product, *[pool, regions] * 2, *[convolution] * 3, matmul, attention),
    *(norm, softmax, volume, special_pool, warp),
]
