"""Plans convolution in floats and in 8 bits, and its gradient in the input.

Input dilation is split into phases, each of which is a plain convolution of its own.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div
from acl_jax.backends.gpu.backend import implements
from acl_jax.backends.gpu.conv.epilogue import Epilogue, float_epilogue, quantized_epilogue
from acl_jax.backends.gpu.conv.tiles import choose_cut, depthwise_patches
from acl_jax.backends.gpu.launch import Argument, Launch
from acl_jax.backends.gpu.preference import always
from acl_jax.backends.gpu.program import Program, divisor, divisors, largest_buffer, program
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.tiling import Product
from acl_jax.backends.shapes.conv import FilterBank, Phase, Planes, filter_and_geometry, phases
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import FLOATS, unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.core.job import Buffer

_MOST_PHASES = 64 * 64  # each is a launch
# How far a kernel may compute positions past the last output and the last tap.
_SPARE_OUTPUTS, _SPARE_TAPS = 8, 64
_QUAD_BYTES = 16  # of four partial sums


def _why_no_phases(call: Call) -> str | None:
    geometry = call.options["geometry"]
    spacing = geometry.stride if call.name.endswith("adjoint") else geometry.input_dilation
    if math.prod(spacing) > _MOST_PHASES:
        return f"it spreads each pixel over more than {_MOST_PHASES}, each of which takes a launch"
    return None


def _why_no_floats(call: Call) -> str | None:
    return unless_dtype(*FLOATS)(call) or _why_no_phases(call)


def _is_depthwise(call: Call) -> bool:
    bank = FilterBank.of(call.operands[1].shape, call.options["geometry"].groups)
    return bank.is_depthwise and bank.groups > 1


@implements("conv2d", why_unsupported=_why_no_floats, beats_xla=_is_depthwise, float16_storage=True)
@implements("conv2d_input_adjoint", why_unsupported=_why_no_floats, beats_xla=_is_depthwise)
@implements("conv3d", why_unsupported=_why_no_floats, float16_storage=True)
@implements("conv3d_input_adjoint", why_unsupported=_why_no_floats)
def plan_conv(call: Call, target: Target) -> list[Launch]:
    return _plan_phases(call, target, float_epilogue(call))


@implements("quantized_conv2d", why_unsupported=_why_no_phases, beats_xla=always)
def plan_quantized_conv(call: Call, target: Target) -> list[Launch]:
    return _plan_phases(call, target, quantized_epilogue(call))


class _Part(NamedTuple):
    """One phase: the outputs that meet the same taps."""

    call: Call
    epilogue: Epilogue
    bank: FilterBank
    weights: Argument  # as a dense matrix
    planes: Planes
    down: Phase
    across: Phase

    @property
    def x(self) -> Image:
        return Image.of(self.call.operands[0])

    @property
    def images(self) -> int:
        return self.x.n // self.planes.inputs * self.planes.phase.outputs

    @property
    def has_volumes(self) -> bool:
        return len(self.call.operands[1].shape) > 4

    def outputs_of(self, operand: Operand) -> Image:
        image, down, across = Image.of(operand), self.down, self.across
        return image._replace(
            offset=image.offset
            + self.planes.phase.first_output * image.n_stride
            + down.first_output * image.h_stride
            + across.first_output * image.w_stride,
            n=self.images,
            h=down.outputs,
            w=across.outputs,
            h_stride=image.h_stride * min(down.output_step, image.h),
            w_stride=image.w_stride * min(across.output_step, image.w),
        )

    @property
    def product(self) -> Product:
        pixels = self.images * self.down.outputs * self.across.outputs
        return Product(pixels, self.bank.filters, self.bank.depth, self.bank.groups)

    def program(self, file: str, channels: int, filters: int, **macros: int) -> Program:
        """The file with its macros. It moves quads if four divides `channels`, or `filters`."""
        x, y = self.x, Image.of(self.call.result)
        x_quads, y_quads = (
            not np.any(
                np.mod([count, image.offset, image.n_stride, image.h_stride, image.w_stride], 4)
            )
            for image, count in ((x, channels), (y, filters))
        )
        # Windows reach into the padding, and the last slice runs past the window.
        axes = [(self.down, x.h_stride), (self.across, x.w_stride)]
        axes += [(self.planes.phase, x.n_stride)] * self.has_volumes
        reach = sum(
            (
                abs(axis.first_input)
                + (axis.outputs + _SPARE_OUTPUTS) * axis.stride
                + (axis.taps + _SPARE_TAPS) * axis.dilation
            )
            * stride
            for axis, stride in axes
        )
        largest = max(largest_buffer(self.call), reach)
        macros["VOLUMES"] = self.has_volumes
        return Program.of(
            file, largest, X_QUADS=x_quads, Y_QUADS=y_quads, **self.epilogue.macros, **macros
        )

    def launch(
        self,
        source: Program,
        kernel: str,
        items: int,
        tiles: tuple[int, int, int],
        splits: tuple[int, int] = (1, 0),
        partial: Buffer | None = None,
    ) -> Launch:
        """`tiles` counts those of columns, groups and rows; `splits` is their number and depth."""
        (x, _, bias, residual), result = self.call.operands[:4], self.call.result
        bank, columns, down, across = self.bank, self.epilogue.columns, self.down, self.across
        plan = {
            "x": self.x,
            "y": self.outputs_of(result),
            "residual": self.outputs_of(residual or result),
            "deep": _walk(self.planes.phase),
            "x_planes": self.planes.inputs,
            "y_planes": self.planes.outputs,
            "plane_step": self.planes.phase.output_step,
            **divisors(y_depth=self.planes.phase.outputs, window_height=max(down.taps, 1)),
            "down": _walk(down),
            "across": _walk(across),
            **divisors(y_width=across.outputs, y_height=down.outputs),
            **divisors(channels=bank.channels, window_width=max(bank.w, 1)),
            "pixels": self.product.rows,
            "depth": bank.depth,
            "filters": bank.filters,
            "columns": result.shape[-1],
            **divisors(column_tiles=tiles[0], groups=tiles[1], row_tiles=tiles[2]),
            "splits": splits[0],
            "split_depth": splits[1],
            "has_bias": bias is not None,
            "has_residual": residual is not None,
            **self.epilogue.fields,
        }
        optional = [x if item is None else item for item in (bias, residual, columns)]
        buffers = [x, self.weights, *optional, partial or result, result]
        return Launch(source, kernel, items, buffers, plan)


def _walk(axis: Phase) -> dict[str, int]:
    return {"first": axis.first_input, "stride": axis.stride, "dilation": axis.dilation}


def _plan_phases(call: Call, target: Target, epilogue: Epilogue) -> list[Launch]:
    (bank, geometry), (x, w), launches = filter_and_geometry(call), call.operands[:2], []
    plane, plan = geometry.plane, _plan_depthwise if bank.is_depthwise else _plan_product
    rows, columns = (phases(plane, i, call.result.shape[i - 3], w.shape[i - 4]) for i in (0, 1))
    depths = Planes.each(geometry, x.shape, w.shape, call.result.shape)
    for planes, down, across in itertools.product(depths, rows, columns):
        weights, copying = _dense_weights(call, bank, planes, down, across)
        taps = bank._replace(h=planes.phase.taps * down.taps, w=across.taps)
        launches += copying + plan(
            _Part(call, epilogue, taps, weights, planes, down, across), target
        )
    return launches


def _dense_weights(
    call: Call, bank: FilterBank, planes: Planes, down: Phase, across: Phase
) -> tuple[Argument, list[Launch]]:
    """A phase's weights as a dense matrix, and the launch that makes it if they are traced."""
    w, pitches = (
        call.operands[1],
        (planes.window_rows * bank.h_stride, bank.h_stride, bank.w_stride),
    )
    window = list(zip((planes.phase, down, across), pitches, strict=True))
    shape = (*(axis.taps for axis, _ in window), bank.channels, bank.groups, bank.filters)
    strides = [axis.tap_step * pitch for axis, pitch in window]
    strides += [bank.channel_stride, bank.group_stride, bank.filter_stride]
    offset = bank.offset + sum(axis.first_tap * pitch for axis, pitch in window)
    items, size = math.prod(shape), w.dtype.itemsize
    if items == 0 or (items == w.size and bank == FilterBank.of(w.shape, bank.groups)):
        return w, []
    if w.value is not None:
        start = np.ravel(w.value).view(f"u{size}")[offset:]
        return np.lib.stride_tricks.as_strided(start, shape, [size * s for s in strides]).copy(), []
    plan = {
        "items": items,
        "offset": offset,
        "axes": [{"length": divisor(n), "stride": s} for n, s in zip(shape, strides, strict=True)],
    }
    dense, source = Buffer(items * size), program(call, "conv_weights", UNIT_BYTES=size)
    return dense, [Launch(source, "dense_weights", items, [w, dense], plan)]


