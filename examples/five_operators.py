"""Takes a photograph through the five core systems in one jitted program, on each back end.

python examples/five_operators.py [IMAGE] [--out FOLDER]
"""

from __future__ import annotations

import argparse
import functools
import sys
from pathlib import Path

import jax
import numpy as np
import photos
from PIL import Image
from timing import median_seconds

import acl_jax as acl

MARGIN, FRAME, BLOCK, POOLED = 32, 6, 2, 24


def stages(image: jax.Array, boxes: jax.Array, backend: str) -> dict[str, jax.Array]:
    """`image` is uint8 `[1, H, W, 3]`; `boxes` are corners as fractions of the picture's size."""
    # A view of the middle, with sides that the block divides. `pad` reads it in place.
    height, width = (max(BLOCK, n * 9 // 10 // BLOCK * BLOCK) for n in image.shape[1:3])
    corner = (0, (image.shape[1] - height) // 2, (image.shape[2] - width) // 2, 0)
    view = acl.sub_tensor(image, corner, (1, height, width, 3))

    padded = acl.pad(view, {1: MARGIN, 2: MARGIN}, "reflect", backend=backend)
    blocks = acl.space_to_batch(padded, BLOCK, backend=backend)
    framed = acl.fill_border(blocks, FRAME, constant_values=255, backend=backend)
    restored = acl.batch_to_space(framed, BLOCK, backend=backend)
    rois = boxes * np.float32([0, *restored.shape[2:0:-1] * 2])
    return {
        "1_sub_tensor": view.read(),
        "2_pad": padded,
        "3_space_to_batch": blocks,
        "4_fill_border": framed,
        "5_batch_to_space": restored,
        "6_roi_pool": acl.roi_pool(restored, rois, POOLED, backend=backend),
    }


def save(results: dict[str, jax.Array], folder: Path) -> None:
    """Each stage's batch, side by side."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, batch in results.items():
        strip = np.hstack(np.asarray(batch))
        zoom = max(1, 192 // len(strip))
        Image.fromarray(strip.repeat(zoom, 0).repeat(zoom, 1)).save(folder / f"{name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", help=f"a file, or one of {', '.join(photos.SAMPLES)}")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the pictures go")
    options = parser.parse_args()
    try:
        pixels = photos.load(options.image)
    except photos.PhotoError as error:
        sys.exit(str(error))
    if min(pixels.shape[:2]) < BLOCK:
        sys.exit(f"the picture must be at least {BLOCK} pixels on each side")
    boxes = np.float32([[0, 0, 0, 1, 1], [0, 0.25, 0.2, 0.75, 0.7], [0, 0.5, 0.3, 0.75, 0.55]])
    arguments = jax.device_put((pixels[None], boxes), jax.devices("cpu")[0])

    print(f"jax.eval_shape, for a {pixels.shape[1]}x{pixels.shape[0]} photograph:")
    for name, result in jax.eval_shape(
        functools.partial(stages, backend="cpu"), *arguments
    ).items():
        print(f"  {name:<18}{result.dtype}{list(result.shape)}")

    odd_width = acl.TensorInfo((1, 300, 451, 3), "uint8")
    print("\nacl.validate, for a block that does not divide the image:")
    print(f"  {acl.validate(acl.space_to_batch, odd_width, BLOCK).message}")

    print("\nUnder jax.jit:")
    expected: dict[str, jax.Array] = {}
    for backend, label in ("cpu", "CPU kernels"), ("opencl", "OpenCL"):
        program = jax.jit(functools.partial(stages, backend=backend))
        try:
            results = program(*arguments)
        except acl.BackendError as error:
            print(f"  {label:<12}not run: {error}")
            continue
        expected = expected or jax.jit(functools.partial(stages, backend="xla"))(*arguments)
        if not all(np.array_equal(results[name], expected[name]) for name in expected):
            sys.exit(f"{label} and plain JAX disagree")
        (seconds,) = median_seconds([program], *arguments)
        device = next(d.name for d in acl.devices() if d.backend.startswith(backend))
        print(f"  {label:<12}{1e3 * seconds:8.2f} ms   {device}")
    try:
        save(expected, options.out)
    except OSError as error:
        sys.exit(f"cannot write the pictures to {options.out}: {error}")
    print(f"\nThe results are identical to plain JAX's. Each stage's picture is in {options.out}/")


if __name__ == "__main__":
    main()
