"""Estimates how long a layer takes on our CPU kernels, and how long XLA takes for the same work.

Each kind of layer states its own `Times` in its `estimate`, from the terms here, and
`passes/declining.py` decides. Times are nanoseconds on one core. Both sides spread large work
over the same threads, so the number of threads seldom changes which is faster.

The constants, here and in the layers, were measured on two Emerald Rapids cores with JAX 0.10.2
and 0.12.2. `benchmarks/bench_never_slower.py` checks the outcome.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from acl_jax.backends.cpu import isa
from acl_jax.backends.cpu.backend import threads
from acl_jax.backends.cpu.conv.forward import MOST_STREAMED_ROWS
from acl_jax.backends.cpu.conv.problem import runs_along_rows
from acl_jax.backends.cpu.matrix_units import fastest_arithmetic
from acl_jax.core.geometry import Geometry
from acl_jax.graph.nodes import Node, Value
from acl_jax.tensor.taps import Taps

# Tests and fuzzers set this, so that their tiny layers reach the kernels.
every_layer_pays = False

CALL = 400.0  # going from XLA to a kernel and back
MEMBER = 1500.0  # one turn of a `vmap` over weights, all of which XLA runs as one layer
# XLA compiles a loop whose body touches fewer bytes into one function, unless it has a call.
TINY_LOOP_BYTES = 1024
BROKEN_LOOP = 2000.0  # running such a body one operation at a time instead

_BYTE = 0.04  # reading or writing one, in order
_XLA_TRANSPOSED_BYTE = 0.15  # of a transposition's operand or result
_MULTIPLY_ADD = 0.2  # of one vector

_CACHED_BYTES = 1 << 20  # of weights that stay in one core's second-level cache
_XLA_LIBRARY = 800.0  # a call to XLA's matrix product
_XLA_PRODUCT = 1.1  # its arithmetic, over ours
_XLA_LOOPED = 0.9  # the same in a loop, where each step waits for the threads of the one before
_ROW, _XLA_ROW = 4.0, 1.5  # starting and finishing one row of a product
_XLA_LARGE_ROW = 1.2  # XLA's time over ours, for one row by weights that outgrow that cache
_XLA_WINDOWS = 1.5  # the arithmetic of XLA's convolutions, over ours
_TAP = 0.5  # starting on one tap of one pixel
_TILE_PIXELS = 8  # fewer take as long, since each sum waits for its last product
_XLA_WINDOW_ROW, _XLA_WINDOW_VALUE = 10.0, 0.15  # XLA copies each window before it multiplies
_XLA_GROUPED = 10.0  # one multiply-add of a grouped convolution, which is not vectorized
_VECTOR_READ, _SCALAR_READ = 0.5, 0.5  # one tap of a pool or resize: of a vector, and of one value
_XLA_SLIDING_READ = 0.125  # the same for XLA, in a window that slides along one axis by one
_CACHE_LINE = 64  # bytes
_XLA_GATHER = 1.5  # XLA's gathers and concatenations of shorter runs, over a plain copy
_SHORT_RUN = 2.0  # our copy of such a run into a concatenation
XLA_NORM = 1.2  # XLA's batch normalization, over ours


class Times(NamedTuple):
    """A layer's time on our kernels, without the call, and that of the equations it replaces."""

    ours: float
    xla: float


class Site(NamedTuple):
    """A layer's node, and what surrounds it."""

    node: Node
    written: Node  # the equation that it was made from
    samples: int = 1  # how many an outer `vmap` runs at once; the node's shapes are those of one
    is_looped: bool = False
    # XLA's neighbours into which it could fuse simple copying: the operands that such glue makes,
    # and whether only glue reads the result.
    from_glue: Collection[Value] = ()
    to_glue: bool = False
    precision: str | None = None  # the lowest that the layer may use

    def count(self, value: Value) -> int:
        """The elements of an image, over all samples."""
        return self.samples * value.size

    def stream(self, *images: Value | None) -> float:
        """Reading or writing each of these once."""
        return self.samples * sum(stream(each) for each in images if each)


def lanes() -> int:
    return isa.load(isa.resolve("")).lanes


def _time_in(precision: str | None) -> float:
    """A product's, over its time in float32. XLA has the same instructions for bfloat16 arrays."""
    return fastest_arithmetic(isa.load(isa.resolve("")), precision).time


def stream(value: Value) -> float:
    """Reading or writing it once."""
    return _BYTE * value.size * value.dtype.itemsize


def transposition(value: Value) -> float:
    """XLA's time to put its axes in another order."""
    return 2 * _XLA_TRANSPOSED_BYTE * value.size * value.dtype.itemsize


def arithmetic(rows: float, depth: float, columns: int) -> float:
    """A matrix product, with vectors along whichever of the depth and the columns fills them."""
    width = lanes()
    vectors = min(depth * math.ceil(columns / width), columns * math.ceil(depth / width))
    return _MULTIPLY_ADD * rows * vectors


