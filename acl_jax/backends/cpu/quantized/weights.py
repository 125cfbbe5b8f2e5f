"""Chooses how an 8-bit convolution multiplies, and gets the weights into the layout for that."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import isa_of, launch, run_now
from acl_jax.backends.cpu.conv.problem import Problem
from acl_jax.backends.cpu.conv.weights import DIRECT, tile_sizes
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.core.call import Call, Operand
from acl_jax.core.geometry import Geometry


class Dot(enum.IntEnum):
    """The dot products of `kernels/cpu/simd/integer.h`."""

    PAIRS = 0
    QUADS = 1
    VNNI_PAIRS = 2
    VNNI_QUADS = 3
    SIGNED_QUADS = 4

    @property
    def size(self) -> int:
        return 2 if self in (Dot.PAIRS, Dot.VNNI_PAIRS) else 4

    @property
    def input_dtype(self) -> np.dtype:
        """What kernels make of the input by flipping its sign bit, if they have to."""
        return np.dtype(np.int8 if self == Dot.SIGNED_QUADS else np.uint8)


# Costs, in vector instructions that multiply: measured on Zen 4, and only counted for Arm.
_STEP = dict.fromkeys(Dot, 1.0) | {Dot.PAIRS: 1.2, Dot.QUADS: 2.1}
_NEON_PAIRS_STEP = 2.3
_FETCH = 12  # of a vector of weights from main memory, which overlaps with the products
_TRANSFORM = 5  # of one position of one vector of a tile, on the way in or out

# Winograd's weight transforms, scaled to integers, and how many bits of a sum survive them.
_TRANSFORMS = {
    2: (np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]), 30),
    4: (np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]]), 26),
}


class Method(NamedTuple):
    """Also the name of a layout of the weights."""

    isa: str
    dot: Dot
    tile_size: int
    tap_steps: tuple[int, ...]  # between the taps that one output meets


def block_columns(isa: Isa) -> int:
    return 4 * isa.lanes


def pairs(isa: Isa) -> Dot:
    return Dot.VNNI_PAIRS if isa.has("vnni") else Dot.PAIRS


def exact_quads(isa: Isa) -> Dot | None:
    """The processor's own instruction for sums of four products, if it has one."""
    if isa.has("vnni"):
        return Dot.VNNI_QUADS
    return Dot.SIGNED_QUADS if isa.has("dotprod") else None


def sign_flip(dtype: np.dtype) -> int:
    """What a stored value gains when its bits are flipped to make it unsigned."""
    return 128 * (dtype == np.int8)


