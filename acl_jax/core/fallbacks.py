"""Tells users, once for each cause, that a back end which they named is not doing all the work."""

from __future__ import annotations

import inspect
import warnings

from acl_jax.errors import FallbackWarning

_LIBRARIES = ("acl_jax", "jax", "contextlib", "functools")


class Fallbacks:
    """The causes that one accelerated function, or one `use_backend` block, has warned of.

    It travels in primitives' parameters. All instances are equal, so that it splits no cache.
    """

    def __init__(self, *, is_silent: bool = False) -> None:
        self._is_silent, self._causes = is_silent, set[str]()

    def warn(self, cause: str, message: str) -> None:
        if not self._is_silent and cause not in self._causes:
            # First, so that a warning which the user has made an error is raised every time.
            warnings.warn(message, FallbackWarning, _level_of_caller())
            self._causes.add(cause)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fallbacks)

    def __hash__(self) -> int:
        return 0


def _level_of_caller() -> int:
    """The `stacklevel` of the user's own line, which is any number of JAX's frames away."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    return level
