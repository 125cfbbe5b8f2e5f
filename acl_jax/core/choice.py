"""A back end and its device, as a primitive's parameters hold them."""

from __future__ import annotations

from typing import NamedTuple


class Choice(NamedTuple):
    """A resolved `backend=`. A strict choice runs the operator or raises."""

    name: str
    device: str = ""
    strict: bool = False

    def lenient(self) -> Choice:
        return self._replace(strict=False)

    def __repr__(self) -> str:
        return f"{self.name}:{self.device}" if self.device else self.name
