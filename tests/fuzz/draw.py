"""Random sizes and tensors, with weight on the edges of tiles and on hostile values."""

import jax.numpy as jnp
import numpy as np

import acl_jax as acl
from tests.support import random, random_rois, to_layout

FLOATS = ["float32"] * 6 + ["float16", "bfloat16"]
QUANTIZED = ["quantized int8", "quantized uint8"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32"]
EVERY_DTYPE = [*FLOATS[4:], *QUANTIZED, *INTEGERS, "bool", "complex64"]
_CHANNELS = [1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 130]
_HUGE = [4099, 2**16 + 1, 2**24 + 1, 2**30, 2**31 - 1]
_WILD_CORNERS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**24, -(2.0**24), 2.0**31, 1e6, -1e4]


class Draw:
    """One case's choices. A hostile case has NaNs, infinities, wild boxes and huge geometry."""

    def __init__(self, seed, index):
        self.rng = np.random.default_rng([seed, index])
        self.is_hostile, self.layout = self.chance(0.3), self.pick("NHWC", "NHWC", "NCHW")

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pair(self, low, high):
        return (self.number(low, high), self.number(low, high))

    def side(self):
        return self.number(1, self.pick(1, 3, 3, 9, 9, 9, 20, 20, 20, 70))

    def channels(self):
        return self.pick(*_CHANNELS)

    def huge_or(self, usual):
        return self.pick(*_HUGE) if self.is_hostile and self.chance(0.25) else usual

    def seed(self):
        return self.number(0, 2**31)

    def quantization(self, dtype, scale=None):
        limits = np.iinfo(dtype)
        zero_point = self.pick(0, limits.min, limits.max, self.number(limits.min, limits.max))
        return acl.QuantizationInfo(scale or self.rng.uniform(0.01, 0.1), zero_point, dtype)

    def tensor(self, shape, dtype, is_tame=False):
        if dtype in QUANTIZED:
            stored = dtype.split()[1]
            return acl.QTensor(self.tensor(shape, stored), self.quantization(stored))
        values = random(shape, bool if dtype == "bool" else jnp.dtype(dtype), self.seed())
        if self.is_hostile and not is_tame and dtype in FLOATS and values.size:
            places = self.rng.integers(values.size, size=3)
            values.reshape(-1)[places] = self.rng.choice([np.nan, np.inf, -np.inf, -0.0], 3)
        return values

    def batch(self):
        return self.pick(*[(1,), (2,), (3,)] * 6, (), (), (2, 2), (2, 1, 2), (0,))

    def image(self, dtype, batch=None, size=None, channels=None):
        batch = self.batch() if batch is None else batch
        pixels = np.empty(
            (*batch, *(size or (self.side(), self.side())), channels or self.channels())
        )
        return self.tensor(to_layout(pixels, self.layout).shape, dtype)

    def spoiled(self, boxes):
        if self.is_hostile:
            wild = self.rng.random(boxes.shape) < 0.15
            boxes[wild] = self.rng.choice(_WILD_CORNERS, wild.sum())
        return boxes

    def rois(self, images, size, scale):
        count = self.pick(0, 1, 2, 5, 5, 17, 40)
        return self.spoiled(random_rois(count, (images, *size, 1), scale, self.seed()))
