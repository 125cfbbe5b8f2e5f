"""A back end and its device, as a primitive's parameters hold them."""

from __future__ import annotations

from typing import NamedTuple

from acl_jax.core.fallbacks import Fallbacks

PRECISIONS = ("float32", "bfloat16_3x", "bfloat16")
# A layer's own, when its factors are bfloat16 already. Unlike "bfloat16" it rounds no residual.
FACTORS_ONLY = "bfloat16_factors"


class Choice(NamedTuple):
    """A resolved `backend=`. A strict choice runs the operator or raises."""

    name: str
    device: str = ""
    strict: bool = False
    fallbacks: Fallbacks = Fallbacks()  # this one serves whatever has none of its own
    precision: str | None = None  # the lowest that products may use; by default, their operands'

    @property
    def is_named(self) -> bool:
        """Whether the user asked for one of our back ends."""
        return self.name not in ("auto", "xla")

    def warn_of_fallback(self, work: str, other: str, reason: str) -> None:
        if self.is_named:
            self.fallbacks.warn(reason, f"{self.name} leaves {work} to {other}: {reason}")

    def lenient(self) -> Choice:
        return self._replace(strict=False)

    def __repr__(self) -> str:
        return f"{self.name}:{self.device}" if self.device else self.name
