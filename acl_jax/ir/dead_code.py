"""Removes the operations whose results nothing uses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol, TypeVar


class _Operation(Protocol):
    @property
    def inputs(self) -> Sequence[Hashable]: ...

    @property
    def outputs(self) -> Sequence[Hashable]: ...


_T = TypeVar("_T", bound=_Operation)


def remove_dead_code(
    operations: Sequence[_T],
    outputs: Iterable[Hashable],
    has_effects: Callable[[_T], bool] = lambda operation: False,
) -> list[_T]:
    """The operations that `outputs` or an effect depend on, in the same order."""
    live, kept = set(outputs), []
    for operation in reversed(operations):
        if has_effects(operation) or not live.isdisjoint(operation.outputs):
            live.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]
