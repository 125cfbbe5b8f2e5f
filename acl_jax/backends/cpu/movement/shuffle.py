"""Compiles any small, repeated rearrangement of bytes into vector shuffles.

Each output vector starts as the fill pattern and takes lanes from a few loads of the source.
Windows never leave the span of the source bytes, so the kernel reads nothing outside its buffer.
"""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from acl_jax.backends.abi.declarations import Fields
from acl_jax.backends.cpu.isa import Isa
from acl_jax.backends.cpu.sources import declared_for


@dataclasses.dataclass(frozen=True, eq=False)
class Shuffle:
    """Vectors are grouped by how many loads they read; `groups[k]` of them read `k`."""

    vector_bytes: int
    lane_bytes: int
    groups: tuple[int, ...]
    nbytes: int
    offsets: np.ndarray  # int64; for each vector, its destination, then each load and its mask
    masks: np.ndarray  # the distinct masks: the source lane of each output lane, or -1


def _most_loads() -> int:
    return declared_for("gather").constant("kMaxLoads")


def shuffle_fields(shuffle: Shuffle | None) -> Fields:
    """A `ShufflePlan`, which is all zeros if there is no shuffle."""
    if shuffle is None:
        return {"vector_bytes": 0, "lane_bytes": 0, "groups": [0] * (_most_loads() + 1)}
    return {name: getattr(shuffle, name) for name in ("vector_bytes", "lane_bytes", "groups")}


def compile_shuffle(
    dst: np.ndarray, src: np.ndarray, fills: np.ndarray, element_bytes: int, isa: Isa
) -> Shuffle | None:
    """The widest shuffle that moves byte `src[i]` to `dst[i]`, if there is one."""
    order = np.argsort(dst)
    dst, src, fills = dst[order], src[order], fills[order]
    for vector_bytes, lane_bytes in _shapes(isa):
        if element_bytes % lane_bytes == 0:
            lanes = slice(None, None, lane_bytes)
            shuffle = _compile(dst[lanes], src[lanes], fills[lanes], vector_bytes, lane_bytes)
            if shuffle is not None:
                return shuffle
    return None


def _shapes(isa: Isa) -> list[tuple[int, int]]:
    """The (vector, lane) sizes in bytes that the instruction set can permute, widest first."""
    return {
        "avx512": [(64, 4), *[(64, 1)] * isa.has("vbmi"), (32, 4), (16, 1)],
        "avx2": [(32, 4), (16, 1)],
        "neon": [(16, 1)],
        "portable": [],
    }[isa.name]


def _compile(
    dst: np.ndarray, src: np.ndarray, fills: np.ndarray, vector_bytes: int, lane_bytes: int
) -> Shuffle | None:
    lanes = vector_bytes // lane_bytes
    breaks = [0, *(np.flatnonzero(np.diff(dst) != lane_bytes) + 1), len(dst)]
    if fills.all() or min(np.diff(breaks)) < lanes:
        return None
    last_load = src[~fills].max() + lane_bytes - vector_bytes
    if last_load < src[~fills].min():
        return None
    # The last vector of each contiguous run overlaps the one before it.
    starts = np.concatenate(
        [np.minimum(np.arange(a, b, lanes), b - lanes) for a, b in itertools.pairwise(breaks)]
    )
    members = starts[:, None] + np.arange(lanes)
    wanted, missing = src[members], ~fills[members]
    loads: list[np.ndarray] = []
    masks, counts = [], np.zeros(len(starts), int)
    while missing.any():
        if len(loads) == _most_loads():
            return None
        load = np.where(missing, wanted, last_load).min(1).clip(max=last_load)
        lane = (wanted - load[:, None]) // lane_bytes
        taken = missing & (lane < lanes)
        counts += missing.any(1)
        missing &= ~taken
        loads += [load]
        masks += [np.where(taken, lane, -1).astype(f"i{lane_bytes}")]

    distinct, numbers = np.unique(np.stack(masks).view(f"V{vector_bytes}"), return_inverse=True)
    steps = np.stack([np.stack(loads), numbers.reshape(len(loads), -1) * vector_bytes])
    table = np.column_stack([dst[starts], steps.T.reshape(len(starts), -1)])
    # Prefetchers do best if the side that is contiguous is walked in order.
    order = np.argsort(loads[0] if len(breaks) > 2 else starts, kind="stable")
    groups = [table[order[counts[order] == k], : 1 + 2 * k] for k in range(_most_loads() + 1)]
    return Shuffle(
        vector_bytes,
        lane_bytes,
        tuple(map(len, groups)),
        len(dst) * lane_bytes,
        np.concatenate([group.ravel() for group in groups]),
        distinct.view(np.uint8),
    )
