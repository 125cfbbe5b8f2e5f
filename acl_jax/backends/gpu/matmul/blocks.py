"""Chooses the blocks in which the work-groups of attention go over the scores."""

from __future__ import annotations

from typing import NamedTuple

from acl_jax.backends.abi.plan import ceil_div, round_up
from acl_jax.backends.gpu.matmul.matrices import QUAD, QUAD_BYTES
from acl_jax.backends.gpu.target import Target
from acl_jax.errors import BackendError

_ACROSS = 8  # items that share a row


class Work(NamedTuple):
    """For each of `heads`, the scores of `rows` by `columns` tokens weigh `features`."""

    heads: int
    rows: int
    columns: int
    features: int


class Block(NamedTuple):
    """The macros of `attention_blocks.cl`."""

    rows: int
    columns: int
    item_rows: int
    slice: int
    width: int

    @property
    def items(self) -> int:
        return _ACROSS * self.rows // self.item_rows

    @property
    def local_bytes(self) -> int:
        pitch, weight_pitch = self.slice // QUAD + 1, self.columns // QUAD + 2
        board = self.rows * _ACROSS // QUAD + 1  # and the vote
        return QUAD_BYTES * (self.rows * max(pitch, weight_pitch) + self.columns * pitch + board)

    @property
    def needs_many_registers(self) -> bool:
        """Whether an item's scores and sums are too many for other GPUs than NVIDIA's."""
        return self.item_rows * (self.columns + self.width) > _MOST_VALUES * _ACROSS

    def count(self, work: Work) -> int:
        return work.heads * ceil_div(work.rows, self.rows) * ceil_div(work.features, self.width)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.slice} in {self.item_rows} to {self.width}"


_ON_A_CPU = Block(32, 32, 2, 32, 64)
# With the share of the FMA limit that each is taken to reach on a full device.
BLOCKS = {
    Block(64, 64, 4, 64, 64): 0.45,
    Block(64, 64, 4, 64, 128): 0.45,
    Block(64, 64, 4, 32, 32): 0.4,
    Block(32, 64, 2, 64, 64): 0.35,
    _ON_A_CPU: 0.3,
    Block(32, 32, 2, 32, 32): 0.3,
    Block(8, 16, 1, 32, 64): 0.1,
}
_MOST_VALUES = 24  # scores and sums of an item


def choose_block(name: str, work: Work, target: Target) -> Block:
    """`name` is that of the setting."""
    fitting = [
        block
        for block in BLOCKS
        if block.items <= target.largest_group and block.local_bytes <= target.local_bytes
        if not target.is_cpu or block.width <= _ON_A_CPU.width  # a wider one crashes PoCL 3.1
    ]
    if not fitting:
        raise BackendError("the device allows no work-group for the kernel of attention")
    return target.choose(name, sorted(fitting, key=lambda block: _rank(block, work, target)))


def _rank(block: Block, work: Work, target: Target) -> tuple[bool, float]:
    if target.is_cpu:  # one program for all shapes, since building takes longer than running
        return block != _ON_A_CPU, _cycles(block, work, target)
    spills = block.needs_many_registers and not target.has_many_registers
    return spills, _cycles(block, work, target)


def _cycles(block: Block, work: Work, target: Target) -> float:
    products = block.rows * round_up(work.columns, block.columns) * (work.features + block.width)
    return ceil_div(block.count(work), target.units) * products / BLOCKS[block]
