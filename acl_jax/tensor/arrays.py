"""Types for the things that stand in for an array inside the operators."""

from __future__ import annotations

from typing import Protocol

import jax
import numpy as np

# A NumPy array where the values are known while tracing, and otherwise a JAX array.
AnyArray = jax.Array | np.ndarray


class Shaped(Protocol):
    """Anything with a shape and a dtype, which is all that a shape rule reads."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...
