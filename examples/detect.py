"""Finds things in a photograph with one jitted program, and saves it with their boxes.

    python examples/detect.py [IMAGE] [--out FOLDER]

This is not a trained detector. It slides a grid of anchors over the last feature map of an
ImageNet classifier, averages the features under each with `roi_align`, and scores the average with
the classifier's own last layer. `nms` then keeps the best of the boxes that overlap. So it knows
only ImageNet's classes, which have no "person", and its boxes are anchors: they show roughly where
the evidence lies, and are not fitted to the object.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import photos
import resnet
from PIL import Image, ImageDraw, ImageFont

import acl_jax as acl

STRIDE = 32  # pixels per cell of the feature map
PIXELS = 448**2
ANCHOR_SIDES = (128, 160, 200, 256, 320)
ASPECT_RATIOS = (0.5, 1, 2)
COLOURS = ("#ffd400", "#00e5ff", "#ff5ca8", "#7cff4f", "#ff9138", "#c9a0ff")


def detector(
    model: resnet.ResNet, variables: Any, threshold: float, limit: int = 10
) -> Callable[..., Any]:
    """A jitted `image -> (boxes, classes, scores, count)`, best first."""
    shapes = itertools.product(ANCHOR_SIDES, np.sqrt(ASPECT_RATIOS))
    halves = np.array([(side * ratio / 2, side / ratio / 2) for side, ratio in shapes], np.float32)
    anchors = np.hstack([-halves, halves]) + STRIDE / 2
    backbone = acl.accelerate(lambda images: model.apply(variables, images, method="features"))

    def detect(image: jax.Array) -> tuple[jax.Array, ...]:
        height, width = image.shape[:2]
        features = backbone(image[None])
        boxes = acl.all_anchors(anchors, features.shape[1:3], 1 / STRIDE)
        clipped = jnp.clip(boxes, 0, jnp.array([width, height] * 2))
        rois = jnp.pad(clipped, ((0, 0), (1, 0)))  # all are in image 0
        pooled = acl.roi_align(features, rois, 1, 1 / STRIDE, aligned=True)[:, 0, 0]
        kernel, bias = resnet.classifier(variables)
        logits = pooled @ kernel + bias
        classes, scores = logits.argmax(1), jax.nn.softmax(logits).max(1)
        # A small box on part of an object is as certain as one around all of it. Weighing the
        # evidence by the box's side makes a box grow for as long as it gathers more of it.
        side = jnp.sqrt((clipped[:, 2:] - clipped[:, :2]).prod(1))
        merit = (logits.max(1) - logits.mean(1)) * side
        eligible = (scores >= threshold) & (side >= min(*ANCHOR_SIDES, height, width))
        merit = jnp.where(eligible, merit, jnp.nan)  # nms keeps no NaN
        # First a box drops all of its class that it touches, then any that it overlaps much.
        best, _ = acl.nms(clipped, merit, 0.0, classes=classes, max_output=100)
        merit = jnp.where(best >= 0, merit[best], jnp.nan)
        kept, count = acl.nms(clipped[best], merit, 0.2, max_output=limit)
        return clipped[best[kept]], classes[best[kept]], scores[best[kept]], count

    return jax.jit(detect)


def resized(photo: np.ndarray) -> np.ndarray:
    """The photograph at the size that the anchors suit, in whole cells of the feature map."""
    zoom = np.sqrt(PIXELS / np.prod(photo.shape[:2]))
    cells = np.round(np.array(photo.shape[1::-1]) * zoom / STRIDE)
    width, height = np.maximum(cells, 1).astype(int) * STRIDE
    return np.asarray(Image.fromarray(photo).resize((width, height), Image.Resampling.BICUBIC))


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
    parser.add_argument("--weights", default=resnet.DEFAULT_WEIGHTS, help="a hub name or a folder")
    parser.add_argument("--threshold", type=float, default=0.8, help="the lowest score to show")
    options = parser.parse_args()
    output = options.out / f"{Path(options.image).stem}_detections.png"
    try:
        photo = photos.load(options.image)
        model, variables = resnet.load(options.weights)
    except (photos.PhotoError, resnet.WeightsError) as error:
        parser.exit(1, f"{error}\n")

    image, detect = photos.normalize(resized(photo)), detector(model, variables, options.threshold)
    jax.block_until_ready(detect(image))  # compiles
    start = time.perf_counter()
    *found, count = jax.device_get(detect(image))
    elapsed = time.perf_counter() - start
    boxes, classes, scores = (array[:count] for array in found)
    boxes = boxes * np.tile(np.divide(photo.shape[1::-1], image.shape[1::-1]), 2)
    names = resnet.labels(model.classes)
    captions = [f"{names[i]} {score:.0%}" for i, score in zip(classes, scores, strict=True)]

    print("Anchors scored by an ImageNet classifier, not a trained detector: boxes are rough.")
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