def _plan_product(part: _Part, target: Target) -> list[Launch]:
    product, counts = part.product, (part.bank.channels, part.bank.filters)
    cut = choose_cut(product, target)
    tile, split_depth = cut.tile, cut.split_depth(product)
    splits = max(1, ceil_div(product.depth, split_depth)), split_depth
    file, macros = "conv_direct", {"COLUMNS": tile.columns}
    if tile.slice:
        file = "conv_tiled"
        macros = {name.upper(): n for name, n in tile._asdict().items() if name != "teams"}
    source = part.program(file, *counts, **macros)
    quads = product.rows * product.groups * ceil_div(product.columns, 4)
    partial = Buffer(_QUAD_BYTES * quads * splits[0]) if splits[0] > 1 else None
    tiles = (
        ceil_div(product.columns, tile.columns),
        product.groups,
        ceil_div(product.rows, tile.rows),
    )
    items = tile.count(product) * splits[0] * tile.items
    multiply = part.launch(source, file, items, tiles, splits, partial)
    launches = [multiply.replace(group=tile.items) if tile.slice else multiply]
    if partial:
        tiles = ceil_div(product.columns, 4), product.groups, product.rows
        launches.append(part.launch(source, "add_splits", quads, tiles, splits, partial))
    return launches


def _plan_depthwise(part: _Part, target: Target) -> list[Launch]:
    bank, down, across, channels = part.bank, part.down, part.across, part.bank.groups
    quads, macros = ceil_div(channels, 4), {"WINDOW": 0, "STRIDE": 1}
    rows = columns = 1
    steps = {(axis.stride, axis.dilation) for axis in (down, across)}
    is_square = bank.h == bank.w in (3, 5, 7) and not part.has_volumes
    if channels % 4 == 0 and is_square and steps in ({(1, 1)}, {(2, 1)}):
        macros = {"WINDOW": bank.h, "STRIDE": down.stride}
        macros["ROLLED"] = bank.h > 3 and not target.has_many_registers
        patches = depthwise_patches(bank.h, down.stride, part.product.rows * quads, target)
        rows, columns = target.choose("patch", patches)
    macros |= {} if part.call.operands[3] else {"HAS_RESIDUAL": 0}
    source = part.program("depthwise", channels, channels, ROWS=rows, COLUMNS=columns, **macros)
    tiles = quads, ceil_div(across.outputs, columns), ceil_div(down.outputs, rows)
    return [part.launch(source, "depthwise", part.images * math.prod(tiles), tiles)]
