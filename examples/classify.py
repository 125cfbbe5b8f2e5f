"""Classifies a photograph with a Flax ResNet or ViT, with and without `acl.accelerate`."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import photos
import resnet
import vit
from timing import median_seconds

import acl_jax as acl

VIT = "google/vit-base-patch16-224"


def load(source: str) -> tuple[Any, Any, Callable[[np.ndarray], np.ndarray]]:
    """The model, its variables, and the function that readies a photograph for it."""
    state = resnet.read_state(source)
    if not vit.is_vit(state):
        return *resnet.from_state_dict(state), photos.preprocess
    try:
        model, variables = vit.from_state_dict(state)
    except (KeyError, ValueError) as error:
        raise resnet.WeightsError(f"{source} is not a ViT like {VIT}: {error!r}") from None
    options = {
        "size": vit.image_size(model, variables),
        "mean": vit.PIXEL_MEAN,
        "std": vit.PIXEL_STD,
    }
    return model, variables, functools.partial(photos.preprocess, **options)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help=f"a file, or one of {', '.join(photos.SAMPLES)}")
    parser.add_argument(
        "--weights",
        help=f"a timm ResNet or a ViT such as {VIT} on Hugging Face, or a folder with its "
        f"model.safetensors (default: {resnet.DEFAULT_WEIGHTS})",
    )
    parser.add_argument("--int8", action="store_true", help="also calibrate, and run in int8")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16_3x", "bfloat16"],
        default="float32",
        help="the lowest that products may use, where the CPU is faster so",
    )
    parser.add_argument("--backend", help="such as opencl; python -m acl_jax lists them")
    parser.add_argument(
        "--storage",
        choices=["float32", "float16"],
        default="float32",
        help="of weights and intermediates on an OpenCL device",
    )
    options = parser.parse_args(arguments)
    try:
        photo = photos.load(options.image)
        model, variables, preprocess = load(options.weights or resnet.DEFAULT_WEIGHTS)
    except (photos.PhotoError, resnet.WeightsError) as error:
        if isinstance(error, resnet.WeightsUnavailable) and options.weights is None:
            print(f"Skipping the classifier: {error}")
            return
        sys.exit(f"classify: {error}")

    def predict(images: jax.Array) -> jax.Array:
        return model.apply(variables, images)

    x, plain = jax.device_put(preprocess(photo)), jax.jit(predict)
    where = {name: vars(options)[name] for name in ("backend", "storage", "precision")}
    fast = jax.jit(acl.accelerate(predict, **where))  # the only change
    contenders = {"jax.jit": plain, "acl.accelerate": fast}
    if options.int8:
        calibration = acl.calibrate(predict, map(preprocess, photos.for_calibration()))
        print(calibration)
        in_int8 = acl.accelerate(predict, calibration=calibration, **where)
        fast = contenders["in int8"] = jax.jit(in_int8)

    print(acl.explain(fast, x), end="\n\n")
    logits, expected = np.asarray(fast(x))[0], np.asarray(plain(x))[0]
    names, probabilities = resnet.labels(model.classes), np.asarray(jax.nn.softmax(logits))
    print(f"{options.image or photos.SAMPLES[0]} is:")
    for index in np.argsort(-logits)[:5]:
        print(f"  {probabilities[index]:6.1%}  {names[index]}")

    before, after, *int8 = median_seconds(list(contenders.values()), x)
    print(f"\njax.jit         {before * 1e3:6.1f} ms")
    print(f"acl.accelerate  {after * 1e3:6.1f} ms: {before / after:.1f}x as fast")
    if int8:
        speed_ups = (
            f"{before / int8[0]:.1f}x as fast, and {after / int8[0]:.1f}x our {options.precision}"
        )
        print(f"in int8         {int8[0] * 1e3:6.1f} ms: {speed_ups}")
        error = np.sqrt(np.mean((logits - expected) ** 2)) / expected.std()
        print(f"The logits differ by {error:.1%} of their spread.")
        print(f"In float32 the first class is {names[expected.argmax()]}.")
    else:
        error = np.abs(logits - expected).max() / np.abs(expected).max()
        print(f"The logits differ by {error:.1e} of the largest.")


if __name__ == "__main__":
    try:
        main()
    except (acl.BackendError, acl.ValidationError) as error:
        sys.exit(f"classify: {error}")