def dense(site: Site, has_epilogue: bool = False) -> Times:
    """A product of rows with a matrix of weights, which are the node's first two operands."""
    (x, w), result = site.node.operands[:2], site.node.output
    rows, is_large = site.count(x) // x.shape[-1], 4 * w.size > _CACHED_BYTES
    products, weights = arithmetic(rows, x.shape[-1], result.shape[-1]), stream(w)
    ours = max(products * _time_in(site.precision), weights) + _ROW * rows
    if not w.known and (rows > MOST_STREAMED_ROWS or not is_large):
        ours += weights  # to pack them

    if 1 in (rows, result.shape[-1]):  # XLA emits a loop of its own
        xla = max(products, weights) * (_XLA_LARGE_ROW if is_large and threads() > 1 else 1)
        # That loop can also compute the weights, or take them from a scan's stack, as it goes.
        ours += weights * (not w.known and (w in site.from_glue or site.is_looped))
    else:  # it calls a library, which packs large weights on every call
        if site.written.kind == "dot_general" and site.written.operands[0].dtype == jnp.bfloat16:
            products *= _time_in("bfloat16")
            ours += 2 * weights * (not w.known)  # to widen them
        xla = max(products, weights) * (_XLA_LOOPED if site.is_looped else _XLA_PRODUCT)
        xla += _XLA_LIBRARY + _XLA_ROW * rows + weights * is_large
    # The epilogue saves a pass over the result, unless glue makes that pass anyway.
    return Times(ours, xla + site.stream(result) * (has_epilogue and not site.to_glue))


def product(site: Site, rows: int, depth: int, columns: int) -> Times:
    """Any other matrix product. Neither side packs its operands ahead."""
    products = _MULTIPLY_ADD * rows * depth * math.ceil(columns / lanes())
    moved = site.stream(*site.node.operands, site.node.output)
    xla = arithmetic(rows, depth, columns) * (_XLA_LOOPED if site.is_looped else _XLA_PRODUCT)
    if site.written.operands[0].dtype == jnp.bfloat16:
        xla *= _time_in("bfloat16")
    products *= _time_in(site.precision)
    return Times(products + moved + _ROW * rows, xla + moved + _XLA_LIBRARY + _XLA_ROW * rows)


def convolution(
    site: Site, x: Value, result: Value, window: Sequence[int], geometry: Geometry
) -> Times:
    """A convolution of `x` that gives `result`, or its gradient in the weights."""
    channels, filters = x.shape[-1] // geometry.groups, result.shape[-1]
    pixels, taps = site.count(result) // filters, math.prod(window)
    both = arithmetic(pixels, taps * channels, filters)
    if geometry.groups > 1:
        xla = _XLA_GROUPED * pixels * taps * channels * filters
    else:
        copying = _XLA_WINDOW_ROW * math.prod(window[:-1]) + _XLA_WINDOW_VALUE * taps * channels
        xla = _XLA_WINDOWS * both + pixels * copying
    is_plane = x.shape[-1] == filters == 1 and geometry.rank == 2
    if is_plane and runs_along_rows(geometry, result.shape[-2], window[1]):
        return Times(_VECTOR_READ * pixels * taps / lanes(), CALL + xla)
    return Times(both + _TAP * max(pixels, _TILE_PIXELS) * taps, CALL + xla)


def windows(site: Site, pooled: Value, window: Sequence[int], stride: Sequence[int]) -> Times:
    """A pool that gives `pooled`, or its gradient. `window` and `stride` cover every axis."""
    moved = site.stream(site.node.operands[0], site.node.output)
    reads, filled, xla_read = site.count(pooled) * math.prod(window), lanes(), _SCALAR_READ
    if math.prod(window) == max(window):  # along one axis, so our vectors run across the others
        filled = min(filled, site.count(pooled) // pooled.shape[window.index(max(window))])
        xla_read = _XLA_SLIDING_READ if max(stride) == 1 else xla_read
    return Times(moved + _VECTOR_READ * reads / filled, moved + xla_read * reads)


def copy(site: Site, axes: Sequence[int], is_simple: bool) -> Times:
    """Repeating or moving elements along `axes`. XLA fuses a simple copy into its neighbours."""
    x, result = site.node.operands[0], site.node.output
    moved = site.stream(x, result)
    if is_simple:
        return Times(
            moved, 0 if site.to_glue else moved - 2 * site.stream(x) * (x in site.from_glue)
        )
    return Times(moved, moved * (1 if _has_long_runs(x, max(axes) + 1) else _XLA_GATHER))


def concatenation(site: Site, copied: Sequence[Value], joined: Sequence[Value], axis: int) -> Times:
    """Concatenations that give `joined`. Layers write the other parts within their own call."""
    ours = 2 * site.stream(*copied, *(part for part in copied if part in site.from_glue))
    short = [part for part in copied if not _has_long_runs(part, axis)]
    ours += _SHORT_RUN * sum(math.prod(part.shape[:axis]) for part in short)
    return Times(ours, CALL + 2 * site.stream(*joined))


def _has_long_runs(value: Value, first_axis: int) -> bool:
    """Whether the axes from this one on fill a cache line."""
    return math.prod(value.shape[first_axis:]) * value.dtype.itemsize >= _CACHE_LINE


def banded_products(site: Site, taps: Mapping[int, Taps]) -> Times:
    """A resize along these axes, for each of which XLA multiplies by a whole matrix."""
    x, result = site.node.operands[0], site.node.output
    ours = xla = site.stream(x, result)
    size = site.count(x)
    for axis, each in taps.items():
        size = size // each.inputs * each.outputs
        is_last = math.prod(x.shape[axis + 1 :]) == 1
        ours += size * each.width * (_SCALAR_READ / 2 if is_last else _VECTOR_READ / lanes())
        xla += CALL + arithmetic(size // each.outputs, each.inputs, each.outputs)
        xla += site.samples * transposition(x) * (axis > 0 and not is_last)
    return Times(ours, xla)
