"""Names the axes along which an operator's work is independent; `vmap` and sharding use them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Batch:
    """The batch axes of each operand and result, written like `"*,,*->*"`.

    `*` stands for every axis before the last `core_rank`; a letter stands for the first axis.
    Axes with the same label go together, and a label that no result has is summed over. A capital
    letter is a first axis that holds several runs of the small letter's, one after another.
    """

    signature: str
    core_rank: int | Callable[[Mapping[str, Any]], int] = 3

    @property
    def operands(self) -> list[str]:
        return self.signature.split("->")[0].split(",")

    @property
    def results(self) -> list[str]:
        return self.signature.split("->")[1].split(",")

    @property
    def is_plain(self) -> bool:
        return not any(map(str.isalpha, self.signature))

    def rank(self, options: Mapping[str, Any]) -> int:
        return self.core_rank(options) if callable(self.core_rank) else self.core_rank

    def swap(self, slot: int) -> Batch:
        """The same axes with one operand and the result changing places."""
        operands, result = self.operands, self.results[0]
        operands[slot], result = result, operands[slot]
        return Batch(f"{','.join(operands)}->{result}", self.core_rank)
