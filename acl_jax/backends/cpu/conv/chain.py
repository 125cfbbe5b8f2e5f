"""Plans a chain of convolutions as bands of rows; `kernels/cpu/conv/chain.cc` runs them.

Each layer but the last writes into a band buffer. Rows that the next band needs again are moved to
the top of it, so only the first band of a list recomputes anything.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from acl_jax.backends.abi.plan import ceil_div, encode, round_up
from acl_jax.backends.cpu.backend import CPU, launch, threads
from acl_jax.backends.cpu.conv import weights as conv_weights
from acl_jax.backends.cpu.conv.forward import depthwise_fields, direct_fields
from acl_jax.backends.cpu.conv.problem import Problem
from acl_jax.backends.shapes.conv import FilterBank
from acl_jax.backends.shapes.image import Image
from acl_jax.backends.shapes.refusals import unless_dtype
from acl_jax.core.call import Call, Operand
from acl_jax.core.geometry import Geometry

_BAND_BYTES = 256 << 10  # of new rows in all the band buffers
_MOVE, _CONV, _DEPTHWISE = range(3)
_TABLE, _INPUT, _RESIDUAL, _WEIGHTS, _BANDS = 0, 1, 2, 3, -1


class Place(NamedTuple):
    """A position in one of the call's buffers, in bytes. By default, a null pointer."""

    buffer: int = -2
    offset: int = 0
    image_stride: int = 0


class Step(NamedTuple):
    kind: int
    plan: Any  # for a move, its size
    phases: np.ndarray | None
    places: list[Place]  # input, weights, bias, residual, output


@dataclasses.dataclass(frozen=True)
class Link:
    """One layer on one image. Shapes are height, width and channels."""

    input: tuple[int, ...]
    output: tuple[int, ...]
    filter: FilterBank
    geometry: Geometry
    activation: Any

    @property
    def row_bytes(self) -> int:
        return 4 * self.output[1] * self.output[2]

    def first_input(self, row: int) -> int:
        return row * self.geometry.stride[0] - self.geometry.padding[0][0]

    def reads(self, rows: range) -> range:
        reach = (self.filter.h - 1) * self.geometry.dilation[0] + 1
        first, end = self.first_input(rows.start), self.first_input(rows.stop - 1) + reach
        return range(*np.clip([first, end], 0, self.input[0]).tolist())


@CPU.implements("conv2d_chain", why_unsupported=unless_dtype("float32"), views="none")
def plan_chain(call: Call) -> Any:
    x, residual, *weights = call.operands
    links, images = list(_links(call)), math.prod(x.shape[:-3])
    lists = [list(_bands(links, rows)) for rows in _pieces(links, images)]
    sizes = [
        round_up(link.row_bytes * max(len(band[i]) for bands in lists for band in bands), 64)
        for i, link in enumerate(links[:-1])
    ]
    starts = [0, *itertools.accumulate(sizes)]
    table = _table([list(_steps(call, links, bands, starts)) for bands in lists])
    inputs = [table, x.array, residual and residual.array]
    for link, w, bias in zip(links, weights[::2], weights[1::2], strict=True):
        is_packed = not link.filter.is_depthwise
        panels = (
            conv_weights.packed(call, w, link.filter, conv_weights.DIRECT) if is_packed else w.array
        )
        inputs += [panels, bias and bias.array]
    plan = {"images": images, "lists": len(lists), "band_bytes": starts[-1]}
    return launch(call, "chain", plan, inputs)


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
    elif threads() > 1 and images * count < 2 * threads() and links[-1].input[0] >= 48 * count:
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


def _steps(
    call: Call, links: list[Link], bands: list[list[range]], starts: list[int]
) -> Iterator[Step]:
    x, residual, *weights = call.operands
    held = [range(0)] * len(links)
    for band in bands:
        source, available = Place(_INPUT, 0, 4 * math.prod(x.shape[-3:])), range(x.shape[-3])
        for i, (link, rows) in enumerate(zip(links, band, strict=True)):
            kept = max(0, held[i].stop - rows.start)
            top = Place(_BANDS, starts[i])
            target, addend = Place(_BANDS, starts[i] + kept * link.row_bytes), Place()
            if link is links[-1]:
                target = Place(
                    _WEIGHTS + len(weights), rows.start * link.row_bytes, 4 * math.prod(link.output)
                )
                addend = target._replace(buffer=_RESIDUAL) if residual else addend
            if kept:
                old = Place(_BANDS, starts[i] + (rows.start - held[i].start) * link.row_bytes)
                yield Step(_MOVE, kept * link.row_bytes, None, [old, *[Place()] * 3, top])
            if new := rows[kept:]:
                bias = Place(_WEIGHTS + 2 * i + 1) if weights[2 * i + 1] else Place()
                yield _layer(
                    call,
                    link,
                    new,
                    available,
                    [source, Place(_WEIGHTS + 2 * i), bias, addend, target],
                )
            source, available, held[i] = top, rows, rows


def _layer(call: Call, link: Link, rows: range, available: range, places: list[Place]) -> Step:
    """The step that computes `rows` from an input that holds the rows in `available`."""
    reads = link.reads(rows)
    skipped = 4 * (reads.start - available.start) * link.input[1] * link.input[2]
    places[0] = places[0]._replace(offset=places[0].offset + skipped)
    source, target = (
        Image.of(Operand.fresh((len(part), *shape[1:]), np.float32))
        for part, shape in ((reads, link.input), (rows, link.output))
    )
    top = reads.start - link.first_input(rows.start)
    geometry = link.geometry._replace(
        padding=((top, link.geometry.padding[0][1]), link.geometry.padding[1])
    )
    problem = Problem(source, target, link.filter, geometry, is_band=True).flattened()
    if link.filter.is_depthwise:
        kind, fields = _DEPTHWISE, depthwise_fields(problem)
    else:
        kind, fields = _CONV, direct_fields(call, problem, is_packed=True)
    return Step(
        kind,
        encode([problem.layer_fields(link.activation, 0), fields]),
        problem.phase_table(),
        places,
    )


def _table(lists: list[list[Step]]) -> np.ndarray:
    steps = [step for steps in lists for step in steps]
    head = encode([0, *itertools.accumulate(map(len, lists))])
    offsets: dict[bytes, int] = {}  # most bands have the same plans
    end = head.nbytes + len(steps) * encode([0, 0, [Place()] * 6]).nbytes

    def stored(array: np.ndarray) -> int:
        return offsets.setdefault(array.tobytes(), end + sum(map(len, offsets)))

    rows = []
    for kind, plan, phases, (*inputs, output) in steps:
        where = (plan, Place()) if phases is None else (stored(plan), Place(_TABLE, stored(phases)))
        rows.append([kind, where[0], inputs, where[1], output])
    return encode([head, rows, list(offsets)]).view(np.uint8)
