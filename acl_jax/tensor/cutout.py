"""The box that a view selects. It names only the last axes, so `vmap` can add leading ones."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

import jax
from jax import lax

from acl_jax.errors import ValidationError


@dataclasses.dataclass(frozen=True)
class Cutout:
    """`size` elements from `start` on each of the last `rank` axes, and all of the others."""

    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def inside(cls, parent: Sequence[int], coords: Sequence[int], shape: Sequence[int]) -> Cutout:
        """The cutout of `shape` at `coords`, which must lie inside a `parent` of that shape.

        Leading axes that it covers whole are left out.
        """
        if not len(parent) == len(coords) == len(shape):
            raise ValidationError(
                f"coords {tuple(coords)} and shape {tuple(shape)} need one entry for each axis "
                f"of the parent, whose shape is {tuple(parent)}"
            )
        for axis, (length, start, size) in enumerate(zip(parent, coords, shape, strict=True)):
            if start < 0 or start + size > length:
                raise ValidationError(
                    f"the view covers [{start}, {start + size}) on axis {axis}, outside the "
                    f"parent's [0, {length}); got coords {tuple(coords)} and shape {tuple(shape)}"
                )
        first = next((axis for axis, n in enumerate(parent) if shape[axis] != n), len(parent))
        return cls(tuple(coords[first:]), tuple(shape[first:]))

    @property
    def rank(self) -> int:
        return len(self.size)

    def coords(self, parent: Sequence[int]) -> tuple[int, ...]:
        return (0,) * (len(parent) - self.rank) + self.start

    def shape(self, parent: Sequence[int]) -> tuple[int, ...]:
        return (*parent[: len(parent) - self.rank], *self.size)

    def overlaps(self, other: Cutout) -> bool:
        mine = zip(reversed(self.start), reversed(self.size), strict=True)
        theirs = zip(reversed(other.start), reversed(other.size), strict=True)
        return all(a < b + m and b < a + n for (a, n), (b, m) in zip(mine, theirs, strict=False))

    def read(self, parent: jax.Array) -> jax.Array:
        coords, shape = self.coords(parent.shape), self.shape(parent.shape)
        return lax.slice(parent, coords, [a + n for a, n in zip(coords, shape, strict=True)])

    def write(self, parent: jax.Array, values: jax.Array) -> jax.Array:
        """`parent` with `values` in the cutout."""
        sharding = jax.typeof(parent).sharding
        if jax.typeof(values).sharding.spec != sharding.spec:
            values = jax.sharding.reshard(values, sharding)
        # The corner of a very long axis does not fit the int32 that JAX indexes with by default.
        is_far = max(self.start, default=0) >= 2**31
        with jax.enable_x64(True) if is_far else contextlib.nullcontext():
            return lax.dynamic_update_slice(parent, values, self.coords(parent.shape))
