"""Plans a chain of convolutions as bands of rows, which one thread takes through all the layers.

Each layer but the last writes into a band buffer. Rows that the next band needs again are moved to
the top of it, so only the first band of a list recomputes anything.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.cpu.backend import CPU, threads
from acl_jax.backends.cpu.conv import weights as conv_weights
from acl_jax.backends.cpu.conv.forward import depthwise_fields, direct_fields
from acl_jax.backends.cpu.conv.problem import Problem
from acl_jax.backends.cpu.launch import Banded, BandLaunch, Launch, Launches, Memory, Place
from acl_jax.backends.shapes.conv import FilterBank, Planes
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.core.geometry import Geometry

_BAND_BYTES = 256 << 10  # of new rows in all the band buffers
_TALL = 48  # rows; a list with fewer would recompute too large a part of them
# The numbers of the first buffers. Each layer's weights and bias follow, then the phase tables.
_INPUT, _RESIDUAL, _RESULT, _WEIGHTS = range(4)


@dataclasses.dataclass(frozen=True)
class Link:
    """One layer on one image. Shapes are height, width and channels."""

    input: tuple[int, ...]
    output: tuple[int, ...]
    bank: FilterBank
    geometry: Geometry
    activation: Any

    @property
    def row_bytes(self) -> int:
        return 4 * self.output[1] * self.output[2]

    def first_input(self, row: int) -> int:
        return row * self.geometry.stride[0] - self.geometry.padding[0][0]

    def reads(self, rows: range) -> range:
        reach = (self.bank.h - 1) * self.geometry.dilation[0] + 1
        first, end = self.first_input(rows.start), self.first_input(rows.stop - 1) + reach
        return range(*np.clip([first, end], 0, self.input[0]).tolist())


@CPU.implements("conv2d_chain", why_unsupported=unless_dtype("float32"), views="none")
def plan_chain(call: Call) -> Launches:
    x, residual, *weights = call.operands
    links, images = list(_links(call)), math.prod(x.shape[:-3])
    lists = [list(_bands(links, rows)) for rows in _pieces(links, images)]
    sizes = [
        round_up(link.row_bytes * max(len(band[i]) for bands in lists for band in bands), 64)
        for i, link in enumerate(links[:-1])
    ]
    starts = [0, *itertools.accumulate(sizes)]
    packing: list[Launch] = []
    buffers: list[Memory] = [x, residual, call.result]
    for link, w, bias in zip(links, weights[::2], weights[1::2], strict=True):
        panels = conv_weights.Arranged(w)
        if not link.bank.is_depthwise:
            panels = conv_weights.pack(call, w, link.bank, conv_weights.DIRECT)
        buffers += [panels.buffer, bias]
        packing += panels.launches
    phase_tables: dict[bytes, int] = {}  # most bands have the same ones

    def place_table(table: np.ndarray) -> Place:
        if table.tobytes() not in phase_tables:
            phase_tables[table.tobytes()] = len(buffers)
            buffers.append(table)
        return Place(phase_tables[table.tobytes()])

    launches = [list(_plan_list(call, links, bands, starts, place_table)) for bands in lists]
    return [*packing, Banded(launches, images, starts[-1], buffers)]


def _links(call: Call) -> Iterator[Link]:
    shape = call.operands[0].shape[-3:]
    for (geometry, activation), w in zip(call.options["links"], call.operands[2::2], strict=True):
        output = (*geometry.output_size(shape[:2], w.shape[:2]), w.shape[3])
        yield Link(shape, output, FilterBank.of(w.shape, geometry.groups), geometry, activation)
        shape = output


def _pieces(links: list[Link], images: int) -> list[range]:
    """The output rows of each list: enough lists for the threads, more if each stays tall."""
    height, count = links[-1].output[0], threads() // math.gcd(threads(), images)
    if images >= 4 * threads():
        count = 1
    elif threads() > 1 and images * count < 2 * threads() and links[-1].input[0] >= _TALL * count:
        count *= 2
    edges = np.linspace(0, height, min(count, height) + 1).round().astype(int).tolist()
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _bands(links: list[Link], rows: range) -> Iterator[list[range]]:
    """For each band, the rows of every layer's output that it needs."""
    per_row = sum(link.row_bytes * link.output[0] for link in links[:-1]) // links[-1].output[0]
    step = ceil_div(len(rows), ceil_div(len(rows), max(2, _BAND_BYTES // per_row)))
    for first in rows[::step]:
        needed = [range(first, min(first + step, rows.stop))]
        for link in links[:0:-1]:
            needed.insert(0, link.reads(needed[0]))
        yield needed


def _plan_list(
    call: Call,
    links: list[Link],
    bands: list[list[range]],
    starts: list[int],
    place_table: Callable[[np.ndarray], Place],
) -> Iterator[BandLaunch]:
    """`starts` has the offset of each layer's band buffer."""
    held = [range(0)] * len(links)
    for band in bands:
        source = Place(_INPUT, 0, 4 * math.prod(links[0].input))
        available = range(links[0].input[0])
        for i, (link, rows) in enumerate(zip(links, band, strict=True)):
            kept, top = max(0, held[i].stop - rows.start), Place("bands", starts[i])
            target, addend = Place("bands", starts[i] + kept * link.row_bytes), Place()
            if link is links[-1]:
                target = Place(_RESULT, rows.start * link.row_bytes, 4 * math.prod(link.output))
                addend = target._replace(within=_RESIDUAL)
            if kept:
                old = Place("bands", starts[i] + (rows.start - held[i].start) * link.row_bytes)
                yield BandLaunch("move_bytes", {"bytes": kept * link.row_bytes}, [old, top])
            if new := rows[kept:]:
                skipped = (link.reads(new).start - available.start) * math.prod(link.input[1:])
                first = source._replace(offset=source.offset + 4 * skipped)
                problem, weights = _band_problem(link, new), _WEIGHTS + 2 * i
                phases = place_table(problem.phase_table())
                places = [first, Place(weights), Place(weights + 1), addend, phases, target]
                if link.bank.is_depthwise:
                    kernel, fields = "depthwise", depthwise_fields(problem)
                else:
                    kernel, fields = "conv", direct_fields(call, problem, is_packed=True)
                plan = {"layer": problem.layer_fields(link.activation), **fields}
                yield BandLaunch(kernel, plan, places)
            source, available, held[i] = top, rows, rows


def _band_problem(link: Link, rows: range) -> Problem:
    """The convolution that computes `rows` from just the input rows that they read."""
    reads = link.reads(rows)
    source, target = (
        Image.of(Operand.fresh((len(part), *shape[1:]), np.float32))
        for part, shape in ((reads, link.input), (rows, link.output))
    )
    top = reads.start - link.first_input(rows.start)
    geometry = link.geometry._replace(
        padding=((top, link.geometry.padding[0][1]), link.geometry.padding[1])
    )
    return Problem(
        source, target, link.bank, geometry, Planes.flat(link.bank.h), is_band=True
    ).flatten()