def tap_steps(geometry: Geometry) -> tuple[int, ...]:
    gaps = zip(geometry.input_dilation, geometry.dilation, strict=True)
    return tuple(spacing // math.gcd(spacing, dilation) for spacing, dilation in gaps)


def channel_table(values: Any, filter: FilterBank, isa: Isa) -> np.ndarray:
    """One value for each output channel, and padding so that kernels can read whole blocks."""
    return np.pad(np.broadcast_to(values, filter.groups * filter.filters), (0, block_columns(isa)))


class Weights:
    """The weights of one call."""

    def __init__(self, call: Call) -> None:
        self.call, self.operand, self.isa = call, call.operands[1], isa_of(call)
        self.geometry: Geometry = call.options["geometry"]
        self.filter = FilterBank.of(self.operand.shape, self.geometry.groups)
        self.zero_points = np.asarray(call.options["zero_points"][1], np.int16)
        self.flip = sign_flip(self.operand.dtype)

    @property
    def quad_zero_points(self) -> np.ndarray:
        """Quads hold signed weights, whatever their dtype."""
        return self.zero_points.astype(np.int32) + self.flip - 128

    def methods(self) -> Iterator[Method]:
        """The methods that suit the shapes. `is_exact` says whether one suits the values."""
        dots = [pairs(self.isa)]
        if quads := exact_quads(self.isa):
            dots = [quads]
        elif self.isa.name in ("avx2", "avx512"):
            dots.append(Dot.QUADS)
        steps = tap_steps(self.geometry)
        for size in tile_sizes(self.filter, self.geometry, winograd=True):
            for dot in dots if size == DIRECT else [pairs(self.isa)]:
                yield Method(self.call.device, dot, size, steps)

    def is_exact(self, method: Method) -> bool:
        """Whether no input at all can make the method saturate or lose a bit."""
        if method.tile_size == DIRECT and method.dot != Dot.QUADS:
            return True
        if self.operand.value is None:
            return False
        centred = self._centred().reshape(self.filter.depth, -1)
        halves = np.maximum(centred, 0), np.maximum(-centred, 0)
        if method.tile_size == DIRECT:
            if np.any(self.quad_zero_points) or method.tap_steps != (1, 1):
                return False
            two = (half[:-1:2] + half[1::2] for half in halves)
            return all(255 * int(sums.max(initial=0)) < 2**15 for sums in two)
        matrix, bits = _TRANSFORMS[method.tile_size]
        gain = int(np.abs(matrix).sum(1).max()) ** 2
        return all(
            gain * int(half.max()) < 2**15 and 255 * half.sum(0, np.int64).max() < 2 ** (bits - 1)
            for half in halves
        )

    def layout(self, method: Method) -> tuple[int, ...]:
        """A direct method's `PanelLayout`."""
        rows, columns = map(ceil_div, (self.filter.h, self.filter.w), method.tap_steps)
        return *method.tap_steps, ceil_div(rows * columns * self.filter.channels, method.dot.size)

    def packed(self, method: Method) -> Any:
        """The panels: a constant if the weights are known, and otherwise a kernel's result."""
        if method.tile_size != DIRECT:
            return self._transformed(method.tile_size)
        filter, layout = self.filter, self.layout(method)
        sets = min(layout[0], filter.h) * min(layout[1], filter.w)
        size = sets * filter.groups * round_up(filter.filters, self.isa.lanes) * (layout[2] + 1)
        origins = self.origins(method.dot)
        plan = {"filter": filter, "panels": layout, "flip": self.flip, "values": method.dot.size}
        if self.operand.value is None:
            result = Operand.fresh((size,), np.int32)
            return launch(self.call, "int8_pack", plan, [self.operand.array, origins], [result])
        panels = np.zeros(size, np.int32)
        arrays = [np.ascontiguousarray(self.operand.value), origins, panels]
        run_now(self.call, "int8_pack", plan, arrays)
        return panels

    def origins(self, dot: Dot) -> np.ndarray:
        """What kernels subtract from each filter's weights, once those are unsigned."""
        origin = 128 if dot.size == 4 else self.zero_points + self.flip
        return channel_table(origin, self.filter, self.isa).astype(np.int32)

    def depthwise_dot(self) -> Dot:
        quads = exact_quads(self.isa)
        return quads if quads and not np.any(self.quad_zero_points) else pairs(self.isa)

    def _centred(self) -> np.ndarray:
        return np.asarray(self.operand.value, np.int16) - self.zero_points

    def _transformed(self, tile_size: int) -> np.ndarray:
        matrix, (channels, filters) = _TRANSFORMS[tile_size][0], self.operand.shape[2:]
        taps = self._centred().reshape(9, -1).astype(np.float32)  # which holds them exactly
        values = (
            (np.kron(matrix, matrix).astype(np.float32) @ taps)
            .astype(np.int16)
            .reshape(-1, channels, filters)
        )
        values = np.pad(values, ((0, 0), (0, channels % 2), (0, -filters % self.isa.lanes)))
        steps = np.stack([values[:, ::2], values[:, 1::2]], -1).view(np.int32)[..., 0]
        width = block_columns(self.isa)
        return np.concatenate([steps[..., i : i + width].ravel() for i in range(0, filters, width)])


def cost(problem: Problem, method: Method, isa: Isa) -> float:
    filter, size = problem.filter, method.tile_size
    vectors, steps = ceil_div(filter.filters, isa.lanes), filter.channels / method.dot.size
    step = _NEON_PAIRS_STEP if (isa.name, method.dot) == ("neon", Dot.PAIRS) else _STEP[method.dot]
    if size == DIRECT:
        return filter.h * filter.w * steps * vectors * max(problem.pixels * step, _FETCH)
    tiles = problem.tiles(size)
    products = steps * vectors * max(tiles * step, _FETCH)
    transforms = _TRANSFORM * tiles * (ceil_div(filter.channels, 2 * isa.lanes) + vectors)
    return 1.1 * (size + 2) ** 2 * (products + transforms)


def pack_ahead(call: Call) -> tuple[Hashable, Any] | None:
    """Packs for `prepare`, which does not know the image's size. Wide layers have small images."""
    weights = Weights(call)
    filter = weights.filter
    if filter.is_depthwise or weights.operand.size == 0:
        return None
    wants_tiles = filter.channels >= 32 and filter.channels * filter.filters < 512 * 512
    wants_tiles &= exact_quads(weights.isa) != Dot.SIGNED_QUADS  # four times as dense as pairs
    ranked = sorted(weights.methods(), key=lambda m: (-m.tile_size, -m.dot.size))
    method = next(
        m for m in ranked if (wants_tiles or m.tile_size == DIRECT) and weights.is_exact(m)
    )
    return method, weights.packed(method)
