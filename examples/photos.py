"""Photographs for the examples: the user's own, or one that comes with scikit-image."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

SAMPLES = ("chelsea", "coffee", "rocket", "astronaut")
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class PhotoError(Exception):
    """The photograph could not be read. The message says what would work."""


def load(source: str | Path | None = None) -> np.ndarray:
    """Upright uint8 `[H, W, 3]` pixels of a file or one of `SAMPLES`, by default the first."""
    source = source or SAMPLES[0]
    path = Path(source).expanduser()
    if not path.is_file():
        if source not in SAMPLES:
            raise PhotoError(f"{source} is not a file, nor one of the samples {', '.join(SAMPLES)}")
        import skimage.data

        return getattr(skimage.data, str(source))()
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # Pillow would clip these at 255
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.asarray(image.convert("RGB"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise PhotoError(
            f"cannot read {source} as an image, such as JPEG or PNG: {error}"
        ) from None


def for_calibration() -> list[np.ndarray]:
    """Eight photographs that come with scikit-image and scikit-learn. None is among `SAMPLES`."""
    import skimage.data
    from sklearn.datasets import load_sample_images

    names = "camera", "coins", "grass", "hubble_deep_field", "immunohistochemistry"
    images = [getattr(skimage.data, name)() for name in names]
    images += [skimage.data.stereo_motorcycle()[0], *load_sample_images().images]
    return [np.asarray(Image.fromarray(image).convert("RGB")) for image in images]


def normalize(
    image: np.ndarray, mean: ArrayLike = IMAGENET_MEAN, std: ArrayLike = IMAGENET_STD
) -> np.ndarray:
    """uint8 RGB as the float32 values that ImageNet models were trained on."""
    return (image.astype(np.float32) / 255 - mean) / std


def preprocess(
    image: np.ndarray, size: int = 224, crop: float = 0.95, **statistics: ArrayLike
) -> np.ndarray:
    """The central square, `crop` of the shorter side wide, as a `[1, size, size, 3]` batch."""
    height, width = image.shape[:2]
    side = crop * min(height, width)
    box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    square = Image.fromarray(image).resize((size, size), Image.Resampling.BICUBIC, box)
    return normalize(np.asarray(square), **statistics)[None]
