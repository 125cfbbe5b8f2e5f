"""Finds objects in a photograph with DETR, and saves it with their labelled boxes.

    python examples/detect.py [IMAGE] [--out FOLDER]

Resizing, the network and decoding are one jitted program, from the photograph's bytes to its boxes.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import detr
import jax
import jax.numpy as jnp
import numpy as np
import photos
import resnet
from PIL import Image, ImageDraw, ImageFont

import acl_jax as acl

DEFAULT_WEIGHTS = "facebook/detr-resnet-50"
SHORTER_SIDE, LONGEST_SIDE = 800, 1333  # as it was trained
COLOURS = ("#ffd400", "#00e5ff", "#ff5ca8", "#7cff4f", "#ff9138", "#c9a0ff")


def detector(state: Mapping[str, np.ndarray], threshold: float) -> Callable[..., Any]:
    """A function from a photograph to `(boxes, scores, classes, count)`, best first."""
    if not detr.is_detr(state):
        raise resnet.WeightsError(f"these are not the weights of a DETR like {DEFAULT_WEIGHTS}")
    backbone, backbone_variables = resnet.from_state_dict(detr.backbone_state(state))
    head, head_variables = detr.from_state_dict(state)

    def detect(photo: jax.Array) -> tuple[jax.Array, ...]:
        sides = np.array(photo.shape[:2])
        zoom = min(SHORTER_SIDE / sides.min(), LONGEST_SIDE / sides.max())
        size = np.maximum(np.round(zoom * sides), 1).astype(int)
        images = photos.normalize(acl.resize(photo[None], size, antialias=True))
        features = backbone.apply(backbone_variables, images, method="features")
        logits, boxes = (each[0] for each in head.apply(head_variables, features))

        chances = jax.nn.softmax(logits)[:, :-1]
        scores, classes = chances.max(1), chances.argmax(1)
        centres, halves = boxes[:, :2], boxes[:, 2:] / 2
        corners = jnp.hstack([centres - halves, centres + halves]).clip(0, 1)
        best = jnp.argsort(-scores)  # each query has an object of its own, so none is suppressed
        pixels = corners[best] * np.tile(sides[::-1], 2)
        return pixels, scores[best], classes[best], (scores >= threshold).sum()

    return detect


def drawn(photo: np.ndarray, boxes: np.ndarray, captions: Sequence[str]) -> Image.Image:
    picture = Image.fromarray(photo)
    pen, size = ImageDraw.Draw(picture), max(12, max(picture.size) // 36)
    font = ImageFont.load_default(size)
    for box, caption, colour in zip(boxes.tolist(), captions, itertools.cycle(COLOURS)):
        pen.rectangle(box, outline=colour, width=size // 5)
        pen.rectangle((*box[:2], box[0] + font.getlength(caption) + 8, box[1] + size + 6), colour)
        pen.text((box[0] + 4, box[1] + 1), caption, "black", font)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    samples = ", ".join(photos.SAMPLES)
    parser.add_argument("image", nargs="?", default="coffee", help=f"a file, or one of {samples}")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder to write to")
    parser.add_argument("--weights", help=f"a hub name or a folder (default: {DEFAULT_WEIGHTS})")
    parser.add_argument("--threshold", type=float, default=0.8, help="the lowest score to show")
    options = parser.parse_args()
    source = options.weights or DEFAULT_WEIGHTS
    output = options.out / f"{Path(options.image).stem}_detections.png"
    try:
        photo = photos.load(options.image)
        detect = jax.jit(acl.accelerate(detector(resnet.read_state(source), options.threshold)))
    except (photos.PhotoError, resnet.WeightsError) as error:
        if isinstance(error, resnet.WeightsUnavailable) and options.weights is None:
            print(f"Skipping the detector: {error}")
            return
        parser.exit(1, f"{error}\n")

    jax.block_until_ready(detect(photo))  # compiles
    start = time.perf_counter()
    *found, count = jax.device_get(detect(photo))
    elapsed = time.perf_counter() - start
    boxes, scores, classes = (array[:count] for array in found)
    names = resnet.names_of_classes(source)
    captions = [
        f"{names.get(i, f'class {i}')} {s:.0%}" for i, s in zip(classes, scores, strict=True)
    ]

    for caption, box in zip(captions, boxes, strict=True):
        print(f"  {caption:32} {box.round().astype(int).tolist()}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        drawn(photo, boxes, captions).save(output)
    except OSError as error:
        parser.exit(1, f"cannot save {output}: {error}\n")
    print(f"Found {count} in {elapsed * 1e3:.0f} ms; saved {output}")


if __name__ == "__main__":
    main()
