"""`grid_sample` beside PyTorch and OpenCV's `remap`, and `crop_and_resize` beside `jax.image`."""

from __future__ import annotations

import functools

import cv2
import jax
import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from benchmarks.harness import (
    THREADS,
    jitted,
    milliseconds,
    race,
    random,
    random_rois,
    ratio,
    require_agreement,
    selected,
    torch_module,
)
from benchmarks.report import Table
from examples import photos

torch = torch_module()
cv2.setNumThreads(THREADS)


def _grid(images: int, height: int, width: int) -> np.ndarray:
    """A turn by ten degrees, with a ripple."""
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    turned = (x + 1j * y) * 0.9 * np.exp(0.17j) + 0.02 * np.sin(9 * y)
    return np.tile(np.stack([turned.real, turned.imag], -1), (images, 1, 1, 1)).astype(np.float32)


def _grid_sample() -> None:
    title = "grid_sample, bilinear (targets: 2x PyTorch in its faster layout, 1x OpenCV)"
    table = Table(title, ["Images", "Layout", "ms", "PyTorch", "OpenCV"])
    photograph = photos.load("astronaut")[None].astype(np.float32)
    cases = {
        "A photograph, 512x512x3": photograph,
        "A photograph, 1024x1536x3": photograph.repeat(2, 1).repeat(3, 2),
        "Features, 4x64x64x64": random((4, 64, 64, 64)),
    }
    for name in filter(selected, cases):
        x = cases[name]
        grid, planes = _grid(*x.shape[:3]), np.ascontiguousarray(x.transpose(0, 3, 1, 2))
        sample = functools.partial(
            torch.nn.functional.grid_sample, grid=torch.from_numpy(grid), align_corners=False
        )
        runs = {
            "NHWC": jitted(acl.grid_sample, x, grid),
            "NCHW": jitted(functools.partial(acl.grid_sample, layout="NCHW"), planes, grid),
            "planar": functools.partial(sample, torch.from_numpy(planes)),
            "interleaved": functools.partial(sample, torch.from_numpy(x).permute(0, 3, 1, 2)),
        }
        require_agreement(name, runs["NCHW"](), runs["planar"](), 1e-3)
        require_agreement(name, runs["NHWC"](), runs["interleaved"]().permute(0, 2, 3, 1), 1e-3)
        if len(x) == 1:
            pixels = np.float32(((grid[0] + 1) * x.shape[2:0:-1] - 1) / 2)
            runs["OpenCV"] = functools.partial(cv2.remap, x[0], pixels, None, cv2.INTER_LINEAR)
            require_agreement(
                name, runs["NHWC"]()[0], runs["OpenCV"](), 3e-2
            )  # it may round places
        times = race(runs)
        times["PyTorch"] = min(times["planar"], times["interleaved"])
        for layout in "NHWC", "NCHW":
            ratios = (
                ratio(times | {"ours": times[layout]}, peer) for peer in ("PyTorch", "OpenCV")
            )
            table.row(name, layout, milliseconds(times[layout]), *ratios)


def _scaled_and_translated(x: jax.Array, rois: jax.Array, side: int) -> jax.Array:
    def crop(roi: jax.Array) -> jax.Array:
        first, last = (
            roi[np.array(ends)] * (jnp.array(x.shape[1:3]) - 1) for ends in ([2, 1], [4, 3])
        )
        scale = (side - 1) / (last - first)
        shift = 0.5 - (first + 0.5) * scale
        shape = side, side, x.shape[-1]
        return jax.image.scale_and_translate(x[0], shape, (0, 1), scale, shift, "linear", False)

    return jax.vmap(crop)(rois)


def _crop_and_resize() -> None:
    title = "crop_and_resize (target: 20x jax.image.scale_and_translate under vmap)"
    table = Table(title, ["Image", "Crops", "ms", "XLA"])
    cases = ((1, 512, 512, 3), 16, 224), ((1, 512, 512, 3), 100, 32), ((1, 100, 152, 256), 100, 14)
    for shape, count, side in cases:
        if selected(name := "x".join(map(str, shape[1:]))):
            x, rois = random(shape), random_rois(count, 1, 1, 1)
            runs = {
                "ours": jitted(functools.partial(acl.crop_and_resize, size=side), x, rois),
                "XLA": jitted(functools.partial(_scaled_and_translated, side=side), x, rois),
            }
            require_agreement(name, runs["ours"](), runs["XLA"](), 1e-3)
            times = race(runs)
            table.row(
                name, f"{count} of {side}x{side}", milliseconds(times["ours"]), ratio(times, "XLA")
            )


def main() -> None:
    _grid_sample()
    _crop_and_resize()
