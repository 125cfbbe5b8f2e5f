"""Chooses how an 8-bit convolution multiplies, and gets the weights into the layout for that."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import isa_of, run_now
from acl_jax.backends.cpu.conv.problem import Problem
from acl_jax.backends.cpu.conv.weights import (
    DIRECT,
    WIDE_LAYER,
    WINOGRAD_HANDICAP,
    Arranged,
    tile_sizes,
)
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.launch import Launch
from acl_jax.backends.cpu.matrix_units import VECTORS, granule, storing_steps, unit_for_bytes
from acl_jax.backends.shapes.conv import FilterBank, Planes
from acl_jax.core.call import Call, Operand
from acl_jax.core.geometry import Geometry


class Dot(enum.Enum):
    """The dot products of `kernels/cpu/simd/integer.h`, which plans give by name.

    The numbers are those in pickles of prepared weights.
    """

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


# Costs, in vector instructions that multiply: measured on Zen 4 and AMX, and only counted for Arm.
_STEP = dict.fromkeys(Dot, 1.0) | {Dot.PAIRS: 1.2, Dot.QUADS: 2.1}
_NEON_PAIRS_STEP = 2.3
_UNIT_STEP = {"amx": 0.16, "model_of_amx": 0.16, "arm_matrices": 0.75}
_FETCH = 12  # of a vector of weights from main memory, which overlaps with the products
_TRANSFORM = 5  # of one position of one vector of a tile, on the way in or out
_PREPARED_WINOGRAD_CHANNELS = 32  # the fewest at which it pays whatever the image's size

# Winograd's weight transforms, scaled to integers, and how many bits of a sum survive them.
_TRANSFORMS = {
    2: (np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]), 30),
    4: (np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]]), 26),
}


class Method(NamedTuple):
    """How a convolution multiplies, which also names the layout of its weights."""

    isa: str
    dot: Dot
    tile_size: int
    tap_steps: tuple[int, ...]  # between the taps that one output meets
    unit: str = VECTORS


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


def channel_table(values: Any, bank: FilterBank, isa: Isa) -> np.ndarray:
    """One value for each output channel, and padding so that kernels can read whole blocks."""
    return np.pad(np.broadcast_to(values, bank.groups * bank.filters), (0, block_columns(isa)))


class PanelLayout(NamedTuple):
    tap_step_y: int
    tap_step_x: int
    max_steps: int
    unit: str


class Weights:
    """The weights of one call."""

    def __init__(self, call: Call) -> None:
        self.call, self.operand, self.isa = call, call.operands[1], isa_of(call)
        self.geometry: Geometry = call.options["geometry"]
        self.bank = FilterBank.of(self.operand.shape, self.geometry.groups)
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
        if (unit := unit_for_bytes(self.isa)) != VECTORS:
            dot = Dot.SIGNED_QUADS if unit == "arm_matrices" else Dot.VNNI_QUADS
            yield Method(self.call.device, dot, DIRECT, steps, unit)
        for size in tile_sizes(self.bank, self.geometry, True, Planes.flat(self.bank.h)):
            for dot in dots if size == DIRECT else [pairs(self.isa)]:
                yield Method(self.call.device, dot, size, steps)

    def is_exact(self, method: Method) -> bool:
        """Whether no input at all can make the method saturate or lose a bit."""
        if method.tile_size == DIRECT and method.dot != Dot.QUADS:
            return True
        if self.operand.value is None:
            return False
        centred = self._centre().reshape(self.bank.depth, -1)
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

    def layout(self, method: Method) -> PanelLayout:
        """Of a direct method's panels."""
        (down, across), bank = method.tap_steps, self.bank
        depth = ceil_div(bank.h, down) * ceil_div(bank.w, across) * bank.channels
        steps = round_up(ceil_div(depth, method.dot.size), granule(method.unit, self.isa))
        return PanelLayout(down, across, steps, method.unit)

    def pack(self, method: Method) -> Arranged:
        """The panels: a table if the weights are known, and otherwise a kernel's result."""
        if method.tile_size != DIRECT:
            return Arranged(self._transform(method.tile_size))
        bank, layout = self.bank, self.layout(method)
        sets = min(layout.tap_step_y, bank.h) * min(layout.tap_step_x, bank.w)
        size = sets * bank.groups * round_up(bank.filters, self.isa.lanes) * (layout.max_steps + 1)
        origins = self.origins(method.dot)
        plan = {
            "bank": bank,
            "panels": layout,
            "flip": self.flip,
            "values_per_step": method.dot.size,
        }
        if self.operand.value is None:
            result = Operand.fresh((size,), np.int32)
            return Arranged(result, [Launch("int8_pack", plan, [self.operand, origins, result])])
        panels = np.zeros(size, np.int32)
        arrays = [np.ascontiguousarray(self.operand.value), origins, panels]
        run_now(self.call, "int8_pack", plan, arrays)
        return Arranged(panels)

    def origins(self, dot: Dot) -> np.ndarray:
        """What kernels subtract from each filter's weights, once those are unsigned."""
        origin = 128 if dot.size == 4 else self.zero_points + self.flip
        return channel_table(origin, self.bank, self.isa).astype(np.int32)

    def depthwise_dot(self) -> Dot:
        quads = exact_quads(self.isa)
        return quads if quads and not np.any(self.quad_zero_points) else pairs(self.isa)

    def _centre(self) -> np.ndarray:
        return np.asarray(self.operand.value, np.int16) - self.zero_points

    def _transform(self, tile_size: int) -> np.ndarray:
        matrix, (channels, filters) = _TRANSFORMS[tile_size][0], self.operand.shape[2:]
        taps = self._centre().reshape(9, -1).astype(np.float32)  # which holds them exactly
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
    bank, size = problem.bank, method.tile_size
    vectors, steps = ceil_div(bank.filters, isa.lanes), bank.channels / method.dot.size
    step = _NEON_PAIRS_STEP if (isa.name, method.dot) == ("neon", Dot.PAIRS) else _STEP[method.dot]
    if size == DIRECT:
        whole = granule(method.unit, isa)
        depth = round_up(math.ceil(bank.h * bank.w * steps), whole)
        products = round_up(problem.pixels, whole) * _UNIT_STEP.get(method.unit, step)
        return (depth + storing_steps(method.unit)) * vectors * max(products, _FETCH)
    tiles = problem.tiles(size)
    products = steps * vectors * max(tiles * step, _FETCH)
    transforms = _TRANSFORM * tiles * (ceil_div(bank.channels, 2 * isa.lanes) + vectors)
    return WINOGRAD_HANDICAP * (size + 2) ** 2 * (products + transforms)


def pack_ahead(call: Call) -> tuple[Hashable, Any] | None:
    """Packs for `prepare`, which does not know the image's size. Wide layers have small images."""
    weights = Weights(call)
    bank = weights.bank
    if bank.is_depthwise or weights.operand.size == 0:
        return None
    wants_tiles = (
        bank.channels >= _PREPARED_WINOGRAD_CHANNELS and bank.channels * bank.filters < WIDE_LAYER
    )
    wants_tiles &= exact_quads(weights.isa) != Dot.SIGNED_QUADS  # four times as dense as pairs
    wants_tiles &= unit_for_bytes(weights.isa) == VECTORS
    ranked = sorted(weights.methods(), key=lambda m: (-m.tile_size, -m.dot.size))
    method = next(
        m for m in ranked if (wants_tiles or m.tile_size == DIRECT) and weights.is_exact(m)
    )
    return method, weights.pack(method).buffer
