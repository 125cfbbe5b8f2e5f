"""Pooling, resizing, normalization and reshuffles, beside PyTorch, OpenCV, XLA and a plain copy.

Targets: 1.2x PyTorch for max pooling and bilinear resizing, 1x XLA throughout, and 1x OpenCV for
photographs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from benchmarks.harness import (
    THREADS,
    Contender,
    jitted,
    milliseconds,
    race,
    random,
    ratio,
    require_agreement,
    selected,
    torch_module,
)
from benchmarks.report import Table

torch = torch_module()
F = torch.nn.functional
_PEERS = ("PyTorch", "OpenCV", "XLA", "copy")
_LAYOUTS = ("NHWC", "NCHW")

Shape = tuple[int, ...]


def _table(title: str) -> Table:
    return Table(f"{title}: our speed over each peer's", ["Case", "ms", *_PEERS])


def _report(table: Table, name: str, contenders: dict[str, Contender], moved_bytes: int) -> None:
    """`copy` is a jitted copy that reads and writes `moved_bytes` in all."""
    times = race(contenders | {"copy": jitted(jnp.copy, random((moved_bytes // 8,)))})
    table.row(name, milliseconds(times["ours"]), *(ratio(times, peer) for peer in _PEERS))


def _sides(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _images(
    title: str, shape: Shape, batches: Shape = (1, 8), dtype: Any = np.float32
) -> Iterator[tuple[str, np.ndarray, str]]:
    """The selected inputs, for a shape given as (height, width, channels)."""
    for layout in _LAYOUTS:
        for batch in batches:
            name = f"{title}, {_sides((batch, *shape))}, {layout}"
            if selected(name):
                x = np.moveaxis(random((batch, *shape), dtype), -1, layout.index("C"))
                yield name, np.ascontiguousarray(x), layout


def _tensor(x: np.ndarray, layout: str) -> Any:
    return torch.from_numpy(x).movedim(layout.index("C"), 1)


def _compare(
    table: Table,
    case: tuple[str, np.ndarray, str],
    op: Callable[..., Any],
    in_torch: Callable[[Any], Any] | None,
    in_jax: Callable[..., Any] | None = None,
) -> None:
    """XLA runs `in_jax`, or else the operator's definition."""
    name, x, layout = case
    in_jax = in_jax or functools.partial(op, backend="xla")
    contenders = {
        "ours": jitted(functools.partial(op, layout=layout), x),
        "XLA": jitted(functools.partial(in_jax, layout=layout), x),
    }
    ours = np.array(contenders["ours"]())
    require_agreement(name, ours, contenders["XLA"](), 1e-4)
    if in_torch:
        contenders["PyTorch"] = functools.partial(in_torch, _tensor(x, layout))
        require_agreement(name, _tensor(ours, layout), contenders["PyTorch"](), 1e-4)
    _report(table, name, contenders, x.nbytes + ours.nbytes)


def _pooling() -> None:
    table = _table("pool2d")
    for shape, window, padding in (
        ((112, 112, 64), 3, 1),
        ((256, 256, 64), 2, 0),
        ((64, 64, 256), 2, 0),
    ):
        geometry: dict[str, Any] = {"stride": 2, "padding": padding}
        for case in _images(f"max {window}x{window}/2", shape):
            op = functools.partial(acl.pool2d, kind="max", window=window, **geometry)
            _compare(
                table, case, op, functools.partial(F.max_pool2d, kernel_size=window, **geometry)
            )
    for case in _images("avg 3x3/1", (35, 35, 256), (1,)):
        op = functools.partial(acl.pool2d, kind="avg", window=3, stride=1, padding=1)
        _compare(table, case, op, lambda x: F.avg_pool2d(x, 3, 1, 1))
    for case in _images("global avg", (7, 7, 2048)):
        op = functools.partial(acl.pool2d, kind="avg")
        _compare(table, case, op, lambda x: F.adaptive_avg_pool2d(x, 1))
    for case in _images("int8 max 3x3/2", (112, 112, 64), dtype=np.int8):
        op = functools.partial(acl.pool2d, kind="max", window=3, stride=2, padding=1)
        _compare(table, case, op, None)
    for case in _images("int8 global avg", (7, 7, 2048), dtype=np.int8):
        _compare(table, case, functools.partial(acl.pool2d, kind="avg"), None)


def _jax_resize(x: jax.Array, size: Shape, method: str, layout: str) -> jax.Array:
    shape = (x.shape[0], *size, x.shape[3]) if layout == "NHWC" else (*x.shape[:2], *size)
    return jax.image.resize(x, shape, method, antialias=False)


def _feature_maps() -> None:
    table = _table("resize")
    for method, shape, size in (
        ("bilinear", (32, 32, 512), (64, 64)),
        ("bilinear", (128, 128, 64), (256, 256)),
        ("bilinear", (65, 65, 21), (513, 513)),
        ("bilinear", (112, 112, 64), (56, 56)),
        ("nearest", (40, 40, 256), (80, 80)),
    ):
        mode = {"nearest": "nearest-exact"}.get(method, method)
        for case in _images(f"{method} to {size[0]}", shape):
            ours, theirs = (
                functools.partial(op, size=size, method=method) for op in (acl.resize, _jax_resize)
            )
            _compare(
                table, case, ours, functools.partial(F.interpolate, size=size, mode=mode), theirs
            )


