"""Names the axes along which an operator's work is independent; `vmap` and sharding use them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Batch:
    """The batch axes of each operand and result, written like `"*,,*->*"`.

    `*` stands for every axis before the last `core_rank`; a letter stands for the first axis.
    Axes with the same label go together, and a label that no result has is summed over. A capital
    letter is a first axis that holds several runs of the small letter's, one after another.
    With `broadcasts`, a `*` axis of an operand may have length one, and then serves every index.
    """

    signature: str
    core_rank: int | Callable[[Mapping[str, Any]], int] = 3
    broadcasts: bool = False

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
        return self.with_labels(operands, [result])

    def with_labels(self, operands: Sequence[str], results: Sequence[str]) -> Batch:
        return dataclasses.replace(self, signature=f"{','.join(operands)}->{','.join(results)}")


# An operator's axes. They are a function of its options if the number of its results is.
BatchRule = Batch | Callable[[Mapping[str, Any]], Batch]


def resolve_batch(rule: BatchRule, options: Mapping[str, Any]) -> Batch:
    return rule if isinstance(rule, Batch) else rule(options)
