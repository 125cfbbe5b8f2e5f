"""Random small graphs.

Sizes are few and alike, so channels often equal the width, and any value may be used again.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ACTIVATIONS = [
    *(jax.nn.relu, jax.nn.relu6, jax.nn.silu, jax.nn.gelu, jax.nn.hard_swish, jax.nn.sigmoid),
    *(jax.nn.leaky_relu, jax.nn.softplus, jax.nn.hard_sigmoid, jnp.tanh),
    lambda x: jnp.maximum(x, 0),
    lambda x: jnp.clip(x, -0.5, 1),
    lambda x: x * jax.nn.relu(x),
    lambda x: jnp.where(x > 0.25, x, 0),
    lambda x: x + lax.stop_gradient(jax.nn.relu(x) - x),
]


class RandomGraph:
    """Runs the steps that a seed picks. Without `weights`, it draws them and keeps them."""

    def __init__(self, seed, weights=None):
        self.rng, self.numbers = np.random.default_rng(seed), np.random.default_rng(seed + 1)
        self.given, self.drawn = weights, []
        self.layout = self.pick("NHWC", "NHWC", "NCHW", "NCHW", "CHWN", "NWHC")
        self.n, self.h, self.w, self.c = map(self.layout.index, "NHWC")

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape):
        self.drawn.append(self.numbers.standard_normal(shape).astype(np.float32))
        return self.drawn[-1] if self.given is None else self.given[len(self.drawn) - 1]

    def per_axis(self, rows, columns, others):
        return tuple({"H": rows, "W": columns}.get(letter, others) for letter in self.layout)

    def __call__(self, x):
        self.values = [x.transpose(["NHWC".index(letter) for letter in self.layout])]
        common = [self.conv] * 3 + [self.arithmetic] * 3 + [self.activation, self.combine] * 2
        rare = [self.pool, self.pad, self.resize, self.join, self.normalize, self.dense]
        rare += [self.shuffle, self.nested]
        for step in [self.conv] + [self.pick(*common, *rare) for _ in range(9)]:
            x = self.values[-1] if self.rng.random() < 0.85 else self.pick(*self.values)
            self.values.append(step(x))
        return self.values[-1], self.pick(*self.values), self.pick(*self.values)

    def conv(self, x):
        channels, kernel = x.shape[self.c], self.pick("HWIO", "OIHW", "IOWH")
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        sizes = {"H": self.pick(1, 2, 3), "W": self.pick(1, 3), "I": channels // groups}
        sizes["O"] = groups * self.pick(1, 2) if groups > 1 else self.pick(1, 4, channels)
        w = self.weight(*[sizes[letter] for letter in kernel]) / (3 * sizes["I"]) ** 0.5
        specs = [(self.layout, "NC"), (kernel, "OI"), (self.layout, "NC")]
        numbers = lax.ConvDimensionNumbers(*[tuple(map(s.index, f"{a}HW")) for s, a in specs])
        plain = (1, 1), (1, 1), (1, 1)
        stride, spread, gaps = self.pick(plain, [self.pick((1, 1), (2, 1), (2, 2)) for _ in "..."])
        reach = [(sizes[letter] - 1) * gap for letter, gap in zip("HW", gaps, strict=True)]
        padding = [(n // 2, n - n // 2) for n in reach]
        return lax.conv_general_dilated(x, w, stride, padding, spread, gaps, numbers, groups)

    def arithmetic(self, x):
        axes = self.pick([self.c], [self.c], [self.c], [], [self.w], [self.n, self.c], range(4))
        other = self.weight(*[n if axis in axes else 1 for axis, n in enumerate(x.shape)])
        other = jnp.broadcast_to(other, x.shape) if self.pick(0, 0, 1) else other
        return self.pick(
            *(lambda: x + other, lambda: other + x, lambda: x - other, lambda: other - x),
            *(lambda: other * x, lambda: x / (1 + other**2), lambda: other / (2 + x**2)),
        )()

    def activation(self, x):
        return self.pick(*ACTIVATIONS)(x)

    def combine(self, x):
        other = self.pick(*[value for value in self.values if value.shape == x.shape])
        return self.pick(jnp.add, jnp.add, jnp.subtract, jnp.multiply)(
            *self.pick((x, other), (other, x))
        )

    def pool(self, x):
        window = self.per_axis(self.pick(1, 2, 3), self.pick(2, 3), 1)
        geometry = window, self.per_axis(self.pick(1, 2), self.pick(1, 2), 1), "SAME"
        if self.pick(0, 1):  # rounding would decide between maxima that are equal by accident
            return lax.reduce_window(x + self.weight(*x.shape), -np.inf, lax.max, *geometry)
        counts = lax.reduce_window(jnp.ones_like(x), 0.0, lax.add, *geometry)
        return lax.reduce_window(x, 0.0, lax.add, *geometry) / self.pick(np.prod(window), counts, 2)

    def pad(self, x):
        widths = self.per_axis(self.pick((1, 1), (0, 2)), self.pick((0, 0), (2, 1)), (0, 0))
        mode = self.pick("constant", "constant", "reflect", "symmetric", "edge", "wrap")
        options = {"constant_values": self.pick(0, 0, 1.5)} if mode == "constant" else {}
        return jnp.pad(x, widths, mode, **options)

    def resize(self, x):
        sizes = self.per_axis(self.pick(2, 4, 7), self.pick(3, 4, 8), 0)
        shape = [new or old for new, old in zip(sizes, x.shape, strict=True)]
        method = self.pick("nearest", "bilinear", "bicubic", "repeat")
        return (
            jnp.repeat(x, 2, self.h) if method == "repeat" else jax.image.resize(x, shape, method)
        )

    def join(self, x):
        axis = self.pick(self.c, self.c, self.w, self.n)
        fits = [
            v for v in self.values if (np.delete(v.shape, axis) == np.delete(x.shape, axis)).all()
        ]
        return jnp.concatenate([self.pick(*fits), x], axis)

    def normalize(self, x):
        axes = self.pick((self.c,), (self.h, self.w), (self.n, self.h, self.w))
        return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1)

    def dense(self, x):
        axis = self.pick(self.c, self.c, self.w)
        w = self.weight(x.shape[axis], 4) / 2
        if self.pick(0, 1):
            return jnp.moveaxis(jnp.tensordot(w, x, (0, axis)), 0, axis)
        return jnp.moveaxis(jnp.tensordot(x, w, (axis, 0)), -1, axis)

    def shuffle(self, x):
        return self.pick(
            lambda: x.swapaxes(self.w, self.c),
            lambda: lax.reshape(x, x.shape, (0, 2, 1, 3)),
            lambda: jnp.tanh(x.reshape(x.shape[0], -1, x.shape[3])).reshape(x.shape),
            lambda: jnp.flip(x, self.w)[:, ::2],
            lambda: jnp.array_split(x, min(2, x.shape[self.c]), self.c)[0],
        )()

    def nested(self, x):
        def block(x):
            return self.activation(self.arithmetic(self.conv(x)))

        return self.pick(jax.jit, jax.checkpoint)(block)(x)