def _gradient(
    table: Table, case: Any, op: Callable[..., Any], in_torch: Callable[..., Any]
) -> None:
    """The forward and backward passes together."""
    name, x, layout = case
    cotangent = random(jax.eval_shape(functools.partial(op, layout=layout), x).shape, seed=1)

    def both(backend: str | None, x: jax.Array, cotangent: jax.Array) -> Any:
        y, pull_back = jax.vjp(functools.partial(op, layout=layout, backend=backend), x)
        return y, pull_back(cotangent)[0]

    tensor, change = _tensor(x, layout).requires_grad_(), _tensor(cotangent, layout)
    contenders = {
        "ours": jitted(functools.partial(both, None), x, cotangent),
        "XLA": jitted(functools.partial(both, "xla"), x, cotangent),
        "PyTorch": lambda: torch.autograd.grad(in_torch(tensor), tensor, change)[0],
    }
    ours = np.array(contenders["ours"]()[1])
    require_agreement(name, ours, contenders["XLA"]()[1], 1e-4)
    require_agreement(name, _tensor(ours, layout), contenders["PyTorch"](), 1e-4)
    _report(table, name, contenders, 2 * (x.nbytes + cotangent.nbytes))


def _gradients() -> None:
    table = _table("Value and gradient")
    for case in _images("gradient of max 3x3/2", (112, 112, 64)):
        op = functools.partial(acl.pool2d, kind="max", window=3, stride=2, padding=1)
        _gradient(table, case, op, lambda x: F.max_pool2d(x, 3, 2, 1))
    for case in _images("gradient of bilinear to 128", (64, 64, 64)):
        op = functools.partial(acl.resize, size=128)
        _gradient(table, case, op, lambda x: F.interpolate(x, 128, mode="bilinear"))


def _photographs() -> None:
    import cv2

    cv2.setNumThreads(THREADS)
    table = _table("Resizing a photograph")
    flags = {"nearest": cv2.INTER_NEAREST_EXACT, "bilinear": cv2.INTER_LINEAR}
    flags |= {"bicubic": cv2.INTER_CUBIC, "area": cv2.INTER_AREA}
    for method, shape, size in (
        ("bilinear", (480, 640, 3), (224, 224)),
        ("bilinear", (1080, 1920, 3), (224, 224)),
        ("bilinear", (1080, 1920, 3), (540, 960)),
        ("bilinear", (1080, 1920, 3), (720, 1280)),
        ("bilinear", (1080, 1920, 1), (400, 700)),
        ("bilinear", (1200, 1600, 3), (384, 512)),
        ("bilinear", (3000, 4000, 3), (480, 640)),
        ("bicubic", (1080, 1920, 3), (400, 700)),
        ("area", (1080, 1920, 3), (216, 384)),
        ("nearest", (1080, 1920, 3), (360, 640)),
    ):
        for dtype in "uint8", "float32":
            name = f"photograph {method} {dtype}, {_sides(shape)} to {_sides(size)}"
            if not selected(name):
                continue
            x = random(shape, np.dtype(dtype))
            contenders = {
                "ours": jitted(functools.partial(acl.resize, size=size, method=method), x),
                "OpenCV": functools.partial(cv2.resize, x, size[::-1], interpolation=flags[method]),
            }
            ours = np.asarray(contenders["ours"]())
            theirs = contenders["OpenCV"]().reshape(ours.shape)
            one_step = 1.01 / theirs.max()
            require_agreement(name, ours, theirs, one_step if dtype == "uint8" else 1e-3)
            _report(table, name, contenders, x.nbytes + ours.nbytes)


def _others() -> None:
    table = _table("local_response_norm and the reshuffles")
    for beta in 0.75, 0.6:
        for case in _images(f"norm beta {beta}", (55, 55, 96), (1,)):
            op = functools.partial(acl.local_response_norm, beta=beta)
            _compare(table, case, op, functools.partial(F.local_response_norm, size=5, beta=beta))
    for shape in (320, 320, 3), (80, 80, 64):
        for case in _images("space_to_depth", shape, (1,)):
            _compare(table, case, functools.partial(acl.space_to_depth, block_size=2), None)
    for shape in (160, 160, 12), (40, 40, 256):
        for case in _images("depth_to_space", shape, (1,)):
            _compare(table, case, functools.partial(acl.depth_to_space, block_size=2), None)
    for case in _images("channel_shuffle", (28, 28, 116), (8,)):
        op = functools.partial(acl.channel_shuffle, groups=2)
        _compare(table, case, op, lambda x: F.channel_shuffle(x, 2))


def main() -> None:
    _pooling()
    _feature_maps()
    _gradients()
    _photographs()
    _others()
