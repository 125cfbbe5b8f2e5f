"""The state of a random graph while it is drawn, and the numbers that go into it."""

import numpy as np

# Each makes the values of an input or a weight from normally distributed ones.
FINITE = {
    "normal": lambda x: x,
    "whole": lambda x: np.round(1.5 * x) + 0.0,
    "positive": np.abs,
    "mask": lambda x: x > -0.3,
}
INPUTS = FINITE | {
    "sparse": lambda x: np.where(_in_blobs(x), x, 0),
    "sparse mask": lambda x: np.broadcast_to(_in_blobs(x), x.shape),
    "negative": lambda x: -np.abs(x),
    "large": lambda x: 40 * x,
    "infinite": lambda x: np.where(_is_rare(x), np.copysign(np.inf, x), x),
    "nan": lambda x: np.where(_is_rare(x), np.nan, x),
}


def _in_blobs(x):
    """Which pixels of an NHWC image are in a few stripes, which leave whole windows empty."""
    rows, columns = (np.arange(size) % 9 < 4 for size in x.shape[1:3])
    return np.outer(rows, columns)[None, :, :, None]


def _is_rare(x):
    return np.abs(x) >= np.sort(np.abs(x), None)[-1 - min(x.size // 64, 2)]


class Draft:
    """What a generator draws from. Without `weights`, it makes them and keeps them in `drawn`.

    Sizes are few and alike, so channels often equal the width, and any of `values` may be used
    again. A generator puts in `outputs` what the function is to return besides its last value.
    """

    def __init__(self, seed, weights=None):
        self.rng, self.numbers = (np.random.default_rng([*seed, part]) for part in range(2))
        self.given, self.drawn, self.values, self.outputs, self.steps = weights, [], [], [], []
        self.layout = self.pick("NHWC", "NHWC", "NCHW", "NCHW", "CHWN", "NWHC")
        self.n, self.h, self.w, self.c = map(self.layout.index, "NHWC")
        self.kind = self.pick("normal", "normal", *FINITE)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def weight(self, *shape, like, scale=1, kind=None):
        """A weight with the dtype of `like`. `scale` applies unless it is of whole numbers."""
        kind = kind or self.kind
        values = FINITE[kind](self.numbers.standard_normal(shape))
        return self.parameter(values * (1 if kind in ("whole", "mask") else scale), like=like)

    def parameter(self, values, *, like):
        """The values, which the function closes over or is given, as it does its weights."""
        self.drawn.append(np.asarray(values).astype(like.dtype))
        return self.drawn[-1] if self.given is None else self.given[len(self.drawn) - 1]

    def per_axis(self, rows, columns, others):
        return tuple({"H": rows, "W": columns}.get(letter, others) for letter in self.layout)

    def run(self, generator, x):
        """Applies a generator, and now and then gives its result a second user."""
        self.steps.append(generator.__name__)
        y = generator(self, x)
        if self.chance(0.1):
            self.outputs.append(y)
        return y
