"""Names the axes along which an operator's work is independent; `vmap` and sharding use them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from acl_jax.core.invocation import Invocation

Labels = tuple[str | None, ...]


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

    def swapped(self, slot: int) -> Batch:
        """The same axes with one operand and the result changing places."""
        operands, result = self.operands, self.results[0]
        operands[slot], result = result, operands[slot]
        return Batch(f"{','.join(operands)}->{result}", self.core_rank)


def argument_labels(invocation: Invocation, count: int) -> list[str]:
    """The label of each of the primitive's `count` arguments."""
    batch = invocation.operator.batch
    labels = [batch.results[0]] * count  # the parent of `out` goes with the result
    for slot, label in zip(invocation.slots, batch.operands, strict=False):
        if isinstance(slot, int):
            labels[slot] = label
    return labels


def axis_labels(
    invocation: Invocation, args: Sequence[Any], results: Sequence[Any]
) -> tuple[list[Labels], list[Labels]]:
    """A label for each axis of the arguments and results that may be split, and None elsewhere."""
    batch = invocation.operator.batch
    cutouts = [cutout.rank for cutout in (invocation.view, invocation.out) if cutout]
    whole = max([batch.rank(invocation.options), *cutouts])
    view_cuts_first_axis = any(rank > batch.rank(invocation.options) for rank in cutouts)
    viewed = batch.operands[0].lower() if view_cuts_first_axis else None

    def labelled(array: Any, label: str, vmap_axes: Sequence[bool]) -> Labels:
        names: list[str | None] = [f"vmap{i}" for i, mapped in enumerate(vmap_axes) if mapped]
        rank = len(array.shape) - len(names)
        if label == "*":
            names += [f"batch{axis}" for axis in range(rank - whole)]
        elif label and label.lower() != viewed:
            names.append(label)
        return (*names, *[None] * (len(array.shape) - len(names)))

    vmap_axes = invocation.vmap_axes
    inputs = [
        labelled(arg, label, [has_axis[i] for has_axis in vmap_axes])
        for i, (arg, label) in enumerate(
            zip(args, argument_labels(invocation, len(args)), strict=True)
        )
    ]
    outputs = [
        labelled(result, label, [True] * len(vmap_axes))
        for result, label in zip(results, batch.results, strict=True)
    ]
    return inputs, outputs
