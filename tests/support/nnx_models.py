"""The models written in Flax NNX."""

import jax.numpy as jnp
from flax import nnx


class ConvNeXtBlock(nnx.Module):
    def __init__(self, width, rngs):
        self.depthwise = nnx.Conv(width, width, (7, 7), feature_group_count=width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.expand = nnx.Linear(width, 4 * width, rngs=rngs)
        self.project = nnx.Linear(4 * width, width, rngs=rngs)
        self.gamma = nnx.Param(jnp.ones(width))

    def __call__(self, x):
        y = nnx.gelu(self.expand(self.norm(self.depthwise(x))), approximate=False)
        return x + self.gamma[...] * self.project(y)


class ConvNeXt(nnx.Module):
    def __init__(self, widths, depths, rngs):
        layers = [nnx.Conv(3, widths[0], (4, 4), 4, rngs=rngs), nnx.LayerNorm(widths[0], rngs=rngs)]
        for before, width, depth in zip((None, *widths), widths, depths, strict=False):
            if before:
                layers += [nnx.LayerNorm(before, rngs=rngs)]
                layers += [nnx.Conv(before, width, (2, 2), 2, rngs=rngs)]
            layers += [ConvNeXtBlock(width, rngs) for _ in range(depth)]
        self.body, self.head = nnx.Sequential(*layers), nnx.Linear(widths[-1], 10, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(x).mean((1, 2)))
